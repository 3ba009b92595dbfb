"""Reading ahead in `predict_many`: the groups of its input that allow it, and the results that wait meanwhile."""

import contextvars
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np

from confedge.errors import ImageError
from confedge.images.batching import MAX_BATCH_BYTES, MAX_WAIT_SECONDS, ImageInput, take_snapshot, try_decode_image
from confedge.images.decode import Color, Frame
from confedge.runtime.gpu.interop import is_on_gpu
from confedge.system.threads import PendingResult, start_thread

T = TypeVar("T")

MAX_BUFFERED_IMAGES = 64
_READER_EXIT_SECONDS = 0.2
_END_OF_IMAGES: Any = object()


def split_for_prefetch(
    images: Iterable[ImageInput], import_gpu_frame: Callable[[Any], Frame], color: Color | None, may_block: bool
) -> Iterator[Iterable[ImageInput]]:
    """Yield consecutive groups of `images`. The caller finishes one group before it requests the next.

    If `images` `may_block`, a group ends where it pauses, so that no prediction waits for a later image. A GPU array is
    imported, not copied, and a lazy iterable may overwrite it when it produces the next one. Unless `images` is a
    sequence, each GPU array is therefore a group of its own. An array that cannot be imported becomes its `ImageError`.
    """

    def try_import_frame(image: object) -> Frame | ImageError:
        try:
            return import_gpu_frame(image)
        except ImageError as error:
            return error

    for is_gpu_group, group in itertools.groupby(images, is_on_gpu):
        if not is_gpu_group and may_block:
            yield from _BackgroundReader(group, color).iterate_bursts()
        elif not is_gpu_group and isinstance(images, list | tuple | np.ndarray):
            # These never reuse a buffer, so their arrays become frames here, of which no snapshot is taken.
            yield (try_decode_image(image, color) if isinstance(image, np.ndarray) else image for image in group)
        elif not is_gpu_group:
            yield group
        elif isinstance(images, Sequence):
            yield map(try_import_frame, group)
        else:
            for image in group:
                yield [try_import_frame(image)]


def delay_pending_results(results: Iterable[T], max_waiting_count: int) -> Iterator[T]:
    """Yield `results` in order, reading at most `max_waiting_count` past a `PendingResult` that is not done."""
    waiting_results: deque[T] = deque()
    try:
        for result in results:
            waiting_results.append(result)
            while waiting_results and (_is_ready(waiting_results[0]) or len(waiting_results) > max_waiting_count):
                yield waiting_results.popleft()
    except Exception:
        yield from waiting_results  # The images that were read before the source failed still get their predictions.
        raise
    yield from waiting_results


def _is_ready(result: object) -> bool:
    return not isinstance(result, PendingResult) or result.is_done


class _BackgroundReader:
    """Reads `images` on a thread, into a buffer of bounded count and size.

    The threads share no lock: `threading.Condition` is written in Python, so a `KeyboardInterrupt` can corrupt it.
    """

    def __init__(self, images: Iterable[ImageInput], color: Color | None) -> None:
        self._images = images
        self._color = color
        self._buffer: SimpleQueue[ImageInput] = SimpleQueue()
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # For a reader that waits for capacity.
        self._is_reader_waiting = False
        self._consumed_bytes = 0
        self._is_exhausted = False
        self._is_stopped = False
        self._error: BaseException | None = None

    def iterate_bursts(self) -> Iterator[Iterator[ImageInput]]:
        """Yield each run of images that arrive within `MAX_WAIT_SECONDS` of each other, then raise any source error."""
        # A daemon, because the source may block forever.
        thread = threading.Thread(target=contextvars.copy_context().run, args=(self._read_images,), daemon=True)
        try:
            start_thread(thread)
            while not self._is_exhausted and (image := self._buffer.get()) is not _END_OF_IMAGES:
                yield self._iterate_burst(image)
        finally:
            self._is_stopped = True
            self._wakeups.put(None)
            if thread.is_alive():
                thread.join(_READER_EXIT_SECONDS)
        if self._error is not None:
            raise self._error

    def _iterate_burst(self, image: ImageInput) -> Iterator[ImageInput]:
        while image is not _END_OF_IMAGES:
            self._consumed_bytes += _get_size_bytes(image)
            # Waking the reader for each image would be slow.
            if self._is_reader_waiting and self._buffer.qsize() <= MAX_BUFFERED_IMAGES // 2:
                self._is_reader_waiting = False
                self._wakeups.put(None)
            yield image
            try:
                image = self._buffer.get(timeout=MAX_WAIT_SECONDS)
            except Empty:
                return
        self._is_exhausted = True

    def _read_images(self) -> None:
        produced_bytes = 0
        try:
            for image in self._images:
                snapshot = take_snapshot(image, self._color)
                produced_bytes += _get_size_bytes(snapshot)
                self._buffer.put(snapshot)
                self._wait_for_capacity(produced_bytes)
                if self._is_stopped:
                    return
        except BaseException as error:
            self._error = error
        finally:
            self._buffer.put(_END_OF_IMAGES)

    def _wait_for_capacity(self, produced_bytes: int) -> None:
        while not (self._is_stopped or self._has_capacity(produced_bytes)):
            self._is_reader_waiting = True
            if not self._has_capacity(produced_bytes):  # The consumer may have taken an image before it saw the flag.
                self._wakeups.get()

    def _has_capacity(self, produced_bytes: int) -> bool:
        return self._buffer.qsize() < MAX_BUFFERED_IMAGES and produced_bytes - self._consumed_bytes < MAX_BATCH_BYTES


def _get_size_bytes(image: ImageInput) -> int:
    if isinstance(image, Frame):
        return image.pixels.nbytes
    return len(image) if isinstance(image, bytes) else 0
