"""Admission of requests, and the threads that classify them."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from confedge.serving.limits import MAX_BODY_BYTES, MAX_BUFFERED_BYTES, READ_TIMEOUT_SECONDS, RequestError

R = TypeVar("R")


class RequestQueue:
    """Bounds the number and the size of the pending requests. Only the event loop's thread may call it.

    Concurrent calls of a cascade share batches, so `worker_count` also bounds the images that can be batched.

    Attributes:
        pending_count: The number of requests that are being received, are waiting, or are being classified.
    """

    def __init__(self, worker_count: int, max_pending_count: int) -> None:
        self.pending_count = 0
        self._max_pending_count = max_pending_count
        self._buffered_bytes = 0
        self._pool = ThreadPoolExecutor(worker_count, thread_name_prefix="confedge-request")
        # A pool's idle threads take turns, and each call on another thread is about a millisecond slower.
        self._lone_request_pool = ThreadPoolExecutor(1, thread_name_prefix="confedge-lone-request")

    async def process_request(self, request: Request, process_body: Callable[[bytes], Awaitable[R]]) -> R:
        """Read the body of `request`, and return the result of `process_body`. Raises `RequestError`."""
        _check_body_size(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise RequestError(415, "Compressed bodies are not supported. Remove Content-Encoding.")
        if self.pending_count >= self._max_pending_count:
            raise _make_overload_error()
        chunks: list[bytes] = []
        body_size = 0

        async def read_body() -> None:
            nonlocal body_size
            async for chunk in request.stream():
                body_size += len(chunk)
                self._buffered_bytes += len(chunk)
                _check_body_size(body_size)
                if self._buffered_bytes > MAX_BUFFERED_BYTES:
                    raise _make_overload_error()
                chunks.append(chunk)

        self.pending_count += 1
        try:
            try:
                await asyncio.wait_for(read_body(), READ_TIMEOUT_SECONDS)
            except (asyncio.TimeoutError, ClientDisconnect):
                raise RequestError(408, f"The body did not arrive within {READ_TIMEOUT_SECONDS} seconds.") from None
            body = b"".join(chunks)
            chunks.clear()
            return await process_body(body)
        finally:
            self.pending_count -= 1
            self._buffered_bytes -= body_size

    def run_on_worker(self, function: Callable[..., R], *arguments: object) -> asyncio.Future[R]:
        pool = self._lone_request_pool if self.pending_count == 1 else self._pool
        return asyncio.get_running_loop().run_in_executor(pool, function, *arguments)

    def close(self) -> None:
        for pool in (self._pool, self._lone_request_pool):
            pool.shutdown(cancel_futures=True)


def _check_body_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise RequestError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send a smaller image.")


def _make_overload_error() -> RequestError:
    return RequestError(503, "The server is overloaded. Retry later, or send fewer requests at once.")
