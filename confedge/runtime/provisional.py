"""Resolving a provisional plan, which was made from estimated GPU latencies, by measuring it on the target GPU."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from confedge.bundle.manifest import Manifest
from confedge.runtime.executor import Executor
from confedge.runtime.gpu.driver import get_device_info
from confedge.system.disk_cache import DiskCache
from confedge.system.progress import logger
from confedge.system.timing import measure_interleaved

_TIMING_ROUNDS = 31
_DECISION_CACHE = DiskCache("provisional-plans", max_bytes=2**16)
_CASCADE_IS_FASTER = b"cascade"
_LAST_STAGE_IS_FASTER = b"last stage"


def resolve_provisional_plan(manifest: Manifest, device: int, open_executor: Callable[[], Executor]) -> Manifest:
    """Return `manifest`, or a manifest with only its last stage if that stage alone is faster on GPU `device`.

    The stages are timed once per plan and GPU, on an executor from `open_executor`. Later loads reuse the decision.
    """
    shares = [stage.share for stage in manifest.stages if stage.share is not None]
    if len(manifest.stages) == 1 or len(shares) < len(manifest.stages):
        return manifest
    cache_key = (manifest.compute_fingerprint(), shares, get_device_info(device))
    decision = _DECISION_CACHE.load_entry(cache_key)
    if decision is None:
        with contextlib.closing(open_executor()) as executor:
            stage_latencies_ms = _measure_stage_latencies(executor, manifest)
        cascade_ms = _compute_cascade_latency(stage_latencies_ms, shares)
        last_stage_ms = stage_latencies_ms[-1]
        logger.info(
            "On this GPU the cascade takes %.3g ms per frame, and its last stage alone takes %.3g ms.",
            cascade_ms,
            last_stage_ms,
        )
        decision = _CASCADE_IS_FASTER if cascade_ms < last_stage_ms else _LAST_STAGE_IS_FASTER
        _DECISION_CACHE.store_entry(cache_key, decision)
    if decision == _CASCADE_IS_FASTER:
        return manifest
    logger.warning(
        "On this GPU %s alone is faster than the provisional cascade, so it classifies every image.",
        manifest.stages[-1].model,
    )
    return _remove_early_stages(manifest)


def _measure_stage_latencies(executor: Executor, manifest: Manifest) -> list[float]:
    """Return each stage's median milliseconds for one image."""
    images = [np.zeros((stage.preprocess.height, stage.preprocess.width, 3), np.uint8) for stage in manifest.stages]

    def run_stage(stage_index: int, _: None) -> None:
        executor.run_stage(stage_index, [images[stage_index]])

    samples_by_stage = measure_interleaved(
        [partial(run_stage, stage_index) for stage_index in range(len(images))],
        inputs=[None],
        seconds=0,
        calls_per_round=[1] * len(images),
        min_rounds=_TIMING_ROUNDS,
    )
    return [float(np.median(samples)) for samples in samples_by_stage]


def _compute_cascade_latency(stage_latencies_ms: Sequence[float], shares: Sequence[float]) -> float:
    """Return the mean milliseconds per image. A stage runs on the images that exit at it or at a later stage."""
    return sum(latency_ms * sum(shares[stage_index:]) for stage_index, latency_ms in enumerate(stage_latencies_ms))


def _remove_early_stages(manifest: Manifest) -> Manifest:
    manifest = replace(manifest, low_score=None)  # It describes the scores of the whole cascade.
    stages = (replace(manifest.stages[-1], share=1.0),)
    if manifest.ends_with_reference:
        return replace(manifest, stages=stages)  # The reference has zero loss against itself: the guarantee holds.
    # Any other last stage was not certified on the images that exited early, so `replace_stages` voids the guarantee.
    return manifest.replace_stages(stages)
