"""`Cascade.stats`."""

import pytest

from confedge import Cascade
from tests.support.synthetic_images import make_easy_image, make_hard_image, make_misleading_image, make_noisy_images


def test_stats_on_calibration_distribution_match_expected_share(certified_bundle):
    cascade = Cascade.load(certified_bundle, color="rgb", audit=0.5)

    list(cascade.predict_many(make_noisy_images(400, seed=3)[0]))

    stats = cascade.stats
    assert stats.images == 400
    assert stats.stage_share == pytest.approx(stats.expected_share, abs=0.08)
    assert 0 < stats.p50_ms <= stats.p95_ms <= stats.p99_ms
    assert 80 < stats.audit.checked < 220


def test_audit_after_distribution_shift_reports_higher_disagreement(certified_bundle):
    cascade = Cascade.load(certified_bundle, color="rgb", audit=0.5)
    list(cascade.predict_many(make_noisy_images(400, seed=3)[0]))
    baseline = cascade.stats.audit
    shifted_image = make_misleading_image("red", "blue")

    labels = {prediction.label for prediction in cascade.predict_many([shifted_image] * 200)}

    assert labels == {"blue"}
    assert cascade.stats.audit.interval[0] > baseline.interval[1] > baseline.rate


def test_stats_count_errors_separately_and_audit_only_early_exits(load_cascade):
    cascade = load_cascade(audit=1)

    list(cascade.predict_many([make_easy_image("red")] * 3 + [make_hard_image("red"), b"not an image"]))

    stats = cascade.stats
    assert (stats.images, stats.errors, stats.stage_share) == (4, 1, (0.75, 0.25))
    assert (stats.audit.checked, stats.audit.disagreed) == (3, 0)
