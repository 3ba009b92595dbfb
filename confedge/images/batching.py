"""Parallel decoding of an image stream, in batches that bound both memory use and latency."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from PIL import Image

from confedge.errors import ImageError
from confedge.images.decode import Color, Frame, ImageLike, decode_image
from confedge.system.threads import prefetch_map

R = TypeVar("R")
ImageInput = ImageLike | Frame | ImageError

MAX_BATCH_BYTES = 48 * 2**20
MAX_WAIT_SECONDS = 0.02


def map_frame_batches(
    function: Callable[[list[Frame]], Iterable[R]],
    images: Iterable[ImageInput],
    worker_count: int,
    color: Color | None = None,
    min_side: int | None = None,
    max_batch_size: int = 16,
) -> Iterator[R | ImageError]:
    """Decode `images` and apply `function` to batches of frames on worker threads, lazily and in bounded memory.

    Args:
        function: Returns one result for each frame of a non-empty batch. It is called concurrently.
        images: The images to decode. An `ImageError` among them is passed through.
        worker_count: The number of threads.
        color: The channel order of arrays, as for `decode_image`.
        min_side: The limit for reduced JPEG decoding, as for `decode_image`.
        max_batch_size: The maximum number of frames in one call of `function`.

    Yields:
        For each image, in order, its result, or an `ImageError` if it cannot be decoded.
    """
    batches = _iterate_batches(images, color, max_batch_size)
    for results in prefetch_map(partial(_process_batch, function, min_side), batches, worker_count):
        yield from results


def _iterate_batches(
    images: Iterable[ImageInput], color: Color | None, max_batch_size: int
) -> Iterator[list[ImageInput]]:
    """Group `images`. The batch size doubles from 1, for an early first result; a slow source gets partial batches."""
    batch: list[ImageInput] = []
    batch_size = 1
    buffered_bytes = 0
    start_time = time.monotonic()
    try:
        for image in images:
            snapshot = take_snapshot(image, color)
            batch.append(snapshot)
            if isinstance(snapshot, Frame):
                buffered_bytes += snapshot.pixels.nbytes
            is_full = len(batch) == batch_size or buffered_bytes > MAX_BATCH_BYTES
            if is_full or time.monotonic() - start_time > MAX_WAIT_SECONDS:
                yield batch
                batch = []
                batch_size = min(2 * batch_size, max_batch_size)
                buffered_bytes = 0
                start_time = time.monotonic()
    except Exception:
        yield batch  # The images read before the source failed still get their results.
        raise
    if batch:
        yield batch


def take_snapshot(image: ImageInput, color: Color | None) -> ImageInput:
    """Copy mutable input, because a source may reuse its buffer or close its file when it produces the next image."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    is_array = hasattr(image, "__dlpack__") or isinstance(image, np.ndarray)
    if not (is_array or isinstance(image, Image.Image)):
        return image
    decoded = try_decode_image(image, color)
    if isinstance(decoded, Frame) and is_array:
        return Frame(decoded.host_pixels.copy(), decoded.bgr)
    return decoded


def try_decode_image(image: ImageInput, color: Color | None, min_side: int | None = None) -> Frame | ImageError:
    """Like `decode_image`, but return an `ImageError` instead of raising it."""
    if isinstance(image, ImageError):
        return image
    try:
        return decode_image(image, color, min_side)
    except ImageError as error:
        return error


def _process_batch(
    function: Callable[[list[Frame]], Iterable[R]], min_side: int | None, batch: list[ImageInput]
) -> list[R | ImageError]:
    """Decode `batch` and apply `function`, in several chunks if the decoded frames exceed `MAX_BATCH_BYTES`."""
    results: list[R | ImageError] = []
    chunk: list[Frame | ImageError] = []
    buffered_bytes = 0
    for image in batch:
        decoded = try_decode_image(image, color=None, min_side=min_side)
        chunk.append(decoded)
        if isinstance(decoded, Frame):
            buffered_bytes += decoded.pixels.nbytes
        if buffered_bytes > MAX_BATCH_BYTES:
            results += apply_to_frames(function, chunk)
            chunk = []
            buffered_bytes = 0
    return results + apply_to_frames(function, chunk)


def apply_to_frames(
    function: Callable[[list[Frame]], Iterable[R]], chunk: Sequence[Frame | ImageError]
) -> list[R | ImageError]:
    """Replace each frame in `chunk` with its result, and leave each error at its index."""
    frames = [item for item in chunk if isinstance(item, Frame)]
    frame_results = iter(function(frames) if frames else ())
    return [next(frame_results) if isinstance(item, Frame) else item for item in chunk]
