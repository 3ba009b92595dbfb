"""Step 3: the latency of each variant, measured on this machine or estimated for an absent GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from confedge.array_types import FloatArray
from confedge.bundle.manifest import SourceGraph
from confedge.data.samples import SampleSet
from confedge.errors import BackendError, ConfedgeError, ModelError
from confedge.exporter.timed_stage import TimedStage, open_timed_stage
from confedge.exporter.variants import EXPORT_CACHE, Variant, VariantBuilder, make_cache_key
from confedge.images.decode import Frame
from confedge.options import Precision
from confedge.runtime.backends.protocol import InferenceBackend
from confedge.system.progress import logger
from confedge.system.timing import measure_interleaved

_SECONDS_PER_VARIANT = 0.8
_MIN_ROUND_COUNT = 7
_MAX_ROUND_COUNT = 40
_TIMING_FRAME_COUNT = 4
_MAX_BASELINE_AGE_SECONDS = 3600
# Ratios decide which variants are recorded. They outlast a round of labelling, so that `calibrate` records no others.
_MAX_RATIO_AGE_SECONDS = 30 * 24 * 3600
# A measurement is stable if its median exceeds this percentile by at most the ratio plus the noise.
_FAST_PERCENTILE = 10
_MAX_STABLE_RATIO = 1.25
_TIMER_NOISE_MS = 0.05
_MAX_ATTEMPT_COUNT = 3

# A rough cost model of a small Jetson: a fixed cost for launches and copies, plus a cost per billion multiply-adds.
_GPU_LAUNCH_MS = 0.8
_GPU_MS_PER_BILLION_FLOPS = {"fp32": 2.0, "fp16": 1.0, "int8": 0.6}


@dataclass(frozen=True)
class VariantLatency:
    """Milliseconds per image at the profiler's batch size, including resizing."""

    warm_latency_ms: float  # In consecutive calls, as a first stage runs.
    cold_latency_ms: float  # After another model has filled the CPU caches, as a later stage runs.


@dataclass(frozen=True)
class ProfileResult:
    """Each profiled variant is in exactly one of the two mappings, in the order in which it was given."""

    latencies: Mapping[Variant, VariantLatency]
    failures: Mapping[Variant, str]  # The error message of each variant that cannot run.


class Profiler(Protocol):
    def profile_variants(self, variants: Sequence[Variant]) -> ProfileResult:
        """Return the latencies of `variants`."""

    def close(self) -> None:
        """Free any engine that the profiler holds."""


def create_profiler(
    builder: VariantBuilder,
    samples: SampleSet,
    reference: SourceGraph,
    backends: Sequence[InferenceBackend],
    batch_size: int = 1,
) -> Profiler:
    """Return a profiler for calls of `batch_size` images.

    Its baseline is `reference` in FP32, on the first of `backends` that runs it.

    Raises:
        ModelError: None of `backends` runs `reference`.
    """
    if backends[0].is_emulated:
        return LatencyEstimator(builder, batch_size)
    frames = samples.load_frames(samples.screening_indices[:_TIMING_FRAME_COUNT])
    for backend in backends:
        baseline_variant = Variant(reference, reference.preprocess, "fp32", backend)
        try:
            return LatencyProfiler(builder, frames, baseline_variant, batch_size)
        except BackendError as error:
            error_message = str(error)
    raise ModelError(f"{reference.model}: {error_message}")


class _Measurement(NamedTuple):
    cold: float
    warm: float
    is_stable: bool


