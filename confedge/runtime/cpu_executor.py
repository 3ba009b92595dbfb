"""Running the stages on the CPU."""

from collections.abc import Sequence

import numpy as np

from confedge.array_types import PixelArray
from confedge.bundle.manifest import Manifest
from confedge.errors import UsageError
from confedge.images.decode import Frame
from confedge.images.resize import resize_frame
from confedge.options import DEFAULT_MAX_BATCH_SIZE
from confedge.runtime.backends.runner import build_cascade_runners
from confedge.runtime.executor import Executor
from confedge.runtime.gpu.interop import GpuPixels
from confedge.runtime.routing import ResultCollector, StageOutputs, route_batch
from confedge.system.resources import release_freed_memory


class CpuExecutor(Executor):
    """The executor for the CPU backends. `graphs` holds the serialized graph of each of `manifest.stages`."""

    is_gpu = False

    def __init__(
        self,
        manifest: Manifest,
        graphs: Sequence[bytes],
        thread_count: int,
        max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
    ) -> None:
        super().__init__(manifest)
        self._runners = build_cascade_runners(manifest.stages, graphs, thread_count, max_batch_size)
        # The last stage is the largest, so its temporary copies are made while no other engine holds memory.
        for runner, preprocess in zip(self._runners[::-1], self._preprocesses[::-1], strict=True):
            runner.run([np.zeros((preprocess.height, preprocess.width, 3), np.uint8)])
            release_freed_memory()
        self.concurrency = thread_count
        self.batch_sizes = [runner.large_batch_size for runner in self._runners]

    def route_frames(
        self, frames: Sequence[Frame], stage_indices: range, collector: ResultCollector, is_concurrent: bool
    ) -> Sequence[int]:
        resized_images: dict[int, PixelArray] = {}  # By image index, at the input size of the latest stage.

        def run_stage(stage_index: int, image_indices: Sequence[int]) -> StageOutputs:
            preprocess = self._preprocesses[stage_index]
            if not resized_images or preprocess != self._preprocesses[stage_index - 1]:
                for image_index in image_indices:
                    resized_images[image_index] = resize_frame(frames[image_index], preprocess)
            return self._runners[stage_index].run([resized_images[index] for index in image_indices], is_concurrent)

        return route_batch(run_stage, self.exit_rules, len(frames), stage_indices, collector)

    def compile_engines(self) -> None:
        for runner in reversed(self._runners):
            runner.compile_engines()

    def import_gpu_array(self, array: object, stream: object) -> GpuPixels:
        raise UsageError("The image is a GPU array, but this cascade runs on the CPU. Copy it to a NumPy array first.")

    def run_stage(self, stage_index: int, images: Sequence[PixelArray]) -> StageOutputs:
        return self._runners[stage_index].run_individually(images)

    def close(self) -> None:
        """Do nothing: a CPU engine is freed with its last reference."""
