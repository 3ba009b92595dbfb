"""The protocols that every backend implements."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from numpy.typing import NDArray

from confedge.array_types import PixelArray
from confedge.options import Backend, Precision

if TYPE_CHECKING:
    from confedge.runtime.gpu.driver import CudaDevice
    from confedge.runtime.gpu.program import EngineBuildSpec, GpuProgram

TENSORRT_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")


class EngineConfig(NamedTuple):
    """The workload that an engine is compiled for. GPU engines use only `batch_size` and `device`."""

    batch_size: int  # Images per call.
    thread_count: int  # CPU threads, shared by all concurrent calls.
    concurrency: int  # Maximum number of concurrent calls.
    device: int = 0  # The index of the GPU.


class Engine(Protocol):
    """One graph, compiled for one `EngineConfig`. Thread-safe. Its resources are freed with its last reference."""

    def run(self, images: PixelArray) -> Sequence[NDArray[Any]]:
        """Return the graph's outputs, in order, for `images`, an (N, H, W, 3) RGB array. The caller owns them."""

    def warm_up(self) -> None:
        """Do now any compilation that the engine would otherwise leave to a call."""


class InferenceBackend(Protocol):
    """An inference library that compiles ONNX graphs. Immutable and hashable.

    Each method raises `BackendError` if the library or its device is unavailable.
    """

    @property
    def name(self) -> Backend:
        """The value of `--backend` and of `Stage.backend`."""

    @property
    def is_gpu(self) -> bool:
        """Whether the backend takes graphs that were converted for a GPU. Also true for an emulated GPU backend."""

    @property
    def is_emulated(self) -> bool:
        """Whether the CPU emulates the backend. Its latencies then say nothing about the target device."""

    @property
    def emulation_reason(self) -> str | None:
        """Why the real backend is unavailable, or None unless `is_emulated`."""

    def get_precisions(self) -> tuple[Precision, ...]:
        """Return the precisions that the backend supports on this machine."""

    def get_version(self) -> str:
        """Return the library's version. A GPU backend includes the device."""

    def compile_graph(self, graph: bytes, precision: Precision, config: EngineConfig) -> Engine:
        """Compile `graph`, a serialized ONNX model whose only input is `image`."""


@runtime_checkable
class GpuBackend(InferenceBackend, Protocol):
    """A backend that runs on a real GPU."""

    def load_program(self, device: "CudaDevice", stream: Any, build_spec: "EngineBuildSpec") -> "GpuProgram":
        """Build or load the graph in `build_spec`, bound to the CUDA `stream` on `device`."""
