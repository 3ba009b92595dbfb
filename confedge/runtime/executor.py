"""The interface between a cascade and the device that runs its stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from confedge.array_types import PixelArray
from confedge.bundle.manifest import Manifest
from confedge.images.decode import Color, Frame
from confedge.runtime.frame_batch import convert_gpu_image
from confedge.runtime.gpu.interop import GpuPixels
from confedge.runtime.prediction import Prediction
from confedge.runtime.routing import PredictionCollector, ResultCollector, StageOutputs, list_exit_rules


class Executor(ABC):
    """The stages of one bundle, compiled for one device. Thread-safe."""

    is_gpu: bool
    concurrency: int  # The number of calling threads that keeps the device fully used.
    batch_sizes: list[int]  # For each stage, the number of images per call at which it is most efficient.

    def __init__(self, manifest: Manifest) -> None:
        self.labels = manifest.labels
        self.stage_count = len(manifest.stages)
        self.exit_rules = list_exit_rules(manifest)
        self._preprocesses = [stage.preprocess for stage in manifest.stages]

    def classify(self, frames: Sequence[Frame], is_concurrent: bool = False, first_stage: int = 0) -> list[Prediction]:
        """Route `frames` through the stages from `first_stage` on, and return one prediction per frame, in order.

        On a GPU, one call takes at most `batch_sizes[0]` frames.
        """
        collector = PredictionCollector(self.labels, len(frames))
        self.route_frames(frames, range(first_stage, self.stage_count), collector, is_concurrent)
        return collector.predictions

    def import_gpu_frame(self, image: object, color: Color | None, stream: object = None) -> Frame:
        """Wrap the GPU array `image` as a frame, without a copy."""
        return convert_gpu_image(self.import_gpu_array(image, stream), color)

    def download_frame(self, frame: Frame) -> Frame:
        """Return `frame` with its pixels in host memory. An executor that imports GPU arrays overrides this."""
        return frame

    @abstractmethod
    def route_frames(
        self, frames: Sequence[Frame], stage_indices: range, collector: ResultCollector, is_concurrent: bool
    ) -> Sequence[int]:
        """Resize `frames` and run `route_batch` on them. `is_concurrent` means that other threads are calling too."""

    @abstractmethod
    def compile_engines(self) -> None:
        """Compile the stages' engines for concurrent calls and batches, which are otherwise compiled on first use."""

    @abstractmethod
    def import_gpu_array(self, array: object, stream: object) -> GpuPixels:
        """Return a view of a GPU array. `stream` is the CUDA stream that writes it, or None."""

    @abstractmethod
    def run_stage(self, stage_index: int, images: Sequence[PixelArray]) -> StageOutputs:
        """Return one stage's outputs for `images`, RGB arrays at its input size."""

    @abstractmethod
    def close(self) -> None:
        """Release the device's resources."""
