"""A parallel map over one thread pool for each process, so that any number of tasks share the cores."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_VALUES_PER_RUN = 2**18

_local = threading.local()
_lock = threading.Lock()


def available_cores() -> int:
    """How many cores the current piece of work may count on."""
    return getattr(_local, "share", 1)


@cache
def _pool(cores: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process too, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(cores, thread_name_prefix="fmdscale")


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item], cores: int | None = None) -> list[Result]:
    """Apply a function to each item on the pool's threads, and give the results in order.

    The outermost call gives ``cores``. A call from inside ``function`` leaves it out, and gets that item's share.
    """
    nested = cores is None
    cores = getattr(_local, "cores", 1) if cores is None else cores
    budget = available_cores() if nested else cores

    def run(item: Item) -> Result:
        outer = getattr(_local, "cores", 1), available_cores()
        _local.cores, _local.share = cores, max(1, budget // len(items))
        try:
            return function(item)
        finally:
            _local.cores, _local.share = outer

    if budget == 1 or len(items) == 1:
        return [run(item) for item in items]
    with _lock:
        pool = _pool(cores, os.getpid())
    futures = [pool.submit(run, item) for item in items]
    try:
        # A nested caller may hold one of the pool's threads, so it works rather than waits.
        own = {i: run(items[i]) for i, future in enumerate(futures) if nested and future.cancel()}
        return [own[i] if i in own else future.result() for i, future in enumerate(futures)]
    finally:
        for future in futures:
            future.cancel()


def parallel_map_in_runs(
    function: Callable[[Item], Result], items: Sequence[Item], values: int, cores: int | None = None
) -> list[Result]:
    """`parallel_map` for items of ``values`` numbers each. Small ones are batched, to give each thread enough work."""
    step = max(_VALUES_PER_RUN // values, 1)
    runs = [items[start : start + step] for start in range(0, len(items), step)]
    return [result for run in parallel_map(lambda run: list(map(function, run)), runs, cores) for result in run]
