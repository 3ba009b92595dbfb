"""The `selftest` command: runs each check in its own process, with a timeout."""

import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from confedge.bundle.storage import Bundle
from confedge.data.datasets import open_dataset
from confedge.diagnostics import checks
from confedge.diagnostics.checks import CHECKS, CheckResult
from confedge.diagnostics.context import CheckContext
from confedge.errors import BackendError
from confedge.options import PRECISIONS, Backend
from confedge.runtime.backends.registry import resolve_backend
from confedge.system.files import StrPath
from confedge.system.processes import run_module
from confedge.system.progress import logger

TOTAL_TIMEOUT_SECONDS = 290
CHECK_TIMEOUT_SECONDS = 150
_RETRY_HINT = "Engines that were built are cached, so run the self-test again."


@dataclass(frozen=True)
class SelfTestResult:
    """The result of `confedge.selftest`. The field names are the keys of `selftest --json`; see docs/results.md."""

    backend: str
    checks: list[CheckResult]
    failed: int
    seconds: float


def selftest(
    bundle: StrPath | None = None, *, backend: Backend | str = "auto", data: StrPath | None = None
) -> SelfTestResult:
    """Check that a backend computes correct results on this device, and on a GPU measure the runtime's overhead.

    A crash or a timeout fails only its own check. The whole run takes under five minutes, and needs no network.

    Args:
        bundle: A bundle to test. By default, two generated networks.
        backend: By default the bundle's backend, or else the first of tensorrt, cuda and openvino that works.
        data: Images for the checks, in any layout that `export` accepts. By default, generated ones.

    Raises:
        ConfedgeError: `bundle`, `backend` or `data` is invalid. A failed check is a result, not an exception.
    """
    start_time = time.monotonic()
    opened_bundle = None if bundle is None else Bundle.open(bundle)
    if backend == "auto":
        backend = opened_bundle.manifest.stages[-1].backend if opened_bundle else _find_best_backend()
    is_gpu = resolve_backend(backend).is_gpu
    if data is not None:
        open_dataset(data, None)

    results: dict[str, CheckResult] = {}
    with tempfile.TemporaryDirectory(prefix="confedge-selftest-") as work_directory:
        context = CheckContext(
            backend=backend,
            work_directory=work_directory,
            bundle=str(opened_bundle.directory if opened_bundle else Path(work_directory, "bundle")),
            data=None if data is None else str(Path(data).absolute()),
        )
        for name, check in CHECKS.items():
            remaining_seconds = start_time + TOTAL_TIMEOUT_SECONDS - time.monotonic()
            if check.needs_gpu and not is_gpu:
                results[name] = CheckResult(name, "skipped", f"{backend} is not a GPU backend")
            elif check.prerequisite and results[check.prerequisite].status != "passed":
                results[name] = CheckResult(name, "skipped", f"the {check.prerequisite} check did not pass")
            elif name in PRECISIONS and name not in resolve_backend(backend).get_precisions():
                results[name] = CheckResult(name, "skipped", f"{backend} does not run {name} on this device")
            elif remaining_seconds < 1:
                results[name] = CheckResult(name, "failed", f"not run: five minutes have passed. {_RETRY_HINT}")
            else:
                logger.info("Checking %s", name)
                results[name] = _run_check_process(name, context, min(remaining_seconds, CHECK_TIMEOUT_SECONDS))
    failed_count = sum(result.status == "failed" for result in results.values())
    return SelfTestResult(backend, list(results.values()), failed_count, round(time.monotonic() - start_time, 1))


def _find_best_backend() -> Backend:
    gpu_backend_names: tuple[Backend, ...] = ("tensorrt", "cuda")
    for name in gpu_backend_names:
        try:
            resolve_backend(name).get_precisions()
        except BackendError as error:
            logger.info("Not testing %s: %s", name, error)
        else:
            return name
    return "openvino"


def _run_check_process(name: str, context: CheckContext, timeout_seconds: float) -> CheckResult:
    result_path = Path(context.work_directory, f"{name}.json")
    arguments = (name, msgspec.json.encode(context).decode(), str(result_path))
    start_time = time.monotonic()
    try:
        run_module(checks.__name__, *arguments, description="its process", timeout_seconds=timeout_seconds)
    except subprocess.TimeoutExpired:
        result = CheckResult(name, "failed", f"timed out after {timeout_seconds:.0f} s. {_RETRY_HINT}")
    except BackendError as error:
        result = CheckResult(name, "failed", str(error))
    else:
        result = msgspec.json.decode(result_path.read_bytes(), type=CheckResult)
    return replace(result, seconds=round(time.monotonic() - start_time, 1))
