"""What a job would take, without running it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from fmdscale.io.location import Location
from fmdscale.jobs.shard_plan import ShardPlan
from fmdscale.jobs.store_run import StoreRun
from fmdscale.jobs.store_writer import plan_store
from fmdscale.jobs.summary import plural, readable_bytes
from fmdscale.jobs.targets import refuse_own_source

_PROCESS_BYTES = 400e6  # Python, the libraries and the compiled kernels
_TILE_BYTES_PER_PIXEL = 48
_LARGEST_TILE = 2300**2


def is_archive_name(target: Location) -> bool:
    return target.name.lower().endswith(".zarr") and not target.name.lower().endswith(".ome.zarr")


def _bytes_to_write(plan: ShardPlan) -> int:
    stored, (plane_starts, capture_starts) = plan.stored, plan.starts
    planes = np.minimum(stored.sizes.get("z", 1) - plane_starts, plan.steps[0])[:, None]
    captures = np.minimum(plan.given(stored.captures)[..., None, None] - capture_starts, plan.steps[1])
    return int((planes * captures * plan.todo).sum()) * stored.sizes["y"] * stored.sizes["x"] * stored.dtype.itemsize


def _thread_memory(plan: ShardPlan) -> int:
    """The block as read, its result and its encoding, and a denoiser's work on one tile."""
    block = plan.stored.block
    tile = min(block["y"] * block["x"], _LARGEST_TILE)
    return 3 * max(plan.stored.dtype.itemsize, 4) * math.prod(block.values()) + _TILE_BYTES_PER_PIXEL * tile


def describe_work(
    groups: Mapping[str, xr.Dataset], target: Location, overwrite: bool, replace: bool = False
) -> Iterator[str]:
    if is_archive_name(target):
        run = plan_store(groups, target, overwrite, replace)
    else:
        refuse_own_source(groups.values(), target)
        run = StoreRun(groups, target, None, keep_changed=False)
    plans = [plan for layout in run.layouts for plan in layout.plans]
    stacks = plural(sum(int(plan.todo.any(axis=(-2, -1)).sum()) for plan in plans), "stack")
    tasks = plural(sum(int(plan.todo.sum()) for plan in plans), "task")
    process, thread = map(readable_bytes, (_PROCESS_BYTES, max(map(_thread_memory, plans), default=0)))
    yield f"To do: {stacks} in {tasks}, {readable_bytes(sum(map(_bytes_to_write, plans)))} before compression."
    yield f"Finished already: {plural(run.outcome.kept, 'task')}."
    yield f"Memory for each worker: {process}, and {thread} for each of its threads."
    yield from (f"Changed at the source: {stack}" for stack in run.outcome.changed)
