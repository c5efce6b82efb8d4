"""A parallel, ordered `map` with bounded memory.

It uses threads and not processes, because image decoders, OpenCV and hashlib release the GIL.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import cv2

_MAX_THREAD_COUNT = 32
_EXTRA_QUEUE_SLOTS = 2  # beyond one per thread, so that threads have work while the consumer is busy
_PIXELS_PER_QUEUE_SLOT = 12_000_000  # a 4000 x 3000 photo; larger items occupy several slots


def get_thread_count() -> int:
    """Returns the number of CPU cores that this process may use, up to 32."""
    return min(cv2.getNumberOfCPUs(), _MAX_THREAD_COUNT)  # OpenCV's count respects CPU affinity and container limits


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    pixels: Callable[[Item], int] = lambda _: 0,
    thread_count: int = 0,
) -> Iterator[Result]:
    """Yields `function(item)` for all items in order, computing a few results ahead in a thread pool.

    If iterating over `items` raises an exception, the results of the earlier items are yielded before it propagates.

    Args:
        function: Called in worker threads.
        items: Iterated in the consumer's thread.
        pixels: Returns an item's pixel count. Fewer results are computed ahead for large items, to bound memory.
        thread_count: The pool's size, or 0 for `get_thread_count()`.
    """
    thread_count = thread_count or get_thread_count()
    queue_capacity = thread_count + _EXTRA_QUEUE_SLOTS
    queue = collections.deque[tuple[Future[Result], float]]()  # each future, with the slots that it occupies

    def pop_result() -> Result:
        future, _ = queue.popleft()
        return future.result()

    iterator = iter(items)
    pool = ThreadPoolExecutor(thread_count)
    try:
        while True:
            try:
                item = next(iterator)
            except Exception as error:
                while queue:
                    yield pop_result()
                if isinstance(error, StopIteration):
                    return
                raise
            queue.append((pool.submit(function, item), max(pixels(item) / _PIXELS_PER_QUEUE_SLOT, 1)))
            del item  # or it would stay in memory while this generator is suspended
            while sum(slot_count for _, slot_count in queue) > queue_capacity:
                yield pop_result()
    finally:
        pool.shutdown(cancel_futures=True)
