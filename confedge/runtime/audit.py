"""Auditing: classifying a sample of the images again with a larger model, and counting the disagreements."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

from confedge.bundle.manifest import Manifest
from confedge.bundle.storage import Bundle
from confedge.images.decode import Frame
from confedge.images.resize import Preprocess, resize_frame
from confedge.runtime.backends.runner import GraphRunner, build_reference_runner
from confedge.runtime.dynamic_batcher import DynamicBatcher
from confedge.runtime.executor import Executor
from confedge.runtime.frame_batch import FrameBatch
from confedge.runtime.prediction import BatchPrediction, Prediction
from confedge.runtime.stats import StatsCollector
from confedge.system.progress import logger
from confedge.system.threads import PendingResult


class Auditor(ABC):
    """Audits a fraction `rate` of the images that exit at `audited_stages`. Thread-safe."""

    def __init__(self, rate: float, audited_stages: range) -> None:
        self._rate = rate
        self._audited_stages = audited_stages
        self._rng = random.Random()

    def audit_predictions(
        self,
        frames: Sequence[Frame],
        results: Sequence[Prediction | PendingResult[Prediction]],
        stats_collector: StatsCollector,
        is_concurrent: bool,
    ) -> None:
        """Audit a sample of `results`, which has one element per frame, and set each audited one's `audit_index`."""
        for frame, result in zip(frames, results, strict=True):
            if isinstance(result, Prediction) and self._should_audit(result.stage):
                result.audit_index = self._classify_frame(frame, is_concurrent)
                stats_collector.record_audits(1, int(result.index != result.audit_index))

    def audit_batch(self, frames: FrameBatch, result: BatchPrediction, stats_collector: StatsCollector) -> None:
        """Audit a sample of the rows of `result`."""
        rows = [row for row, stage in enumerate(result.stage.tolist()) if self._should_audit(stage)]
        stats_collector.record_audits(len(rows), int((result.index[rows] != self._classify_rows(frames, rows)).sum()))

    def _should_audit(self, exit_stage: int | None) -> bool:
        return exit_stage in self._audited_stages and self._rng.random() < self._rate

    @abstractmethod
    def _classify_frame(self, frame: Frame, is_concurrent: bool) -> int | None:
        """Return the larger model's class index."""

    @abstractmethod
    def _classify_rows(self, frames: FrameBatch, rows: Sequence[int]) -> list[int]:
        """Return the larger model's class index for each of `rows`."""


class _LastStageAuditor(Auditor):
    """Compares early exits with the last stage."""

    def __init__(self, rate: float, executor: Executor, batcher: DynamicBatcher) -> None:
        super().__init__(rate, range(executor.stage_count - 1))
        self._executor = executor
        self._batcher = batcher

    def _classify_frame(self, frame: Frame, is_concurrent: bool) -> int | None:
        return self._executor.classify([frame], is_concurrent, self._executor.stage_count - 1)[0].index

    def _classify_rows(self, frames: FrameBatch, rows: Sequence[int]) -> list[int]:
        result = BatchPrediction.create_empty(len(frames))
        self._batcher.rerun_last_stage(frames, rows, result)
        return [int(result.index[row]) for row in rows]


class _ReferenceAuditor(Auditor):
    """Compares a cascade's only stage with the reference, whose `runner` outputs logits."""

    def __init__(self, rate: float, executor: Executor, runner: GraphRunner, preprocess: Preprocess) -> None:
        super().__init__(rate, range(1))
        self._executor = executor
        self._runner = runner
        self._preprocess = preprocess

    def _classify_frame(self, frame: Frame, is_concurrent: bool = False) -> int:
        [logits] = self._runner.run([resize_frame(self._executor.download_frame(frame), self._preprocess)])
        return int(logits.argmax())

    def _classify_rows(self, frames: FrameBatch, rows: Sequence[int]) -> list[int]:
        return [self._classify_frame(frames[row]) for row in rows]


def open_auditor(
    bundle: Bundle,
    manifest: Manifest,
    executor: Executor,
    batcher: DynamicBatcher,
    rate: float,
    thread_count: int,
    device: int,
) -> Auditor | None:
    """Return the auditor of `manifest`, which is `bundle`'s as it runs on `executor`, or None if there is no audit."""
    if not rate:
        return None
    if len(manifest.stages) > 1:
        return _LastStageAuditor(rate, executor, batcher)
    if manifest.ends_with_reference:
        return None
    if not bundle.has_sources:
        logger.warning(
            "Nothing is audited: %s has one stage, and `pack --format runtime` left out its reference. "
            "To audit, load the bundle that was packed.",
            bundle.directory,
        )
        return None
    # One engine, because each holds a copy of the weights.
    runner = build_reference_runner(
        bundle, manifest.stages[0].backend, thread_count, max_batch_size=1, max_concurrency=1, device=device
    )
    runner.compile_engines()
    return _ReferenceAuditor(rate, executor, runner, manifest.reference.preprocess)
