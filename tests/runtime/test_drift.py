import math
from dataclasses import replace

import numpy as np
import pytest

from confedge.bundle.manifest import LOW_SCORE_SHARE, Guarantee, Manifest, SourceGraph, Stage
from confedge.images.decode import Frame
from confedge.images.resize import Preprocess
from confedge.runtime import drift
from confedge.runtime.drift import DriftDetector, compute_upper_bound, select_low_score
from confedge.runtime.monitor import PredictionMonitor
from confedge.runtime.novelty_filter import MIN_FRAME_INTERVAL
from confedge.runtime.prediction import Prediction


def build_manifest(escalated_share=0.1, image_count=1500, loss="accuracy", precision="fp32"):
    preprocess = Preprocess(16, 16, "squash")
    first = Stage("small", "a", preprocess, "fp32", "openvino", "entropy", "labels", 0.8, 1, share=1 - escalated_share)
    last = replace(first, model="large", precision=precision, threshold=None, share=escalated_share)
    guarantee = Guarantee(1.0, 0.05, loss, image_count)
    return Manifest(("a", "b"), (first, last), (SourceGraph("large", "b", preprocess, 1),), guarantee)


def build_one_stage_manifest(calibration_scores, loss="accuracy", **fields):
    manifest = build_manifest(image_count=len(calibration_scores), loss=loss)
    stage = replace(manifest.stages[0], threshold=None, share=1.0)
    return replace(manifest, **{"stages": (stage,), "low_score": select_low_score(calibration_scores), **fields})


def sample_scores(count, seed, concentration=20):
    """Return top scores whose mean is `concentration / (concentration + 1)`."""
    return np.random.default_rng(seed).beta(concentration, 1, count).tolist()


def feed_scores(detector, scores):
    for score in scores:
        detector.record_score(score)


def feed_events(record, rate, count, seed=0):
    for is_event in (np.random.default_rng(seed).random(count) < rate).tolist():
        record(is_event)


def list_alarms(detector):
    return [signal.name for signal in detector.get_signals() if signal.is_drifting]


def make_prediction(stage, score=0.9):
    return Prediction("a", 0, score, stage, (0, 1), (score, 1 - score))


@pytest.mark.parametrize(("rate", "expected_signal"), [(0.35, "stage_1"), (0.0, "stage_0")])
def test_detector_with_changed_share_raises_one_alarm_then_clears_it(rate, expected_signal, caplog):
    detector = DriftDetector(build_manifest())
    feed_events(detector.record_exit, 0.1, 1000)

    feed_events(detector.record_exit, rate, 500)
    assert list_alarms(detector) == [expected_signal]

    feed_events(detector.record_exit, 0.1, 2000)
    assert list_alarms(detector) == []
    assert caplog.text.count("Drift:") == 1


def test_detector_with_unchanged_share_raises_no_alarm(caplog):
    feed_events(DriftDetector(build_manifest()).record_exit, 0.1, 100_000)

    assert "Drift:" not in caplog.text


@pytest.mark.parametrize(("image_count", "expected_alarms"), [(100, []), (100_000, ["stage_1"])])
def test_detector_allows_for_sampling_error_of_certified_share(image_count, expected_alarms):
    detector = DriftDetector(build_manifest(0.04, image_count))

    feed_events(detector.record_exit, 0.1, 5000)

    assert list_alarms(detector) == expected_alarms


def test_detector_with_simulated_calibrations_keeps_false_alarm_probability(monkeypatch, caplog):
    monkeypatch.setattr(drift, "FALSE_ALARM_PROBABILITY", 0.2)
    monkeypatch.setattr(drift, "FALSE_ALARM_HORIZON", 500)
    alarm_count = 0

    for seed, escalated_count in enumerate(np.random.default_rng(0).binomial(40, 0.1, 100).tolist()):
        caplog.clear()
        feed_events(DriftDetector(build_manifest(escalated_count / 40, 40)).record_exit, 0.1, 500, seed)
        alarm_count += "Drift:" in caplog.text

    assert alarm_count <= 20


@pytest.mark.parametrize("true_rate", [0.01, 0.3, 0.97])
def test_upper_bound_is_below_true_rate_with_at_most_the_risk(true_rate):
    failure_probability = sum(
        math.comb(200, count) * true_rate**count * (1 - true_rate) ** (200 - count)
        for count in range(201)
        if compute_upper_bound(count / 200, 200, 0.05) < true_rate
    )

    assert failure_probability <= 0.05
    assert compute_upper_bound(0, 200, 0.05) == pytest.approx(1 - 0.05 ** (1 / 200))


@pytest.mark.parametrize(
    ("manifest", "min_confidence"),
    [(replace(build_manifest(), guarantee=None), 0), (build_manifest(), 0.95)],
    ids=["uncertified", "raised-threshold"],
)
def test_detector_without_certified_shares_uses_first_images_as_baseline(manifest, min_confidence):
    detector = DriftDetector(manifest, min_confidence)

    feed_events(detector.record_exit, 0.4, 1000)
    assert list_alarms(detector) == []

    feed_events(detector.record_exit, 0.8, 300)
    assert list_alarms(detector) == ["stage_1"]


