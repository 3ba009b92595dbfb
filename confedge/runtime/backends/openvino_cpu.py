"""OpenVINO on the CPU."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, ClassVar

from numpy.typing import NDArray

from confedge.array_types import PixelArray
from confedge.bundle.graph_names import LOGITS_TENSOR
from confedge.errors import BackendError, summarize_exception
from confedge.options import Backend, Precision
from confedge.runtime.backends.protocol import EngineConfig
from confedge.system.imports import import_optional
from confedge.system.resources import release_freed_memory
from confedge.system.threads import InterruptSafeLock, WorkerPool, prefetch_map


@dataclass(frozen=True)
class OpenVinoBackend:
    """The `InferenceBackend` for OpenVINO's CPU plugin."""

    name: ClassVar[Backend] = "openvino"
    is_gpu = False
    is_emulated = False
    emulation_reason = None

    # If false, an INT8 graph is quantized and dequantized as specified, but computed with float kernels.
    use_int8_kernels: bool = True

    def get_precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "bf16", "int8") if _has_native_bf16() else ("fp32", "int8")

    def get_version(self) -> str:
        return str(_import_openvino().get_version()).partition("-")[0]

    def compile_graph(self, graph: bytes, precision: Precision, config: EngineConfig) -> "OpenVinoEngine":
        # Compiling one INT8 model with several streams sometimes drops a scale, which gives wrong outputs (observed in
        # OpenVINO 2026.5). Each concurrent call therefore gets its own single-stream copy of a quantized model.
        is_quantized = b"DequantizeLinear" in graph
        copy_count = config.concurrency if is_quantized else 1
        properties: dict[str, object] = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": config.thread_count // copy_count,
            "NUM_STREAMS": config.concurrency // copy_count,
            # Pinning would assign every engine, and every process in a container, to the same first cores.
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": config.concurrency > 1,
        }
        if not self.use_int8_kernels:
            properties["LP_TRANSFORMS_MODE"] = "NO"
        try:
            compile_model = partial(_compile_model, _parse_graph(graph), precision, config.batch_size, properties)
            return OpenVinoEngine(compile_model if copy_count > 1 else cache(compile_model), config.concurrency)
        except RuntimeError as error:
            raise _make_backend_error(error) from error


class _ParsedGraph:
    """An OpenVINO model. Its clones, and the engines that are compiled from them, share its constants."""

    def __init__(self, graph: bytes) -> None:
        self._model = _get_shared_core().read_model(graph)
        self._lock = InterruptSafeLock()
        release_freed_memory()  # Parsing makes two temporary copies of the weights.

    def clone_model(self, batch_size: int) -> Any:
        """Return a model with static shapes, which makes small models much faster."""
        with self._lock:
            model = self._model.clone()
        model.reshape([batch_size, *list(model.input().partial_shape)[1:]])
        return model


@dataclass(frozen=True)
class _CompiledModel:
    model: Any
    output_count: int  # The graph's own outputs. `model` may have an extra one after them.


@dataclass(frozen=True, slots=True)
class _InferRequest:
    """An OpenVINO request, with NumPy views of the buffers that it owns."""

    handle: Any
    input_view: PixelArray
    output_views: list[NDArray[Any]]


