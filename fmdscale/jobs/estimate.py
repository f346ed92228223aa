"""What a job would take, without running it."""

import math
from collections.abc import Iterator, Mapping

import xarray as xr

from fmdscale.io.location import Location
from fmdscale.jobs.store_writer import StoreJob, plan_store
from fmdscale.jobs.summary import plural, readable_bytes

_PROCESS_BYTES = 400e6  # Python, the libraries and the compiled kernels
_TILE_BYTES_PER_PIXEL = 48
_LARGEST_TILE = 2300**2


def describe_work(
    groups: Mapping[str, xr.Dataset], target: Location, overwrite: bool, replace: bool = False
) -> Iterator[str]:
    is_store = target.name.lower().endswith(".zarr") and not target.name.lower().endswith(".ome.zarr")
    job = (
        plan_store(groups, target, overwrite, replace)
        if is_store
        else StoreJob(groups, target, fresh=True, keep_changed=False)
    )
    stacks, size, memory = [stack for stack in job.pending if stack], 0, 0.0
    for block in (block for stack in stacks for block in stack):
        stored = block.placed.stored
        pixels = stored.sizes["y"] * stored.sizes["x"]
        captures = min(stored.block.get("capture", 1), block.counts[block.stored] - block.starts["capture"])
        planes = min(stored.block.get("z", 1), stored.sizes.get("z", 1) - block.starts["z"])
        size += int(captures) * planes * pixels * stored.dtype.itemsize
        # The block as read, its result and its encoding, and a denoiser's work on one tile.
        memory = max(
            memory,
            3 * 4 * math.prod(stored.block.values()) + _TILE_BYTES_PER_PIXEL * min(pixels, _LARGEST_TILE),
        )
    tasks = sum(map(len, stacks))
    yield f"To do: {plural(len(stacks), 'stack')} in {plural(tasks, 'task')}, {readable_bytes(size)} before compression."
    yield f"Finished already: {plural(job.outcome.kept, 'task')}."
    yield f"Memory for each worker: {readable_bytes(_PROCESS_BYTES)}, and {readable_bytes(memory)} for each of its threads."
    yield from (f"Changed at the source: {stack}" for stack in job.outcome.changed)
