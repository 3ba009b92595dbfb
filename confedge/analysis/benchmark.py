"""The latency and throughput of a bundle on this machine, beside the speed-up that its FLOPs predict."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from confedge.analysis.batch_throughput import BatchThroughput, measure_batch_throughput
from confedge.analysis.energy import EnergyStats, measure_energy
from confedge.analysis.energy_sensors import open_energy_sensors
from confedge.analysis.environment import MachineInfo, describe_machine
from confedge.analysis.flops import count_flops
from confedge.analysis.latency import LatencyStats, compute_speedup, summarize_latencies
from confedge.analysis.peak_memory import measure_peak_memory
from confedge.analysis.workload import (
    MIN_FRAME_COUNT,
    BenchmarkInput,
    Workload,
    generate_synthetic_workload,
    load_dataset_workload,
)
from confedge.bundle.manifest import Manifest
from confedge.bundle.storage import Bundle
from confedge.images.resize import Preprocess, resize_frame
from confedge.options import Backend
from confedge.runtime.backends.registry import resolve_backend
from confedge.runtime.backends.runner import GraphRunner, build_cascade_runners, build_reference_runner
from confedge.runtime.cascade import Cascade
from confedge.system.files import StrPath
from confedge.system.progress import logger
from confedge.system.resources import get_peak_memory_mib
from confedge.system.timing import measure_interleaved

BATCH_SIZES = (1, 4, 16)
_MAX_FRAME_COUNT = 200
_MIN_CLASSIFICATION_SECONDS = 5
# Fractions of the requested duration. The throughput's applies to each of BATCH_SIZES and to `predict_batch`.
_LATENCY_FRACTION, _THROUGHPUT_FRACTION, _BREAKDOWN_FRACTION = 0.5, 0.1, 0.1
_ENERGY_FRACTION = 0.1  # For each of the cascade and the reference, in addition to the requested duration.


@dataclass(frozen=True)
class LatencyBreakdown:
    """The milliseconds per image of each step. The field names are keys of `bench --json`."""

    decode: float | None  # None unless the images are files.
    resize: float
    copy: float | None  # None on a GPU, where `engine` includes it.
    engine: float
    python: float | None  # The overhead of `Cascade.predict`. None for synthetic frames.


@dataclass(frozen=True)
class BenchmarkResult:
    """The result of `confedge.bench`. The field names are the keys of `bench --json`; see docs/results.md."""

    cascade: LatencyStats
    reference: LatencyStats
    stages: list[LatencyStats]
    slowest_path: LatencyStats  # A frame that runs every stage.
    speedup: float
    speedup_interval: tuple[float, float]
    flop_speedup: float | None
    stage_share: list[float]
    basis: str  # A description of the timed frames.
    split_ms: LatencyBreakdown
    load_seconds: float
    peak_memory_mb: float | None  # In MiB: under load on a CPU, and of the host after loading on a GPU.
    fps: float | None
    threads: int
    uncounted: list[str]  # The operator types that the FLOP counts exclude.
    machine: MachineInfo
    predict_batch: BatchThroughput | None  # None for synthetic frames.
    energy: list[EnergyStats]  # One for each readable sensor.


@dataclass(frozen=True)
class _ModelRunner:
    """One graph with its preprocessing."""

    runner: GraphRunner
    preprocess: Preprocess

    def run_batch(self, batch: Sequence[BenchmarkInput]) -> None:
        self.runner.run([resize_frame(item.frame, self.preprocess) for item in batch])


@dataclass(frozen=True)
class _BenchmarkTarget:
    """One row of the latency table."""

    name: str
    flops: float
    run_batch: Callable[[Sequence[BenchmarkInput]], object]
    device_timer: Callable[[], float | None] | None = None


def benchmark_bundle(
    bundle: Bundle,
    data: StrPath | None,
    *,
    duration_seconds: float,
    fps: float | None,
    backend: Backend | str,
    thread_count: int | None,
    add_stage_outputs: Callable[[bytes], bytes],
) -> BenchmarkResult:
    """Load `bundle` and time the cascade, each stage and the FP32 reference.

    `add_stage_outputs` converts a source graph to a stage's graph. `confedge.bench` has the other arguments.
    """
    bundle.check_has_sources()
    load_start_time = time.perf_counter()
    with Cascade.load(bundle.directory, backend=backend, threads=thread_count) as cascade:
        load_seconds = time.perf_counter() - load_start_time
        manifest = cascade.manifest
        is_on_gpu = resolve_backend(manifest.stages[-1].backend).is_gpu
        # A second process would load the engines again, for which a small GPU has no memory.
        peak_memory_mb = (
            get_peak_memory_mib() if is_on_gpu else measure_peak_memory(bundle.directory, backend, thread_count)
        )
        stage_runners = _build_stage_runners(bundle, cascade)
        workload = _build_workload(cascade, data, duration_seconds, fps)
        exit_stages = [item.exit_stage for item in workload.inputs]
        stage_shares = (np.bincount(exit_stages, minlength=len(manifest.stages)) / len(exit_stages)).tolist()
        targets = _build_targets(bundle, cascade, stage_runners, stage_shares, workload.is_synthetic)

        logger.info("Timing for about %g s", duration_seconds)
        cascade_stats, reference_stats, slowest_path_stats, *stage_stats = _measure_targets(
            targets, workload.inputs, duration_seconds, fps
        )
        breakdown = _measure_breakdown(cascade, stage_runners, workload, _BREAKDOWN_FRACTION * duration_seconds)
        with open_energy_sensors(uses_gpu=is_on_gpu) as sensors:
            run_cascade, run_reference = (target.run_batch for target in targets[:2])
            single_frames = _split_into_batches(workload.inputs, 1)
            energy = measure_energy(
                sensors, run_cascade, run_reference, single_frames, _ENERGY_FRACTION * duration_seconds, fps
            )

        del targets, stage_runners, run_cascade, run_reference  # Frees their engines before another one is compiled.
        batch_throughput = None
        if not workload.is_synthetic:
            batch_throughput = measure_batch_throughput(
                cascade,
                add_stage_outputs(bundle.read(manifest.reference.graph)),
                [item.frame for item in workload.inputs],
                _THROUGHPUT_FRACTION * duration_seconds,
            )

    speedup, speedup_interval = compute_speedup(reference_stats, cascade_stats)
    return BenchmarkResult(
        cascade=cascade_stats,
        reference=reference_stats,
        stages=stage_stats,
        slowest_path=slowest_path_stats,
        speedup=speedup,
        speedup_interval=speedup_interval,
        flop_speedup=reference_stats.flops / cascade_stats.flops if cascade_stats.flops else None,
        stage_share=stage_shares,
        basis=workload.description,
        split_ms=breakdown,
        load_seconds=load_seconds,
        peak_memory_mb=peak_memory_mb,
        fps=fps,
        threads=cascade.threads,
        uncounted=_list_uncounted_operators(bundle, manifest),
        machine=describe_machine(),
        predict_batch=batch_throughput,
        energy=energy,
    )


def _build_stage_runners(bundle: Bundle, cascade: Cascade) -> list[_ModelRunner]:
    stages = cascade.manifest.stages
    runners = build_cascade_runners(stages, [bundle.read(stage.graph) for stage in stages], cascade.threads)
    return [_ModelRunner(runner, stage.preprocess) for runner, stage in zip(runners, stages, strict=True)]


def _build_workload(cascade: Cascade, data: StrPath | None, duration_seconds: float, fps: float | None) -> Workload:
    frame_count = _MAX_FRAME_COUNT
    if fps is not None:
        # Every target runs every frame at least once, so limit one paced pass to a tenth of the duration.
        frame_count = min(max(int(duration_seconds * fps / 10), MIN_FRAME_COUNT), _MAX_FRAME_COUNT)
    if not data:
        return generate_synthetic_workload(cascade.manifest, frame_count)
    timeout_seconds = max(duration_seconds / 2, _MIN_CLASSIFICATION_SECONDS)
    return load_dataset_workload(cascade, data, frame_count, timeout_seconds)


def _build_targets(
    bundle: Bundle,
    cascade: Cascade,
    stage_runners: Sequence[_ModelRunner],
    stage_shares: Sequence[float],
    is_synthetic: bool,
) -> list[_BenchmarkTarget]:
    """Return the cascade, the reference, the slowest path and then each stage."""
    stages, reference = cascade.manifest.stages, cascade.manifest.reference
    backend_name = stages[-1].backend
    reference_runner = _ModelRunner(build_reference_runner(bundle, backend_name, cascade.threads), reference.preprocess)
    cumulative_flops = np.cumsum([stage.flops for stage in stages])
    run_cascade = partial(_run_until_exit_stage, stage_runners) if is_synthetic else partial(_predict_batch, cascade)
    targets = [
        _BenchmarkTarget("cascade", float(np.dot(stage_shares, cumulative_flops)), run_cascade),
        _BenchmarkTarget(
            f"reference: {reference.model}, fp32, {backend_name}", reference.flops, reference_runner.run_batch
        ),
        _BenchmarkTarget("slowest path", int(cumulative_flops[-1]), partial(_run_every_stage, stage_runners)),
    ]
    for stage_index, (stage, stage_runner) in enumerate(zip(stages, stage_runners, strict=True)):
        name = f"stage {stage_index}: {stage.model}, {stage.precision}, {stage.backend}"
        device_timer = stage_runner.runner.measure_device_ms
        targets.append(_BenchmarkTarget(name, stage.flops, stage_runner.run_batch, device_timer))
    return targets


def _predict_batch(cascade: Cascade, batch: Sequence[BenchmarkInput]) -> None:
    if len(batch) == 1:
        cascade.predict(batch[0].frame)
    else:
        list(cascade.predict_many(item.frame for item in batch))


def _run_until_exit_stage(stage_runners: Sequence[_ModelRunner], batch: Sequence[BenchmarkInput]) -> None:
    for stage_index, stage_runner in enumerate(stage_runners):
        pending_inputs = [item for item in batch if item.exit_stage >= stage_index]
        if pending_inputs:
            stage_runner.run_batch(pending_inputs)


def _run_every_stage(stage_runners: Sequence[_ModelRunner], batch: Sequence[BenchmarkInput]) -> None:
    for stage_runner in stage_runners:
        stage_runner.run_batch(batch)


def _measure_targets(
    targets: Sequence[_BenchmarkTarget], inputs: Sequence[BenchmarkInput], duration_seconds: float, fps: float | None
) -> list[LatencyStats]:
    """Measure each target's single-frame latency, then its throughput at each of `BATCH_SIZES`."""
    functions = [target.run_batch for target in targets]
    latency_samples = measure_interleaved(
        functions, _split_into_batches(inputs, 1), _LATENCY_FRACTION * duration_seconds, fps=fps
    )

    throughputs: list[dict[int, float]] = [{} for _ in targets]
    for batch_size in BATCH_SIZES:
        batches = _split_into_batches(inputs, batch_size)
        batch_samples = measure_interleaved(
            functions, batches, _THROUGHPUT_FRACTION * duration_seconds, whole_passes=False
        )
        for images_per_second, samples_ms in zip(throughputs, batch_samples, strict=True):
            images_per_second[batch_size] = 1000 * batch_size / float(samples_ms.mean())

    stats = []
    for target, samples_ms, images_per_second in zip(targets, latency_samples, throughputs, strict=True):
        device_ms = target.device_timer() if target.device_timer else None
        stats.append(summarize_latencies(target.name, target.flops, samples_ms, images_per_second, device_ms))
    return stats


