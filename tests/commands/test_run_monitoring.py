import numpy as np
import pytest

from confedge import Cascade
from tests.support.synthetic_images import COLORS, make_noisy_images


def test_run_with_shifted_images_reports_drift_and_collects_them(cli, fixed_threshold_bundle, tmp_path):
    images, _ = make_noisy_images(600)
    images[400:, :4, :4] = np.random.default_rng(0).integers(127, 130, (200, 4, 4, 3))  # Stage 0 sees gray.
    np.savez(tmp_path / "images.npz", images=images, classes=COLORS)
    options = ["-o", tmp_path / "rows.csv", "--json", "--collect", tmp_path / "frames", "--collect-rate", 0.1]

    result = cli("run", fixed_threshold_bundle, tmp_path / "images.npz", *options)

    assert result.json["drift"] == ["stage_1"]
    assert "Drift: the rate of stage_1" in result.err
    assert 15 < len(list((tmp_path / "frames" / "random").glob("*.png"))) < 120


@pytest.mark.parametrize(("is_shifted", "expected_signals"), [(False, []), (True, ["low_score"])])
def test_run_of_one_stage_reports_drift_since_calibration(
    cli, one_stage_bundle, tmp_path, is_shifted, expected_signals
):
    images, _ = make_noisy_images(300, seed=7)
    if is_shifted:
        images[:, :4, :4] = np.random.default_rng(0).integers(124, 132, (300, 4, 4, 3))  # The stage sees gray.
    np.savez(tmp_path / "images.npz", images=images)

    result = cli("run", one_stage_bundle, tmp_path / "images.npz", "-o", tmp_path / "rows.csv", "--json")

    assert result.json["drift"] == expected_signals
    assert ("Drift:" in result.err) == is_shifted


@pytest.mark.parametrize("bundle_fixture", ["one_stage_bundle", "certified_bundle"])
def test_exported_low_score_is_tenth_percentile_of_unseen_images(request, bundle_fixture):
    with Cascade.load(request.getfixturevalue(bundle_fixture), color="rgb") as cascade:
        scores = [prediction.scores[0] for prediction in cascade.predict_many(make_noisy_images(2000, seed=7)[0])]

    assert np.mean(np.array(scores) < cascade.manifest.low_score) == pytest.approx(0.1, abs=0.03)


def test_run_of_one_stage_prints_audit_against_reference(cli, one_stage_bundle, tmp_path):
    np.savez(tmp_path / "images.npz", images=make_noisy_images(20)[0])

    result = cli("run", one_stage_bundle, tmp_path / "images.npz", "--audit", 1)

    assert "Audit: the reference disagreed with" in result.err
    assert "of 20 predictions" in result.err
