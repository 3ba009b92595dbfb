import asyncio

import pytest

from confedge.serving.batch_queue import BatchQueue


class FakeWorkers:
    """Records each batch, which runs until the test completes its future."""

    def __init__(self):
        self.batches = []
        self.futures = []

    def start_batch(self, items):
        self.batches.append(items)
        self.futures.append(asyncio.get_running_loop().create_future())
        return self.futures[-1]

    async def complete_batch(self, index):
        self.futures[index].set_result([-item for item in self.batches[index]])
        await asyncio.sleep(0)


def test_batch_queue_starts_at_once_while_a_worker_is_idle_then_fills_batches_in_order():
    async def run_scenario():
        workers = FakeWorkers()
        queue = BatchQueue(workers.start_batch, lambda: 3, max_running_count=2)
        futures = [queue.submit_item(item) for item in range(7)]
        assert workers.batches == [[0], [1]]

        for index in (1, 2, 0, 3):
            await workers.complete_batch(index)

        assert workers.batches == [[0], [1], [2, 3, 4], [5, 6]]
        assert await asyncio.gather(*futures) == [-item for item in range(7)]

    asyncio.run(run_scenario())


def test_batch_queue_continues_after_failed_batch_and_cancelled_item():
    async def run_scenario():
        workers = FakeWorkers()
        queue = BatchQueue(workers.start_batch, lambda: 2, max_running_count=1)
        failed, cancelled, last = (queue.submit_item(item) for item in range(3))
        cancelled.cancel()

        workers.futures[0].set_exception(RuntimeError("engine failure"))
        with pytest.raises(RuntimeError, match="engine failure"):
            await failed
        await workers.complete_batch(1)

        assert await last == -2

    asyncio.run(run_scenario())
