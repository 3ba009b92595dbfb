"""Running one graph on any number of images, with engines of fixed batch size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from confedge.array_types import PixelArray
from confedge.bundle.manifest import Stage
from confedge.bundle.storage import Bundle
from confedge.options import DEFAULT_MAX_BATCH_SIZE, Backend, Precision
from confedge.runtime.backends.protocol import Engine, EngineConfig, InferenceBackend
from confedge.runtime.backends.registry import resolve_backend
from confedge.system.resources import release_freed_memory
from confedge.system.threads import InterruptSafeLock, prefetch_map

if TYPE_CHECKING:
    from confedge.runtime.gpu.engine import GpuEngine

# Above about this many multiply-adds per call, activations exceed the CPU cache and a larger batch is no faster.
_MAX_FLOPS_PER_CALL = 1.2e9
# On a CPU, this batch size gives most of the gain of a larger one, and a few concurrent callers fill it.
MEDIUM_BATCH_SIZE = 4
# Batches save too little time for their engine's memory at a stage that a smaller share of the images reaches.
_MIN_BATCHED_SHARE = 0.1


class GraphRunner:
    """Splits images into batches and runs each on an engine compiled for its size. Thread-safe.

    Engines are compiled on first use, unless `compile_engines` has compiled them all.

    Args:
        graph: A serialized ONNX model whose only input is `image`.
        backend: Compiles the engines.
        precision: Passed to `backend.compile_graph`.
        thread_count: The number of CPU threads, shared by all concurrent calls.
        flops: The graph's multiply-adds per image, which determine `large_batch_size`.
        fixed_batch: The only batch size that the graph accepts, or None if its batch dimension is dynamic.
        max_batch_size: The upper limit of `large_batch_size`.
        max_concurrency: The number of concurrent calls that run at once on a CPU. By default, `thread_count`.
        device: The index of the GPU, for a GPU backend.
    """

    def __init__(
        self,
        graph: bytes,
        backend: InferenceBackend,
        precision: Precision,
        thread_count: int,
        flops: int,
        fixed_batch: int | None,
        max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
        max_concurrency: int | None = None,
        device: int = 0,
    ) -> None:
        self._graph = graph
        self._backend = backend
        self._precision = precision
        self._thread_count = thread_count
        self._max_concurrency = max_concurrency or thread_count
        self._device = device
        self._is_on_gpu = backend.is_gpu and not backend.is_emulated
        self._small_batch_size = fixed_batch or 1
        self.large_batch_size = fixed_batch or (
            max_batch_size if self._is_on_gpu else _select_large_batch_size(flops, max_batch_size)
        )
        medium_batch_size = fixed_batch or min(MEDIUM_BATCH_SIZE, self.large_batch_size)
        self._cpu_batch_sizes = sorted({self._small_batch_size, medium_batch_size, self.large_batch_size}, reverse=True)
        self._engines: dict[tuple[int, int], Engine] = {}  # By batch size and concurrency.
        self._compile_lock = InterruptSafeLock()

    def compile_engines(self) -> None:
        """Compile and warm up every CPU engine of a cascade, then free the serialized graph.

        Afterwards, a call with several images must have `is_concurrent`.
        """
        keys = {(self._small_batch_size, 1), *((size, self._max_concurrency) for size in self._cpu_batch_sizes)}
        missing_keys = sorted(keys - self._engines.keys())
        engines = prefetch_map(self._compile_engine, missing_keys, self._thread_count)
        self._engines.update(zip(missing_keys, engines, strict=True))
        for engine in self._engines.values():
            engine.warm_up()
        self._graph = b""
        release_freed_memory()

    def run(self, images: Sequence[PixelArray], is_concurrent: bool = False) -> Sequence[NDArray[Any]]:
        """Return the graph's outputs, each with one row per image.

        Args:
            images: At least one (H, W, 3) RGB array, at the graph's input size.
            is_concurrent: Whether other threads are calling too. The calls then divide the CPU threads.
        """
        if self._is_on_gpu:
            # A GPU engine serves every thread and pads partial batches. Each is built only if it is used.
            batch_size = self._small_batch_size if len(images) == 1 else self.large_batch_size
            return self._get_engine(batch_size, 1).run(np.array(images))
        concurrency = self._max_concurrency if is_concurrent else 1
        image_count = len(images)
        if image_count == 1 and self._small_batch_size == 1:
            return self._get_engine(1, concurrency).run(images[0][None])

        batch_outputs = []
        start = 0
        while start < image_count:
            full_batch_sizes = (size for size in self._cpu_batch_sizes if size <= image_count - start)
            batch_size = next(full_batch_sizes, self._small_batch_size)
            batch = list(images[start : start + batch_size])
            padding = [batch[0]] * (batch_size - len(batch))
            batch_outputs.append(self._get_engine(batch_size, concurrency).run(np.array(batch + padding)))
            start += batch_size
        return [output[:image_count] for output in concatenate_outputs(batch_outputs)]

    def run_individually(self, images: Sequence[PixelArray]) -> Sequence[NDArray[Any]]:
        """Like `run`, but with one call per image, so that no batch engine is compiled."""
        return concatenate_outputs([self.run([image]) for image in images])

    def measure_device_ms(self) -> float | None:
        """Return the GPU's own time for one image, in milliseconds, or None if the graph runs on the CPU."""
        if not self._is_on_gpu:
            return None
        return cast("GpuEngine", self._get_engine(self._small_batch_size, 1)).measure_device_ms()

    def _get_engine(self, batch_size: int, concurrency: int) -> Engine:
        key = (batch_size, concurrency)
        if key not in self._engines:
            with self._compile_lock:
                if key not in self._engines:
                    self._engines[key] = self._compile_engine(key)
        return self._engines[key]

    def _compile_engine(self, key: tuple[int, int]) -> Engine:
        batch_size, concurrency = key
        config = EngineConfig(batch_size, self._thread_count, concurrency, self._device)
        return self._backend.compile_graph(self._graph, self._precision, config)


