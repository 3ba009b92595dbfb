"""A one-stage GPU pipeline as an `Engine`."""

from typing import Any

from numpy.typing import NDArray

from confedge.array_types import PixelArray
from confedge.options import Precision
from confedge.runtime.gpu.pipeline import GpuPipeline, StageGraph
from confedge.runtime.gpu.program import ProgramLoader


class GpuEngine:
    """One graph on a GPU, built for a single batch size. Unlike a CPU engine, it pads a smaller batch itself."""

    def __init__(
        self, load_program: ProgramLoader, graph: bytes, precision: Precision, batch_size: int, device: int
    ) -> None:
        stage_graph = StageGraph(f"the {precision} engine for batches of {batch_size}", graph, precision)
        self._pipeline = GpuPipeline(device, load_program, [stage_graph], [batch_size])

    def run(self, images: PixelArray) -> list[NDArray[Any]]:
        return self._pipeline.run_images(0, images)

    def warm_up(self) -> None:
        """Do nothing: the pipeline is complete."""

    def measure_device_ms(self, launch_count: int = 50) -> float:
        """Return the GPU's time for one launch, without copies."""
        return self._pipeline.measure_device_ms(0, 0, launch_count)
