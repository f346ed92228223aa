"""Reading dark frames, flat fields and scenes, a bounded number of frames at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.cluster.schedulers import current_client, own_cores
from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure
from fmdscale.datasets import captures_of, main_images, stack_list
from fmdscale.errors import InputError
from fmdscale.io.opening import groups_of
from fmdscale.kernels.camera.moments import Moments
from fmdscale.kernels.types import Array
from fmdscale.lineage import Loader, lineage_of
from fmdscale.ops.images import labelled
from fmdscale.progress import Progress
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, block_shape, stack_dims

_PIXELS_SUMMED_HERE = 2**23  # by all threads together. Each pixel's sums take 36 bytes.
_FEWEST_BLOCKS_IN_A_TASK = 4  # the sums that a task returns are as large as several blocks


@dataclass(frozen=True)
class StackLoader:
    """One stack of a source, which gives loaders for any range of its frames."""

    images: xr.DataArray
    position: tuple[int, ...]
    captures: int

    @property
    def planes(self) -> int:
        return int(self.images.sizes.get("z", 1))

    @property
    def frame(self) -> tuple[int, int]:
        return self.images.sizes["y"], self.images.sizes["x"]

    @property
    def is_stored(self) -> bool:
        """Whether any worker can read it. Other images are computed, a block at a time, where they were given."""
        return self.images.chunks is not None and lineage_of(self.images).reader is not None

    def loader(self, planes: slice, captures: slice) -> Loader:
        region = {"z": planes, "capture": captures}
        if self.is_stored:
            return lineage_of(self.images).reader.loader(self.position, region)  # type: ignore[union-attr]
        others = stack_dims(self.images.dims)
        part = self.images.variable.isel(dict(zip(others, self.position, strict=True)) | region, missing_dims="ignore")
        return part.transpose(*SERIES_DIMS, *FRAME_DIMS, missing_dims="ignore").to_numpy

    def blocks(self) -> Iterator[Loader]:
        shape = block_shape(self.images.sizes)
        planes, captures = (shape.get(dim, 1) for dim in SERIES_DIMS)
        for z, first in product(range(0, self.planes, planes), range(0, self.captures, captures)):
            yield self.loader(slice(z, z + planes), slice(first, first + captures))


def stacks_in(images: xr.DataArray) -> list[StackLoader]:
    cells, captures = stack_list(captures_of(images))
    return [
        StackLoader(images, tuple(cell), count) for cell, count in zip(cells.tolist(), captures.tolist(), strict=True)
    ]


def _arrays_in(source: Any, what: str, axes: str | None) -> Iterator[xr.DataArray]:
    if isinstance(source, list | tuple):
        yield from (array for part in source for array in _arrays_in(part, what, axes))
    elif hasattr(source, "shape"):
        levels = "PTYX" if len(source.shape) == 4 and not isinstance(source, xr.DataArray) else None
        yield labelled(source, what, axes or levels)
    else:
        yield from map(main_images, groups_of(source, axes).values())


def stacks_of(source: Any, what: str, axes: str | None) -> list[StackLoader]:
    """The stacks of a path, an array, a Dataset or a list of those. All must have frames of one size."""
    stacks = [stack for images in _arrays_in(source, what, axes) for stack in stacks_in(images)]
    if len(sizes := sorted({f"{stack.frame[0]}x{stack.frame[1]}" for stack in stacks})) != 1:
        held = f"frames of several sizes: {', '.join(sizes)}" if sizes else "no frames"
        raise InputError(f"The {what} hold {held}. Give those of one camera, region and binning.")
    return stacks


def _run(tasks: Sequence[Callable[[], Any]], anywhere: bool, done: Callable[[int, Any], None]) -> None:
    """Run the tasks on the scheduler, or else here, and give each one's position and result to ``done``."""
    failures: list[Failure] = []

    def finished(call: Call, result: Any) -> None:
        failures.append(result) if isinstance(result, Failure) else done(call.tag, result)

    if anywhere:
        run_calls([], ([Call(task, tag=i)] for i, task in enumerate(tasks)), finished)
    else:
        for i, task in enumerate(tasks):
            done(i, task())
    if failures:
        raise failures[0].error


def _sum_blocks(frame: tuple[int, int], blocks: Sequence[tuple[int, Loader]]) -> Moments:
    moments = Moments(frame)
    for position, load in blocks:
        moments.add(position, load().reshape(-1, *frame))
    return moments


def moments_of(stacks: Sequence[StackLoader], what: str) -> Moments:
    """Each pixel's sums over all frames. A task adds up many blocks, so memory does not grow with their number."""
    frame, anywhere = stacks[0].frame, all(stack.is_stored for stack in stacks)
    blocks = list(enumerate(load for stack in stacks for load in stack.blocks()))
    if client := current_client():
        threads = sum(client.nthreads().values())
    else:
        threads = min(own_cores(), _PIXELS_SUMMED_HERE // math.prod(frame))
    count = max(min(threads, len(blocks) // _FEWEST_BLOCKS_IN_A_TASK), 1) if anywhere else 1
    progress, total = Progress(f"Reading the {what}", count), list[Moments]()

    def add(_: int, moments: Moments) -> None:
        total[0].merge(moments) if total else total.append(moments)
        progress.advance()

    _run([partial(_sum_blocks, frame, blocks[first::count]) for first in range(count)], anywhere, add)
    return total[0]


def _load_frame(load: Loader, window: tuple[slice, ...]) -> Array:
    frame = load()
    return np.array(frame.reshape(frame.shape[-2:])[window])


def _evenly(count: int, most: int) -> list[int]:
    return [(2 * i + 1) * count // (2 * min(most, count)) for i in range(min(most, count))]


def spread_frames(
    stacks: Sequence[StackLoader], most: int, window: tuple[slice, ...] = (slice(None), slice(None))
) -> list[Array]:
    """Sample up to ``most`` frames evenly over the stacks. Blank ones and those with NaN are left out."""
    chosen = [stacks[at] for at in _evenly(len(stacks), most)]
    tasks = [
        partial(_load_frame, stack.loader(slice(z, z + 1), slice(capture, capture + 1)), window)
        for stack in chosen
        for z, capture in (
            divmod(at, stack.captures) for at in _evenly(stack.planes * stack.captures, most // len(chosen))
        )
    ]
    frames: dict[int, Array] = {}
    _run(tasks, all(stack.is_stored for stack in chosen), frames.__setitem__)
    return [frame for _, frame in sorted(frames.items()) if np.isfinite(frame).all() and frame.min() < frame.max()]
