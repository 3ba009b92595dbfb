"""Loading a bundle on this machine: resolve the backends, compile the stages, and verify them."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from confedge.bundle.manifest import Manifest, Stage
from confedge.bundle.storage import Bundle
from confedge.errors import BackendError, UsageError
from confedge.options import DEFAULT_MAX_BATCH_SIZE, Backend
from confedge.runtime.backends.protocol import GpuBackend
from confedge.runtime.backends.registry import list_available_backends, resolve_backend
from confedge.runtime.cpu_executor import CpuExecutor
from confedge.runtime.executor import Executor
from confedge.runtime.provisional import resolve_provisional_plan
from confedge.runtime.routing import list_exit_rules
from confedge.runtime.verification import verify_stage
from confedge.system.disk_cache import DiskCache
from confedge.system.progress import logger
from confedge.system.resources import get_processor_name

# An entry exists for each stage that has passed verification on this machine's CPU.
_VERIFICATION_CACHE = DiskCache("verified-stages", max_bytes=2**16)


def load_stages(
    bundle: Bundle,
    backend: Backend | str,
    thread_count: int,
    min_confidence: float = 0,
    device: int = 0,
    max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
) -> tuple[Manifest, Executor]:
    """Return the manifest as it runs on this machine, and an executor whose stages are compiled, verified and warm.

    The arguments are as for `Cascade.load`. The manifest has no guarantee if it differs from the certified one.
    """
    manifest = _resolve_manifest(bundle, backend, device, max_batch_size)
    executor = _open_verified_executor(bundle, manifest, thread_count, device, max_batch_size)
    executor.compile_engines()
    executor.exit_rules = list_exit_rules(manifest, min_confidence)
    return manifest, executor


def verify_bundle(bundle: Bundle, backend: Backend | str, thread_count: int) -> Manifest:
    """Return the manifest that `load_stages` would, and verify its stages without compiling their batch engines."""
    manifest = _resolve_manifest(bundle, backend, 0, DEFAULT_MAX_BATCH_SIZE)
    if _list_unverified_stages(manifest):
        _open_verified_executor(bundle, manifest, thread_count, 0, DEFAULT_MAX_BATCH_SIZE).close()
    return manifest


def _resolve_manifest(bundle: Bundle, backend: Backend | str, device: int, max_batch_size: int) -> Manifest:
    stages = tuple(resolve_stage_backend(stage, backend) for stage in bundle.manifest.stages)
    manifest = bundle.manifest.replace_stages(stages)
    if manifest.provisional and resolve_backend(stages[-1].backend).is_gpu:
        open_for_timing = partial(_open_verified_executor, bundle, manifest, 1, device, max_batch_size)
        manifest = resolve_provisional_plan(manifest, device, open_for_timing)
    if bundle.manifest.guarantee and not manifest.guarantee:
        logger.warning(
            "This cascade has no guarantee: its stages, backend, precision or thresholds are not the certified ones. "
            "To certify it on this machine, run: confedge calibrate %s --data IMAGES",
            bundle.directory,
        )
    return manifest


def resolve_stage_backend(stage: Stage, requested_backend: Backend | str) -> Stage:
    """Return `stage` with a backend and precisions that are available on this machine.

    With "auto", an unavailable CPU backend is replaced by another CPU backend, and an unavailable GPU backend raises
    `BackendError`. A precision that the backend does not support is replaced by FP32.
    """
    if requested_backend != "auto":
        [backend] = list_available_backends(requested_backend)
    else:
        try:
            [backend] = list_available_backends(stage.backend)
        except BackendError as error:
            if resolve_backend(stage.backend).is_gpu:
                raise
            backend = list_available_backends()[0]
            logger.warning("%s. Using %s instead.", error, backend.name)
    precisions = backend.get_precisions()
    return replace(
        stage,
        backend=backend.name,
        precision=stage.precision if stage.precision in precisions else "fp32",
        float_precision=stage.float_precision if stage.float_precision in precisions else None,
    )


def open_executor(
    manifest: Manifest,
    graphs: Sequence[bytes],
    thread_count: int,
    device: int = 0,
    max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
) -> Executor:
    """Compile `graphs`, the serialized graphs of `manifest.stages`, without verifying them. `device` is a GPU index."""
    backend = resolve_backend(manifest.stages[-1].backend)
    if isinstance(backend, GpuBackend):
        from confedge.runtime.gpu_executor import GpuExecutor  # It imports `onnx`, which the CPU does not need.

        return GpuExecutor(manifest, graphs, backend.load_program, device, max_batch_size)
    if device:
        raise UsageError(
            f"device={device} chooses a GPU, but this cascade runs on the CPU backend {backend.name}. Omit device."
        )
    return CpuExecutor(manifest, graphs, thread_count, max_batch_size)


def _open_verified_executor(
    bundle: Bundle, manifest: Manifest, thread_count: int, device: int, max_batch_size: int
) -> Executor:
    graphs = [bundle.read(stage.graph) for stage in manifest.stages]
    executor = open_executor(manifest, graphs, thread_count, device, max_batch_size)
    try:
        _verify_stages(executor, bundle, manifest)
    except BaseException:
        executor.close()
        raise
    return executor


def _verify_stages(executor: Executor, bundle: Bundle, manifest: Manifest) -> None:
    exported_precisions = {stage.graph: stage.precision for stage in bundle.manifest.stages}
    for stage_index in _list_unverified_stages(manifest):
        stage = manifest.stages[stage_index]
        verify_stage(executor, stage_index, stage, exported_precisions[stage.graph], bundle.directory)
        if not executor.is_gpu:
            _VERIFICATION_CACHE.store_entry(_make_verification_key(manifest, stage), b"passed")


def _list_unverified_stages(manifest: Manifest) -> list[int]:
    """Return the indices of the stages to verify. A GPU engine may have been rebuilt, so it is verified every time."""
    return [
        stage_index
        for stage_index, stage in enumerate(manifest.stages)
        if stage.probes
        and (
            resolve_backend(stage.backend).is_gpu
            or _VERIFICATION_CACHE.load_entry(_make_verification_key(manifest, stage)) is None
        )
    ]


def _make_verification_key(manifest: Manifest, stage: Stage) -> object:
    backend = resolve_backend(stage.backend)
    machine = (platform.node(), get_processor_name(), backend.name, backend.get_version())
    return manifest.files[stage.graph], stage.precision, stage.probes, machine
