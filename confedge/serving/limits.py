"""The limits that keep the service's memory bounded, and the error that reports a refused request."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import simplejpeg
from PIL import Image

from confedge.errors import ImageError, summarize_exception
from confedge.images.decode import open_image
from confedge.images.repair import remove_metadata

MAX_BODY_BYTES = 64 * 2**20
MAX_BUFFERED_BYTES = 256 * 2**20  # For the bodies of all pending requests together.
MAX_REQUEST_PIXELS = 2**26  # 8192 x 8192. It is also the limit on what all requests have decoded at one time.
MAX_IMAGES_PER_REQUEST = 1024
MAX_HEADER_BYTES = 2**20
READ_TIMEOUT_SECONDS = 30  # For a request's headers, and again for its body.


class RequestError(Exception):
    """A request is refused with the HTTP status `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class PixelBudget:
    """A weighted semaphore for decoded pixels. It is first in, first out, so small images cannot starve a large one."""

    def __init__(self) -> None:
        self._available_count = MAX_REQUEST_PIXELS
        self._waiters: deque[object] = deque()
        self._condition = threading.Condition()

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        """Block until `pixel_count` pixels are available. Raises `RequestError` if they never can be."""
        if pixel_count > MAX_REQUEST_PIXELS:
            raise _make_pixel_limit_error()
        ticket = object()
        with self._condition:
            self._waiters.append(ticket)
            self._condition.wait_for(lambda: self._waiters[0] is ticket and pixel_count <= self._available_count)
            self._waiters.popleft()
            self._available_count -= pixel_count
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._available_count += pixel_count
                self._condition.notify_all()


def count_pixels(content: bytes) -> int:
    """Return the pixel count in the header of an image file. Raises `ImageError` if it has no valid header."""
    if pixel_count := count_jpeg_pixels(content):
        return pixel_count
    try:
        width, height = _read_image_size(content)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _make_pixel_limit_error() from error
    except ImageError:
        raise
    except Exception as error:  # Pillow's parsers raise nearly every built-in exception type on corrupt files.
        raise ImageError(f"cannot read the image: {summarize_exception(error)}.") from error
    return width * height


def count_jpeg_pixels(content: bytes) -> int:
    """Return the pixel count in the header of a JPEG file, or 0 for other content. It is much faster than Pillow."""
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return 0
    return int(width * height)


def _read_image_size(content: bytes) -> tuple[int, int]:
    try:
        return open_image(content).size
    except ImageError:
        raise
    except Exception:  # As in `decode_image`, corrupt metadata does not make an image unreadable.
        return open_image(remove_metadata(content)).size


def _make_pixel_limit_error() -> RequestError:
    return RequestError(
        413, f"A request may have {MAX_REQUEST_PIXELS:,} pixels in total. Send smaller or fewer images."
    )
