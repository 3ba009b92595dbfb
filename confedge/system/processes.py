"""Running a module in a child process, so that its crashes and its memory stay apart from this one."""

import subprocess
import sys

from confedge.errors import BackendError


def run_module(module_name: str, *arguments: str, description: str, timeout_seconds: float | None = None) -> str:
    """Run `python -m module_name` and return its standard output. `description` names the process in an error.

    Raises:
        BackendError: The exit status is not 0.
        subprocess.TimeoutExpired: The process ran for more than `timeout_seconds`.
    """
    process = subprocess.run(
        [sys.executable, "-m", module_name, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=timeout_seconds,
        check=False,
    )
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise BackendError(f"{description} exited with status {process.returncode}. {last_line}".strip())
    return process.stdout
