"""Statistics of a running cascade, in bounded memory."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from confedge.array_types import IntArray
from confedge.bundle.manifest import Manifest
from confedge.runtime.prediction import Prediction
from confedge.system.threads import InterruptSafeLock

LATENCY_WINDOW = 4096
_NORMAL_QUANTILE_95 = 1.96


@dataclass(frozen=True)
class Audit:
    """Predictions that a larger model classified too. A rising `rate` indicates that the images have drifted.

    Attributes:
        checked: The number of audited predictions.
        disagreed: How many of them differed from the larger model's class.
        rate: `disagreed / checked`.
        interval: The 95% Wilson score interval of `rate`.
    """

    checked: int
    disagreed: int
    rate: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Stats:
    """A snapshot of a cascade's counters, accumulated since it was loaded.

    Attributes:
        images: The number of classified images. Reused predictions and errors are not included.
        stage_share: The fraction of `images` that exited at each stage.
        expected_share: The same fractions on the calibration images; None where they were not measured.
        p50_ms: The median milliseconds per image, over the latest `LATENCY_WINDOW` calls or batches. None before the
            first.
        p95_ms: The 95th percentile of the same latencies.
        p99_ms: The 99th percentile of the same latencies.
        dropped: The number of live frames that a newer frame replaced before they were classified.
        reused: The number of predictions with `reused` set.
        unsure: The number of predictions with `unsure` set.
        errors: The number of predictions with `error` set.
        audit: None until a prediction has been audited.
    """

    images: int
    stage_share: tuple[float, ...]
    expected_share: tuple[float | None, ...]
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    dropped: int
    reused: int
    unsure: int
    errors: int
    audit: Audit | None


@dataclass(slots=True)
class _EventCounts:
    dropped: int = 0
    reused: int = 0
    unsure: int = 0
    errors: int = 0
    audited: int = 0
    disagreed: int = 0


class StatsCollector:
    """Accumulates `Stats`. Thread-safe."""

    def __init__(self, manifest: Manifest) -> None:
        self._expected_share = tuple(stage.share for stage in manifest.stages)
        self._exit_counts = [0] * len(manifest.stages)
        self._event_counts = _EventCounts()
        self._seconds_per_image: deque[float] = deque(maxlen=LATENCY_WINDOW)
        self._lock = InterruptSafeLock()

    def record_batch(self, predictions: Sequence[Prediction], seconds_per_image: float | None) -> None:
        with self._lock:
            for prediction in predictions:
                if prediction.stage is None:
                    self._event_counts.errors += 1
                else:
                    self._exit_counts[prediction.stage] += 1
            if seconds_per_image is not None:
                self._seconds_per_image.append(seconds_per_image)

    def record_arrays(self, stages: IntArray, unsure_count: int, seconds_per_image: float) -> None:
        """Like `record_batch`, for the `stage` array of a `BatchPrediction`."""
        error_count, *exit_counts = np.bincount(stages + 1, minlength=len(self._exit_counts) + 1).tolist()
        with self._lock:
            self._event_counts.errors += error_count
            self._event_counts.unsure += unsure_count
            for stage_index, exit_count in enumerate(exit_counts):
                self._exit_counts[stage_index] += exit_count
            self._seconds_per_image.append(seconds_per_image)

    def record_dropped(self, frame_count: int) -> None:
        with self._lock:
            self._event_counts.dropped += frame_count

    def record_reused(self) -> None:
        with self._lock:
            self._event_counts.reused += 1

    def record_unsure(self) -> None:
        with self._lock:
            self._event_counts.unsure += 1

    def record_error(self) -> None:
        with self._lock:
            self._event_counts.errors += 1

    def record_audits(self, audited_count: int, disagreement_count: int) -> None:
        with self._lock:
            self._event_counts.audited += audited_count
            self._event_counts.disagreed += disagreement_count

    def get_snapshot(self) -> Stats:
        with self._lock:
            exit_counts = list(self._exit_counts)
            event_counts = replace(self._event_counts)
            seconds_per_image = list(self._seconds_per_image)
        image_count = sum(exit_counts)
        p50_ms = p95_ms = p99_ms = None
        if seconds_per_image:
            p50_ms, p95_ms, p99_ms = (1000 * np.percentile(seconds_per_image, (50, 95, 99))).tolist()
        return Stats(
            images=image_count,
            stage_share=tuple(exit_count / max(image_count, 1) for exit_count in exit_counts),
            expected_share=self._expected_share,
            p50_ms=p50_ms,
            p95_ms=p95_ms,
            p99_ms=p99_ms,
            dropped=event_counts.dropped,
            reused=event_counts.reused,
            unsure=event_counts.unsure,
            errors=event_counts.errors,
            audit=_build_audit(event_counts),
        )


def _build_audit(counts: _EventCounts) -> Audit | None:
    if not counts.audited:
        return None
    return Audit(
        checked=counts.audited,
        disagreed=counts.disagreed,
        rate=counts.disagreed / counts.audited,
        interval=_compute_wilson_interval(counts.disagreed, counts.audited),
    )


def _compute_wilson_interval(event_count: int, trial_count: int) -> tuple[float, float]:
    z = _NORMAL_QUANTILE_95
    center = event_count + z**2 / 2
    half_width = z * math.sqrt(event_count * (trial_count - event_count) / trial_count + z**2 / 4)
    denominator = trial_count + z**2
    return max(0.0, (center - half_width) / denominator), min(1.0, (center + half_width) / denominator)
