"""What a job would take, without running it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from fmdscale.io.storage.location import Location
from fmdscale.messages import plural, readable_bytes
from fmdscale.saving.archive.shard_plan import ShardPlan
from fmdscale.saving.archive.store_writer import plan_store
from fmdscale.schema import block_shape, image_names

_PROCESS_BYTES = 400e6  # Python, the libraries and the compiled kernels
_TILE_BYTES_PER_PIXEL = 48
_LARGEST_TILE = 2300**2


def _bytes_to_write(plan: ShardPlan) -> int:
    stored, (plane_starts, capture_starts) = plan.stored, plan.starts
    planes = np.minimum(stored.sizes.get("z", 1) - plane_starts, plan.steps[0])[:, None]
    captures = np.minimum(plan.given(stored.captures)[..., None, None] - capture_starts, plan.steps[1])
    return int((planes * captures * plan.todo).sum()) * stored.sizes["y"] * stored.sizes["x"] * stored.dtype.itemsize


def _thread_memory(images: xr.DataArray) -> int:
    """The block as read, its result and its encoding, and a denoiser's work on one tile."""
    block = block_shape(images.sizes)
    tile = min(block["y"] * block["x"], _LARGEST_TILE)
    return 3 * max(images.dtype.itemsize, 4) * math.prod(block.values()) + _TILE_BYTES_PER_PIXEL * tile


def describe_memory(groups: Mapping[str, xr.Dataset]) -> str:
    threads = (_thread_memory(dataset[name]) for dataset in groups.values() for name in image_names(dataset))
    process, thread = map(readable_bytes, (_PROCESS_BYTES, max(threads, default=0)))
    return f"Memory for each worker: {process}, and {thread} for each of its threads."


def describe_work(
    groups: Mapping[str, xr.Dataset], target: Location, overwrite: bool, replace: bool = False
) -> Iterator[str]:
    """Of writing a store."""
    run = plan_store(groups, target, overwrite, replace)
    plans = [plan for layout in run.layouts for plan in layout.plans]
    stacks = plural(sum(int(plan.todo.any(axis=(-2, -1)).sum()) for plan in plans), "stack")
    tasks = plural(sum(int(plan.todo.sum()) for plan in plans), "task")
    yield f"To do: {stacks} in {tasks}, {readable_bytes(sum(map(_bytes_to_write, plans)))} before compression."
    yield f"Finished already: {plural(run.outcome.kept, 'task')}."
    yield describe_memory(groups)
    yield from (f"Changed at the source: {stack}" for stack in run.outcome.changed)