@pytest.mark.parametrize(
    ("loss", "precision", "expected_alarms"),
    [("disagreement", "fp32", ["disagreement"]), ("disagreement", "int8", []), ("accuracy", "fp32", [])],
)
def test_detector_compares_audits_with_budget_only_if_it_bounds_them(loss, precision, expected_alarms):
    detector = DriftDetector(build_manifest(loss=loss, precision=precision))

    feed_events(detector.record_audit, 0.06, 2000)
    assert list_alarms(detector) == expected_alarms

    feed_events(detector.record_audit, 0.4, 300)
    assert list_alarms(detector) == ["disagreement"]


@pytest.mark.parametrize(
    ("loss", "decode_side", "expected_alarms"),
    [("disagreement", None, ["disagreement"]), ("disagreement", 64, []), ("accuracy", None, [])],
)
def test_detector_of_one_stage_compares_audits_with_budget_only_if_it_bounds_them(loss, decode_side, expected_alarms):
    detector = DriftDetector(build_one_stage_manifest(sample_scores(1500, 0), loss, decode_side=decode_side))

    feed_events(detector.record_audit, 0.06, 2000)

    assert list_alarms(detector) == expected_alarms


def test_detector_of_one_stage_with_scores_lower_than_at_calibration_raises_alarm_then_clears_it():
    detector = DriftDetector(build_one_stage_manifest(sample_scores(1500, 0)))

    feed_scores(detector, sample_scores(100, 1, concentration=5))
    assert list_alarms(detector) == ["low_score"]

    feed_scores(detector, sample_scores(1000, 2))
    assert list_alarms(detector) == []


@pytest.mark.parametrize("fields", [{"low_score": None}, {"guarantee": None}], ids=["released-bundle", "uncertified"])
def test_detector_without_certified_low_score_uses_first_images_as_baseline(fields, caplog):
    detector = DriftDetector(build_one_stage_manifest(sample_scores(1500, 0), **fields))

    feed_scores(detector, sample_scores(2000, 1, concentration=5))
    assert "Drift:" not in caplog.text

    feed_scores(detector, sample_scores(200, 2, concentration=1))
    assert list_alarms(detector) == ["low_score"]


def test_detector_with_saturated_scores_ignores_rounding_but_not_lower_scores(caplog):
    detector = DriftDetector(build_one_stage_manifest([1.0] * 1500))

    feed_scores(detector, [1 - 1e-6] * 1000)
    assert "Drift:" not in caplog.text

    feed_scores(detector, [0.99] * 50)
    assert list_alarms(detector) == ["low_score"]


@pytest.mark.parametrize("image_count", [15, 400])
def test_low_score_with_simulated_calibrations_exceeds_its_bound_with_at_most_the_risk(image_count):
    # For uniform scores, the probability of a score below the quantile is the quantile itself.
    calibrations = np.random.default_rng(0).random((2000, image_count)).tolist()
    true_shares = np.array([select_low_score(scores) for scores in calibrations])

    assert (true_shares > compute_upper_bound(LOW_SCORE_SHARE, image_count, 0.05)).mean() <= 0.05
    assert true_shares.mean() == pytest.approx(LOW_SCORE_SHARE, abs=0.03)


def test_monitor_with_static_noisy_scene_counts_one_frame():
    monitor = PredictionMonitor(build_manifest())
    rng = np.random.default_rng(0)
    scene = rng.integers(50, 200, (48, 64, 3))

    for _ in range(300):
        frame = Frame((scene + rng.integers(-8, 9, scene.shape)).astype(np.uint8))
        monitor.record_prediction(frame, make_prediction(1, rng.random()), "porch")

    assert monitor.drift.get_signals()[1].count == 1


def test_monitor_with_moving_object_counts_one_frame_per_interval():
    monitor = PredictionMonitor(build_manifest())

    for frame_index in range(4 * MIN_FRAME_INTERVAL):
        pixels = np.zeros((64, 256, 3), np.uint8)
        pixels[:32, frame_index : frame_index + 32] = 255
        monitor.record_prediction(Frame(pixels), make_prediction(1), "porch")

    assert monitor.drift.get_signals()[1].count == 4
    assert list_alarms(monitor.drift) == []


def test_monitor_with_new_scene_in_each_frame_counts_all_and_raises_alarm():
    monitor = PredictionMonitor(build_manifest())

    for pixels in np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8):
        monitor.record_prediction(Frame(pixels), make_prediction(1), "conveyor")

    assert monitor.drift.get_signals()[1].count == 40
    assert list_alarms(monitor.drift) == ["stage_1"]


def test_monitor_ignores_repeated_images_reused_predictions_and_errors():
    monitor = PredictionMonitor(build_manifest())

    for score in (0.6, 0.7, 0.6, 0.7):
        monitor.record_prediction(b"", replace(make_prediction(0, score), audit_index=int(score == 0.6)))
    monitor.record_prediction(b"", replace(make_prediction(0), reused=True))
    monitor.record_prediction(b"", Prediction(error="corrupt"))

    counts_and_rates = [(signal.count, signal.rate) for signal in monitor.drift.get_signals()]
    assert counts_and_rates == [(2, 1), (2, 0), (2, 0.5), (0, None)]  # The first scores only set the percentile.
