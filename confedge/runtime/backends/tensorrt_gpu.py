"""TensorRT, or TensorRT-RTX where only that is installed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from confedge.errors import BackendError, summarize_exception
from confedge.options import Backend, Precision
from confedge.runtime.backends.protocol import TENSORRT_PRECISIONS, EngineConfig
from confedge.runtime.gpu.driver import CudaDevice, get_device_info
from confedge.runtime.gpu.engine import GpuEngine
from confedge.runtime.gpu.engine_cache import ENGINE_CACHE, load_or_build_engine, make_engine_key
from confedge.runtime.gpu.program import DeviceTensor, EngineBuildSpec
from confedge.runtime.gpu.tensorrt_builder import find_builder


@dataclass(frozen=True)
class TensorRtBackend:
    """The `GpuBackend` for TensorRT."""

    name: ClassVar[Backend] = "tensorrt"
    is_gpu = True
    is_emulated = False
    emulation_reason = None

    def get_precisions(self) -> tuple[Precision, ...]:
        get_device_info()
        find_builder()
        return TENSORRT_PRECISIONS

    def get_version(self) -> str:
        device_info = get_device_info()
        builder = find_builder()
        builder.create_runtime()  # TensorRT checks its compatibility with the driver only here.
        return f"{builder} on {device_info}"

    def compile_graph(self, graph: bytes, precision: Precision, config: EngineConfig) -> GpuEngine:
        return GpuEngine(self.load_program, graph, precision, config.batch_size, config.device)

    def load_program(self, device: CudaDevice, stream: Any, build_spec: EngineBuildSpec) -> "TensorRtProgram":
        return TensorRtProgram(device, stream, build_spec)


class TensorRtProgram:
    """An engine with one execution context per profile, since a CUDA graph freezes the state of its context.

    The contexts share one block of activation memory with every other program on the stream.
    """

    def __init__(self, device: CudaDevice, stream: Any, spec: EngineBuildSpec) -> None:
        self._builder = builder = find_builder()
        self._stream = int(stream)
        self._display_name = spec.display_name
        self._contexts: list[Any] = []  # The bindings keep the engine and the runtime alive as long as a context.
        self._runtime_objects: list[Any] = []  # They must outlive the contexts.
        device.add_finalizer(self._runtime_objects.clear)
        device.add_finalizer(self._contexts.clear)

        engine = load_or_build_engine(builder, device, spec, builder.create_runtime().deserialize_cuda_engine)
        builder.pop_first_error()  # It can only concern a stale engine, which has been replaced.
        allocation_strategy = builder.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not builder.is_rtx:
            self._create_contexts(device, engine, spec, allocation_strategy)
            return

        # TensorRT-RTX compiles kernels when a context is created, and its runtime cache keeps them.
        runtime_config = engine.create_runtime_config()
        kernel_cache = runtime_config.create_runtime_cache()
        self._runtime_objects += [runtime_config, kernel_cache]
        cache_key = ("kernels", make_engine_key(builder, device, spec))
        cached_kernels = ENGINE_CACHE.load_entry(cache_key)
        is_cached = cached_kernels is not None and kernel_cache.deserialize(cached_kernels)
        runtime_config.set_runtime_cache(kernel_cache)
        runtime_config.set_execution_context_allocation_strategy(allocation_strategy)
        # Otherwise a CUDA graph would capture the slow generic kernels that run while the specialized ones compile.
        strategies = builder.trt.DynamicShapesKernelSpecializationStrategy
        runtime_config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self._create_contexts(device, engine, spec, runtime_config)
        if not is_cached:
            ENGINE_CACHE.store_entry(cache_key, bytes(kernel_cache.serialize()))

    def enqueue_run(
        self, profile_index: int, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]
    ) -> None:
        context = self._contexts[profile_index]
        for name, tensor in (*inputs.items(), *outputs.items()):
            self._check_success(context.set_tensor_address(name, tensor.address))
        self._check_success(context.execute_async_v3(self._stream))

    def is_capturable(self, profile_index: int) -> bool:
        return not self._builder.is_rtx or bool(self._contexts[profile_index].is_stream_capturable(self._stream))

    def _create_contexts(self, device: CudaDevice, engine: Any, spec: EngineBuildSpec, context_options: Any) -> None:
        scratch_bytes = max(engine.device_memory_size_v2, 1)
        scratch_address = device.reserve_scratch(self._stream, scratch_bytes)
        for profile_index, profile in enumerate(spec.profiles):
            context = engine.create_execution_context(context_options)
            self._check_success(context is not None)
            self._contexts.append(context)
            if profile_index:
                try:
                    context.set_optimization_profile_async(profile_index, self._stream)
                except RuntimeError as error:  # Unlike the other setters, it raises instead of returning False.
                    raise self._make_backend_error(summarize_exception(error)) from error
            for name, shape in profile.items():
                self._check_success(context.set_input_shape(name, shape))
            context.set_device_memory(scratch_address, scratch_bytes)

    def _check_success(self, succeeded: bool) -> None:
        if not succeeded:
            raise self._make_backend_error(self._builder.pop_first_error())

    def _make_backend_error(self, reason: str) -> BackendError:
        return BackendError(
            f"{self._builder} cannot run {self._display_name}: {reason}. "
            "Free some GPU memory, and load the cascade again."
        )
