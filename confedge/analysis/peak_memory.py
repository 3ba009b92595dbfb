"""A bundle's peak memory under load, measured in a new process so that nothing else counts."""

import contextlib
import sys
from pathlib import Path

import numpy as np

from confedge.errors import ImageError
from confedge.images.decode import Frame
from confedge.options import DEFAULT_MAX_BATCH_SIZE, Backend
from confedge.runtime.cascade import Cascade
from confedge.system.processes import run_module
from confedge.system.resources import get_peak_memory_mib

_FRAME_SHAPE = (1080, 1920, 3)
_CROP_SIDE = 320


def measure_peak_memory(
    bundle_directory: Path, backend: Backend | str = "auto", thread_count: int | None = None
) -> float | None:
    """Return the peak resident MiB of a process that loads the bundle and makes every kind of call; None on Windows.

    Raises:
        BackendError: The process failed.
    """
    if get_peak_memory_mib() is None:
        return None
    arguments = (str(bundle_directory), backend, str(thread_count or 0))
    return float(run_module(__name__, *arguments, description="The process that measures memory").split()[-1])


def _run_every_call(cascade: Cascade) -> None:
    """Classify a 1080p frame, and a full batch of its crops for each thread through each batch interface."""
    pixels = np.random.default_rng(0).integers(0, 256, _FRAME_SHAPE, np.uint8)
    offsets = np.linspace(0, _FRAME_SHAPE[0] - _CROP_SIDE, DEFAULT_MAX_BATCH_SIZE * cascade.threads, dtype=int)
    crops = np.stack([pixels[offset : offset + _CROP_SIDE, :_CROP_SIDE] for offset in offsets])
    with contextlib.suppress(ImageError):  # A model's scores for noise need not be finite.
        cascade.predict(Frame(pixels))
    cascade.predict_crops(pixels, [(0, offset, _CROP_SIDE, offset + _CROP_SIDE) for offset in offsets])
    list(cascade.predict_many(crops))
    cascade.predict_batch(crops)


def _print_peak_memory(bundle_directory: str, backend: str, thread_count: str) -> None:
    with Cascade.load(bundle_directory, color="rgb", backend=backend, threads=int(thread_count) or None) as cascade:
        _run_every_call(cascade)
    print(get_peak_memory_mib())


if __name__ == "__main__":
    _print_peak_memory(*sys.argv[1:])
