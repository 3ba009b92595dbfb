"""ONNX Runtime's CUDA provider, bound to the GPU runtime's own memory and streams."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import onnx

from confedge.errors import BackendError, summarize_exception
from confedge.options import Backend, Precision
from confedge.runtime.backends.protocol import EngineConfig
from confedge.runtime.gpu.driver import CudaDevice, get_device_info
from confedge.runtime.gpu.engine import GpuEngine
from confedge.runtime.gpu.program import DeviceTensor, EngineBuildSpec, Profile
from confedge.system.imports import import_optional

_PROVIDER = "CUDAExecutionProvider"
_TEST_GRAPH = '<ir_version: 9, opset_import: ["": 19]> test (float[1] x) => (float[1] y) { y = Relu(x) }'
# Before 1.25, the provider lacks opset 19 kernels for these operators, and silently runs them on the CPU.
_OPERATORS_WITHOUT_OPSET_19 = ("AveragePool", "Pad", "Resize")
_OPSET_19_ATTRIBUTE_VALUES = (b"wrap", b"half_pixel_symmetric")


@dataclass(frozen=True)
class CudaBackend:
    """The `GpuBackend` for ONNX Runtime's CUDA provider."""

    name: ClassVar[Backend] = "cuda"
    is_gpu = True
    is_emulated = False
    emulation_reason = None

    def get_precisions(self) -> tuple[Precision, ...]:
        _import_onnxruntime()
        get_device_info()
        return ("fp32", "fp16")  # The provider has no INT8 convolutions: INT8 would only add rounding to FP16.

    def get_version(self) -> str:
        onnxruntime = _import_onnxruntime()
        device_info = get_device_info()
        with contextlib.closing(CudaDevice(0)) as device, device:  # A provider that is listed may still fail to load.
            _create_session(onnx.parser.parse_model(_TEST_GRAPH).SerializeToString(), {}, {})
        return f"ONNX Runtime {onnxruntime.__version__} on {device_info}"

    def compile_graph(self, graph: bytes, precision: Precision, config: EngineConfig) -> GpuEngine:
        return GpuEngine(self.load_program, graph, precision, config.batch_size, config.device)

    def load_program(self, device: CudaDevice, stream: Any, build_spec: EngineBuildSpec) -> "CudaProgram":
        return CudaProgram(device, stream, build_spec)


class CudaProgram:
    """One session per profile, since a session plans its convolutions again whenever the batch size changes."""

    def __init__(self, device: CudaDevice, stream: Any, spec: EngineBuildSpec) -> None:
        provider_options = {"device_id": device.index, "user_compute_stream": int(stream), "use_tf32": 0}
        graph = lower_opset(spec.graph)
        self._device_index = device.index
        self._run_options = _import_onnxruntime().RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._sessions = [_create_session(graph, provider_options, profile) for profile in spec.profiles]
        self._bindings = [session.io_binding() for session in self._sessions]
        device.add_finalizer(self._sessions.clear)
        device.add_finalizer(self._bindings.clear)

    def enqueue_run(
        self, profile_index: int, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]
    ) -> None:
        binding = self._bindings[profile_index]
        try:
            for bind_tensor, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name, tensor in tensors.items():
                    bind_tensor(name, "cuda", self._device_index, tensor.dtype.type, tensor.shape, tensor.address)
            self._sessions[profile_index].run_with_iobinding(binding, self._run_options)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise _make_backend_error(error) from error

    def is_capturable(self, profile_index: int) -> bool:
        return False  # A run allocates, and may copy from host buffers that it then frees.


def lower_opset(graph: bytes) -> bytes:
    """Return `graph` at opset 18 if that gives it more CUDA kernels and changes no operator's meaning."""
    model = onnx.load_from_string(graph)
    nodes = [node for node in model.graph.node if node.op_type in _OPERATORS_WITHOUT_OPSET_19]
    default_opset = next(opset for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    if not nodes or default_opset.version != 19:
        return graph
    if any(attribute.s in _OPSET_19_ATTRIBUTE_VALUES for node in nodes for attribute in node.attribute):
        return graph
    default_opset.version = 18
    try:
        onnx.checker.check_model(model, full_check=True)  # It rejects the attributes and types that 19 added.
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return graph
    return model.SerializeToString()


def _import_onnxruntime() -> Any:
    try:
        onnxruntime = import_optional("onnxruntime", "The cuda backend")
    except BackendError as error:
        reason = summarize_exception(error.__cause__ or error)
        raise BackendError(f"The cuda backend needs onnxruntime-gpu ({reason}). Install it with pip.") from error
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            "The cuda backend needs onnxruntime-gpu, but this is onnxruntime for CPUs. The two packages overwrite each "
            "other, so run: pip uninstall onnxruntime onnxruntime-gpu, then: pip install onnxruntime-gpu "
            "(on a Jetson, NVIDIA's build of it)."
        )
    return onnxruntime


@cache
def _preload_libraries(onnxruntime: Any) -> None:
    """Load CUDA and cuDNN from NVIDIA's pip packages, in the releases that can."""
    if hasattr(onnxruntime, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()


def _create_session(graph: bytes, provider_options: Mapping[str, object], profile: Profile) -> Any:
    onnxruntime = _import_onnxruntime()
    _preload_libraries(onnxruntime)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session_options.log_severity_level = 4  # Errors are raised as exceptions too.
    if "image" in profile:  # With a known batch size, shapes are computed now instead of on the host in each run.
        session_options.add_free_dimension_override_by_name("batch", profile["image"][0])
    provider = (_PROVIDER, {name: str(value) for name, value in provider_options.items()})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session = onnxruntime.InferenceSession(graph, session_options, providers=[provider], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise _make_backend_error(error) from error
    # When a library is missing, ONNX Runtime only warns, and uses the CPU.
    if session.get_providers()[0] != _PROVIDER:
        raise BackendError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load its CUDA provider, and would run on the CPU. "
            "Install the CUDA and cuDNN that it was built for: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    session.disable_fallback()
    return session


def _make_backend_error(error: Exception) -> BackendError:
    return BackendError(
        f"ONNX Runtime cannot run this graph on the GPU: {summarize_exception(error)}. Try --backend tensorrt."
    )