class LatencyProfiler:
    """Measures variants relative to a baseline that runs in every round, which cancels most drift in machine speed.

    An unstable measurement is repeated. Only stable ones are cached; a failure never is, since its cause, such as a
    missing package, may be gone by the next export.

    Args:
        builder: Builds the graphs.
        frames: The frames to time on.
        baseline_variant: Its latency is measured once, and scales the ratios of the other variants.
        batch_size: The number of images per call.
    """

    def __init__(
        self, builder: VariantBuilder, frames: Sequence[Frame], baseline_variant: Variant, batch_size: int = 1
    ) -> None:
        self._builder = builder
        self._frames = frames
        self._baseline_variant = baseline_variant
        self._batch_size = batch_size
        self._baseline_stage: TimedStage | None = None
        self._baseline_resources = ExitStack()
        self._has_reported_instability = False
        self._baseline_ms = self._load_or_measure_baseline_ms()

    def profile_variants(self, variants: Sequence[Variant]) -> ProfileResult:
        ratios = self._load_ratios(variants)
        failures = {}
        with ExitStack() as resources:
            stages = {}
            for variant in variants:
                if variant not in ratios:
                    try:
                        stages[variant] = resources.enter_context(self._open_stage(variant))
                    except ConfedgeError as error:
                        failures[variant] = str(error)
            measurements = self._measure_until_stable(self._measure_ratios, list(stages.values()))
        for variant, measurement in zip(stages, measurements, strict=True):
            ratios[variant] = (measurement.cold, measurement.warm)
            if measurement.is_stable:
                EXPORT_CACHE.store_entry(self._make_cache_key(variant), msgspec.json.encode(ratios[variant]))

        latencies = {
            variant: VariantLatency(ratios[variant][1] * self._baseline_ms, max(ratios[variant]) * self._baseline_ms)
            for variant in variants
            if variant in ratios
        }
        return ProfileResult(latencies, failures)

    def close(self) -> None:
        self._baseline_stage = None
        self._baseline_resources.close()

    def _load_ratios(self, variants: Sequence[Variant]) -> dict[Variant, tuple[float, float]]:
        """Return the cold and warm ratios that need no measurement.

        A small model's ratio drifts by more than its precisions differ. If one precision of a model and input size is
        not cached, the others are therefore measured again beside it.
        """
        baseline_key = self._builder.make_variant_key(self._baseline_variant)
        baseline_ratios: dict[Variant, tuple[float, float]] = {}
        cached_ratios = {}
        uncached_inputs = set()
        for variant in variants:
            if self._builder.make_variant_key(variant) == baseline_key:
                baseline_ratios[variant] = (1, 1)
            elif content := EXPORT_CACHE.load_entry(self._make_cache_key(variant), _MAX_RATIO_AGE_SECONDS):
                cached_ratios[variant] = msgspec.json.decode(content, type=tuple[float, float])
            else:
                uncached_inputs.add((variant.source, variant.preprocess))
        return baseline_ratios | {
            variant: ratios
            for variant, ratios in cached_ratios.items()
            if (variant.source, variant.preprocess) not in uncached_inputs
        }

    def _load_or_measure_baseline_ms(self) -> float:
        cache_key = self._make_cache_key(self._baseline_variant)
        content = EXPORT_CACHE.load_entry(cache_key, _MAX_BASELINE_AGE_SECONDS)
        if content is not None:
            return msgspec.json.decode(content, type=float)
        [measurement] = self._measure_until_stable(self._measure_milliseconds, [self._get_baseline_stage()])
        if measurement.is_stable:
            EXPORT_CACHE.store_entry(cache_key, msgspec.json.encode(measurement.warm))
        return measurement.warm

    def _measure_until_stable(
        self, measure: Callable[[Sequence[TimedStage]], list[_Measurement]], stages: Sequence[TimedStage]
    ) -> list[_Measurement]:
        """Return each stage's first stable measurement, or else its fastest, since other processes only add time."""
        attempts: list[list[_Measurement]] = [[] for _ in stages]
        pending_indices = list(range(len(stages)))
        for _ in range(_MAX_ATTEMPT_COUNT):
            if pending_indices:
                measurements = measure([stages[index] for index in pending_indices])
                for index, measurement in zip(pending_indices, measurements, strict=True):
                    attempts[index].append(measurement)
                pending_indices = [index for index in pending_indices if not attempts[index][-1].is_stable]
        if pending_indices and not self._has_reported_instability:
            self._has_reported_instability = True
            logger.info(
                "Latencies varied in %d attempts, so the plan may not be the fastest. "
                "Run `confedge calibrate` when this machine is idle.",
                _MAX_ATTEMPT_COUNT,
            )
        return [min(results, key=lambda result: (not result.is_stable, result.warm)) for results in attempts]

    def _measure_milliseconds(self, stages: Sequence[TimedStage]) -> list[_Measurement]:
        """Return each stage's latency per image."""
        measurements = []
        for samples_ms in self._measure_rounds(stages, [2] * len(stages)):
            is_stable = _is_stable(samples_ms[:, 1])
            cold_ms, warm_ms = np.percentile(samples_ms, 50 if is_stable else _FAST_PERCENTILE, axis=0).tolist()
            measurements.append(_Measurement(cold_ms, warm_ms, is_stable))
        return measurements

    def _measure_ratios(self, stages: Sequence[TimedStage]) -> list[_Measurement]:
        """Return each stage's latency per image, as a multiple of the baseline's in the same rounds."""
        baseline_ms, *stage_samples_ms = self._measure_rounds(
            [self._get_baseline_stage(), *stages], calls_per_round=[1] + [2] * len(stages)
        )
        measurements = []
        for samples_ms in stage_samples_ms:
            is_stable = _is_stable(baseline_ms[:, 0]) and _is_stable(samples_ms[:, 1])
            if is_stable:
                ratios = np.median(samples_ms / baseline_ms, axis=0)
            else:
                fast_baseline_ms = np.percentile(baseline_ms, _FAST_PERCENTILE)
                ratios = np.percentile(samples_ms, _FAST_PERCENTILE, axis=0) / fast_baseline_ms
            cold_ratio, warm_ratio = ratios.tolist()
            measurements.append(_Measurement(cold_ratio, warm_ratio, is_stable))
        return measurements

    def _measure_rounds(self, stages: Sequence[TimedStage], calls_per_round: Sequence[int]) -> list[FloatArray]:
        """Return for each stage the milliseconds per image, with shape (round count, calls per round)."""
        samples_ms = measure_interleaved(
            [stage.classify_frame for stage in stages],
            self._frames,
            _SECONDS_PER_VARIANT * max(len(stages) - 1, 1),
            calls_per_round=calls_per_round,
            min_rounds=_MIN_ROUND_COUNT,
            max_rounds=_MAX_ROUND_COUNT,
        )
        return [call_ms / stage.image_count for call_ms, stage in zip(samples_ms, stages, strict=True)]

    def _make_cache_key(self, variant: Variant) -> object:
        variant_keys = [self._builder.make_variant_key(member) for member in (self._baseline_variant, variant)]
        return make_cache_key("latency", variant_keys, self._frames[0].pixels.shape, self._batch_size)

    def _get_baseline_stage(self) -> TimedStage:
        """Compile the baseline on first use, so that an export whose latencies are all cached never does."""
        if self._baseline_stage is None:
            self._baseline_stage = self._baseline_resources.enter_context(self._open_stage(self._baseline_variant))
        return self._baseline_stage

    def _open_stage(self, variant: Variant) -> AbstractContextManager[TimedStage]:
        return open_timed_stage(self._builder, variant, self._batch_size, self._frames[0])


