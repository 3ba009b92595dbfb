"""Running the stages on a GPU."""

import itertools
from collections.abc import Sequence
from typing import Any

from confedge.array_types import PixelArray
from confedge.bundle.manifest import Manifest
from confedge.images.decode import Frame
from confedge.images.resize import Preprocess, resize_frame
from confedge.options import DEFAULT_MAX_BATCH_SIZE
from confedge.runtime.executor import Executor
from confedge.runtime.frame_batch import FrameBatch
from confedge.runtime.gpu.interop import GpuPixels
from confedge.runtime.gpu.pipeline import STAGING_BUFFER_COUNT, GpuPipeline, StageGraph
from confedge.runtime.gpu.program import ProgramLoader, list_batch_sizes
from confedge.runtime.gpu.resizer import ResizeJob
from confedge.runtime.gpu.staging_buffer import StagingBuffer
from confedge.runtime.routing import ResultCollector, StageOutputs, route_batch


class GpuExecutor(Executor):
    """Each stage has its own stream, so one caller's frames run in the first stage while another's run in the last."""

    is_gpu = True
    concurrency = STAGING_BUFFER_COUNT

    def __init__(
        self,
        manifest: Manifest,
        graphs: Sequence[bytes],
        load_program: ProgramLoader,
        device_index: int,
        max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
    ) -> None:
        super().__init__(manifest)
        self.batch_sizes = [max_batch_size] * self.stage_count
        stage_graphs = [
            StageGraph(f"{stage.model} in {stage.precision}", graph, stage.precision)
            for stage, graph in zip(manifest.stages, graphs, strict=True)
        ]
        self.pipeline = GpuPipeline(device_index, load_program, stage_graphs, list_batch_sizes(max_batch_size))

    def route_frames(
        self, frames: Sequence[Frame], stage_indices: range, collector: ResultCollector, is_concurrent: bool
    ) -> Sequence[int]:
        """Route at most `max_batch_size` frames, which is what one staging buffer holds."""
        if len(frames) > self.pipeline.max_image_count:
            raise ValueError(f"{len(frames)} frames exceed max_batch_size={self.pipeline.max_image_count}")
        return self.pipeline.call_with_buffer(self._route_with_buffer, frames, stage_indices, collector)

    def compile_engines(self) -> None:
        """Do nothing: each stage has one engine, for every batch size."""

    def import_gpu_array(self, array: object, stream: object) -> GpuPixels:
        return self.pipeline.import_array(array, stream)

    def download_frame(self, frame: Frame) -> Frame:
        pixels = frame.pixels
        if not isinstance(pixels, GpuPixels):
            return frame
        host_pixels = self.pipeline.call_with_buffer(lambda _: self.pipeline.download_array(pixels[None]))
        return FrameBatch(host_pixels, frame.bgr)[0]

    def run_stage(self, stage_index: int, images: Sequence[PixelArray]) -> StageOutputs:
        return self.pipeline.run_images(stage_index, images)

    def close(self) -> None:
        self.pipeline.close()

    def _route_with_buffer(
        self, buffer: StagingBuffer, frames: Sequence[Frame], stage_indices: range, collector: ResultCollector
    ) -> Sequence[int]:
        addresses_by_image: dict[int, int] = {}  # Of the latest stage's inputs.

        def run_stage(stage_index: int, image_indices: Sequence[int]) -> StageOutputs:
            preprocess = self._preprocesses[stage_index]
            if addresses_by_image and preprocess == self._preprocesses[stage_index - 1]:
                addresses = [addresses_by_image[index] for index in image_indices]
            else:
                addresses = self._prepare_inputs(buffer, _select_stacks(frames, image_indices), preprocess)
                addresses_by_image.update(zip(image_indices, addresses, strict=True))
            return self.pipeline.run_stage(buffer, stage_index, addresses)

        return route_batch(run_stage, self.exit_rules, len(frames), stage_indices, collector)

    def _prepare_inputs(
        self, buffer: StagingBuffer, stacks: Sequence[tuple[Any, bool]], preprocess: Preprocess
    ) -> list[int]:
        """Return the device address at which each image will be packed RGB at the stage's size."""
        input_shape = (preprocess.height, preprocess.width, 3)
        image_bytes = preprocess.height * preprocess.width * 3
        addresses: list[int] = []
        resize_jobs = []
        for pixels, bgr in stacks:
            has_input_shape = preprocess.crop == 1 and pixels.shape[1:] == input_shape
            is_on_gpu = isinstance(pixels, GpuPixels)
            if is_on_gpu and has_input_shape and not bgr and pixels.strides[1:] == (3 * preprocess.width, 3, 1):
                addresses += itertools.islice(itertools.count(pixels.address, pixels.strides[0]), len(pixels))
                continue
            address = buffer.reserve_inputs(len(pixels) * image_bytes)
            addresses += range(address, address + len(pixels) * image_bytes, image_bytes)
            if has_input_shape and not is_on_gpu:
                buffer.write_inputs(address, pixels[..., ::-1] if bgr else pixels)
            else:
                resize_jobs.append(ResizeJob(pixels, bgr, address))
        if resize_jobs:
            for job in self.pipeline.resizer.enqueue_jobs(buffer, resize_jobs, preprocess):
                self._resize_on_host(buffer, job, preprocess)
        return addresses

    def _resize_on_host(self, buffer: StagingBuffer, job: ResizeJob, preprocess: Preprocess) -> None:
        pixels = self.pipeline.download_array(job.pixels) if isinstance(job.pixels, GpuPixels) else job.pixels
        address = job.output_address
        for frame in FrameBatch(pixels, job.bgr):
            resized = resize_frame(frame, preprocess)
            buffer.write_inputs(address, resized)
            address += resized.size


def _select_stacks(frames: Sequence[Frame], image_indices: Sequence[int]) -> list[tuple[Any, bool]]:
    """Return the selected frames as (N, H, W, C) arrays with their `bgr` flags. A whole `FrameBatch` is one array."""
    if isinstance(frames, FrameBatch):
        if len(image_indices) == len(frames):
            return [(frames.pixels, frames.bgr)]
        return [(frames.pixels[index : index + 1], frames.bgr) for index in image_indices]
    return [(frames[index].pixels[None], frames[index].bgr) for index in image_indices]
