"""Passing requests to worker threads in batches, because the thread switches of each cost as much as a small model."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class BatchQueue(Generic[T, R]):
    """Queues items only while `max_running_count` batches are running. Only the event loop's thread may call it.

    Args:
        start_batch: Starts processing a batch. Its future has one result per item.
        get_batch_size: Returns the most items in the next batch.
        max_running_count: The number of batches that run at one time.
    """

    def __init__(
        self,
        start_batch: Callable[[list[T]], asyncio.Future[list[R]]],
        get_batch_size: Callable[[], int],
        max_running_count: int,
    ) -> None:
        self._start_batch = start_batch
        self._get_batch_size = get_batch_size
        self._idle_count = max_running_count
        self._waiting: deque[tuple[T, asyncio.Future[R]]] = deque()

    def submit_item(self, item: T) -> asyncio.Future[R]:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        self._start_next_batch()
        return future

    def _start_next_batch(self) -> None:
        if not (self._waiting and self._idle_count):
            return
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._get_batch_size()))]
        batch_future = self._start_batch([item for item, _ in batch])
        self._idle_count -= 1
        batch_future.add_done_callback(partial(self._finish_batch, [future for _, future in batch]))

    def _finish_batch(self, futures: Sequence[asyncio.Future[R]], batch_future: asyncio.Future[list[R]]) -> None:
        self._idle_count += 1
        self._start_next_batch()
        error = batch_future.exception()
        for index, future in enumerate(futures):
            if future.cancelled():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(batch_future.result()[index])