def build_stage_runner(
    stage: Stage,
    graph: bytes,
    thread_count: int,
    max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
    max_concurrency: int | None = None,
) -> GraphRunner:
    """Return a runner for `graph` with the backend, precision and batch size of `stage`."""
    backend, precision = resolve_backend(stage.backend), stage.float_precision or stage.precision
    return GraphRunner(
        graph, backend, precision, thread_count, stage.flops, stage.fixed_batch, max_batch_size, max_concurrency
    )


def build_reference_runner(bundle: Bundle, backend_name: Backend, thread_count: int, **options: int) -> GraphRunner:
    """Return a runner of the reference's FP32 source graph, which outputs logits. `options` go to `GraphRunner`."""
    source = bundle.manifest.reference
    graph, backend = bundle.read(source.graph), resolve_backend(backend_name)
    return GraphRunner(graph, backend, "fp32", thread_count, source.flops, source.fixed_batch, **options)


def build_cascade_runners(
    stages: Sequence[Stage], graphs: Sequence[bytes], thread_count: int, max_batch_size: int = DEFAULT_MAX_BATCH_SIZE
) -> list[GraphRunner]:
    """Return a runner for each stage. On a CPU a later stage gets fewer engines, each of which holds its weights."""
    runners = []
    reach_share = 1.0
    for stage_index, (stage, graph) in enumerate(zip(stages, graphs, strict=True)):
        batch_size, concurrency = max_batch_size, thread_count
        if stage_index > 0 and not resolve_backend(stage.backend).is_gpu:
            batch_size = min(max_batch_size, MEDIUM_BATCH_SIZE) if reach_share >= _MIN_BATCHED_SHARE else 1
            concurrency = _select_later_stage_concurrency(stage.flops, thread_count)
        runners.append(build_stage_runner(stage, graph, thread_count, batch_size, concurrency))
        reach_share -= stage.share or 0
    return runners


def concatenate_outputs(batch_outputs: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Join the outputs of several calls along the batch axis: `batch_outputs[call][output]` becomes `[output]`."""
    return [np.concatenate(arrays) for arrays in zip(*batch_outputs, strict=True)]


def _select_later_stage_concurrency(flops: int, thread_count: int) -> int:
    """Give each call of a large model several threads, which it uses well, so that fewer engines hold its weights."""
    if MEDIUM_BATCH_SIZE * flops <= _MAX_FLOPS_PER_CALL:
        return thread_count
    threads_per_call = 2 if thread_count <= 8 else 4
    return max(thread_count // threads_per_call, 1)


def _select_large_batch_size(flops: int, max_batch_size: int) -> int:
    for batch_size in (max_batch_size, 16, 8, MEDIUM_BATCH_SIZE):
        if batch_size <= max_batch_size and batch_size * flops <= _MAX_FLOPS_PER_CALL:
            return batch_size
    return 1
