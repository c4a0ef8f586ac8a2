"""Thread-based pipelining of stages such as decoding, inference and file writing."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def get_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask, which SLURM restricts."""
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], num_threads: int
) -> Iterator[Result]:
    """Yield `function(item)` for `items` in order, with at most 2 * `num_threads` pending calls.

    `items` is consumed in the calling thread. If `num_threads` is 0, `function` also runs in it.
    """
    if not num_threads:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(num_threads) as executor:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) == 2 * num_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