def _is_stable(samples_ms: FloatArray) -> bool:
    """Whether the median is close to the fastest samples, as it is unless other processes delay most calls."""
    fast_ms, median_ms = np.percentile(samples_ms, [_FAST_PERCENTILE, 50]).tolist()
    return bool(median_ms <= _MAX_STABLE_RATIO * fast_ms + _TIMER_NOISE_MS)


class LatencyEstimator:
    """Estimates latencies from FLOPs, for a provisional plan whose GPU is not on this machine."""

    def __init__(self, builder: VariantBuilder, batch_size: int = 1) -> None:
        self._builder = builder
        self._batch_size = batch_size

    def profile_variants(self, variants: Sequence[Variant]) -> ProfileResult:
        latencies = {}
        failures = {}
        for variant in variants:
            try:
                self._builder.build_graph(variant)
            except ConfedgeError as error:
                failures[variant] = str(error)
            else:
                latency_ms = estimate_gpu_latency_ms(variant.flops, variant.precision, self._batch_size)
                latencies[variant] = VariantLatency(latency_ms, latency_ms)
        return ProfileResult(latencies, failures)

    def close(self) -> None:
        """The estimator holds no engine."""


def estimate_gpu_latency_ms(flops: int, precision: Precision, batch_size: int = 1) -> float:
    """Return the cost model's latency per image of `flops` multiply-adds. A batch shares one launch."""
    return _GPU_LAUNCH_MS / batch_size + flops / 1e9 * _GPU_MS_PER_BILLION_FLOPS[precision]