def _split_into_batches(inputs: Sequence[BenchmarkInput], batch_size: int) -> list[list[BenchmarkInput]]:
    """Return full batches. The last one wraps around to the first inputs."""
    repeated_inputs = itertools.cycle(inputs)
    return [list(itertools.islice(repeated_inputs, batch_size)) for _ in range(0, len(inputs), batch_size)]


def _measure_breakdown(
    cascade: Cascade, stage_runners: Sequence[_ModelRunner], workload: Workload, duration_seconds: float
) -> LatencyBreakdown:
    """Time each frame's steps separately, then through `predict`. The median difference is the Python overhead."""
    resize_samples, copy_samples, inference_samples, overhead_samples = [], [], [], []
    deadline = time.monotonic() + duration_seconds
    for frame, exit_stage in itertools.cycle(workload.inputs):
        resize_ms = copy_ms = inference_ms = 0.0
        for stage_runner in stage_runners[: exit_stage + 1]:
            resize_ms += _measure_call_ms(partial(resize_frame, frame, stage_runner.preprocess))
            image = resize_frame(frame, stage_runner.preprocess)
            copy_ms += _measure_call_ms(image.copy)
            inference_ms += _measure_call_ms(partial(stage_runner.runner.run, [image]))
        resize_samples.append(resize_ms)
        copy_samples.append(copy_ms)
        inference_samples.append(inference_ms)
        if not workload.is_synthetic:
            overhead_samples.append(_measure_call_ms(partial(cascade.predict, frame)) - resize_ms - inference_ms)
        if len(resize_samples) >= MIN_FRAME_COUNT and time.monotonic() > deadline:
            break

    # A CPU engine copies the image into its input buffer, so that time is part of the inference samples.
    is_on_gpu = resolve_backend(cascade.manifest.stages[-1].backend).is_gpu
    mean_copy_ms = None if is_on_gpu else float(np.mean(copy_samples))
    return LatencyBreakdown(
        decode=workload.decode_ms,
        resize=float(np.mean(resize_samples)),
        copy=mean_copy_ms,
        engine=float(np.mean(inference_samples)) - (mean_copy_ms or 0),
        python=max(float(np.median(overhead_samples)), 0) if overhead_samples else None,
    )


def _measure_call_ms(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return (time.perf_counter() - start_time) * 1000


def _list_uncounted_operators(bundle: Bundle, manifest: Manifest) -> list[str]:
    operator_types: set[str] = set()
    for stage in manifest.stages:
        operator_types.update(count_flops(bundle.read(stage.graph), stage.fixed_batch).uncounted)
    return sorted(operator_types)