class OpenVinoEngine:
    """An `Engine` with a pool of up to `concurrency` requests.

    Without `warm_up`, a call creates a request only if all existing ones are busy, so copies compile on demand.
    """

    def __init__(self, get_compiled_model: Callable[[], _CompiledModel], concurrency: int) -> None:
        self._get_compiled_model = get_compiled_model
        self._concurrency = concurrency
        self._idle_requests = [self._create_request()]
        # A semaphore. `threading.Semaphore` is written in Python, so a KeyboardInterrupt can corrupt it.
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(concurrency):
            self._permits.put(None)
        _live_engines.add(self)

    def warm_up(self) -> None:
        missing_count = self._concurrency - len(self._idle_requests)
        try:
            self._idle_requests += list(
                prefetch_map(lambda _: self._create_request(), range(missing_count), missing_count)
            )
        except RuntimeError as error:
            raise _make_backend_error(error) from error

    def run(self, images: PixelArray) -> list[NDArray[Any]]:
        held_permits: list[None] = []
        try:
            # One C call takes the permit and records it. With an assignment, an interrupt could come between the two.
            held_permits.extend(map(SimpleQueue.get, (self._permits,)))
            return self._run_request(images)
        except RuntimeError as error:
            raise _make_backend_error(error) from error
        finally:
            if held_permits:
                self._permits.put(None)

    def _run_request(self, images: PixelArray) -> list[NDArray[Any]]:
        """Run an idle request. One that an interrupt drops from the pool is created again when it is needed."""
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._create_request()
        try:
            request.input_view[...] = images
            request.handle.infer(share_outputs=True)
            return [view.copy() for view in request.output_views]
        finally:
            self._idle_requests.append(request)

    def _create_request(self) -> _InferRequest:
        """Create a request and warm it up on a black image."""
        compiled = self._get_compiled_model()
        handle = compiled.model.create_infer_request()
        input_view = handle.get_input_tensor().data
        input_view.fill(0)
        handle.infer()
        output_views = [tensor.data for tensor in handle.output_tensors[: compiled.output_count]]
        return _InferRequest(handle, input_view, output_views)


def read_graph(graph: bytes, batch_size: int) -> Any:
    """Return `graph` as an OpenVINO model with static shapes."""
    try:
        return _parse_graph(graph).clone_model(batch_size)
    except RuntimeError as error:
        raise _make_backend_error(error) from error


def _parse_graph(graph: bytes) -> _ParsedGraph:
    """Parse `graph`, unless a live engine was compiled from the same bytes."""
    key = (len(graph), hash(graph))  # A 64-bit SipHash, which `graph` caches for its other engines.
    parsed_graph = _parsed_graphs.get(key)
    if parsed_graph is None:
        parsed_graph = _parsed_graphs[key] = _ParsedGraph(graph)
    return parsed_graph


def _compile_model(
    graph: _ParsedGraph, precision: Precision, batch_size: int, properties: dict[str, object]
) -> _CompiledModel:
    model = graph.clone_model(batch_size)
    output_count = len(model.outputs)
    if precision == "bf16":
        # OpenVINO rounds the last layer's result to BF16 unless it is an output. The head after it stays in FP32.
        with contextlib.suppress(RuntimeError):
            model.add_outputs(LOGITS_TENSOR)
    # A shared Core would reuse a freed engine's threads for the next engine, and a forked child does not have them.
    return _CompiledModel(create_core().compile_model(model, "CPU", properties), output_count)


def create_core() -> Any:
    """Return a Core whose CPU plugin was loaded on a thread that has exited.

    The plugin replaces the alternate signal stack (`sigaltstack`) of the thread that loads it. Its destructor unmaps
    that stack and restores the previous one, which another plugin may have unmapped, so the next signal would crash
    the process or overwrite its memory. The setting is per thread, and so ends with the temporary thread.
    """
    core = _import_openvino().Core()
    with contextlib.closing(WorkerPool(1)) as pool:
        pool.submit_task(partial(core.get_versions, "CPU")).wait()
    return core


def _import_openvino() -> Any:
    return import_optional("openvino", "The openvino backend")


@cache
def _get_shared_core() -> Any:
    """Return the Core that reads models and device properties. It never compiles a model."""
    return create_core()


@cache
def _has_native_bf16() -> bool:
    # OpenVINO emulates BF16 slowly on some processors, and makes it the default precision only where it is native.
    default_precision = _get_shared_core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    return bool(default_precision.get_type_name() == "bf16")


def _make_backend_error(error: Exception) -> BackendError:
    return BackendError(f"OpenVINO cannot run this graph: {summarize_exception(error)}. Try --backend onnxruntime.")


def _leak_inherited_engines() -> None:
    """Keep every engine alive in a forked child: its destructor would join threads that exist only in the parent."""
    for engine in _live_engines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


_parsed_graphs: weakref.WeakValueDictionary[tuple[int, int], _ParsedGraph] = weakref.WeakValueDictionary()
_live_engines: weakref.WeakSet[OpenVinoEngine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_engines)
