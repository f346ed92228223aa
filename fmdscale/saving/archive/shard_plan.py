"""The shards that one image variable needs in a store, and which of them are still to be written."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale.io.archive.manifest import StackNames, StoredImages
from fmdscale.io.archive.shard import Shard
from fmdscale.io.storage.location import Location
from fmdscale.kernels.types import Array
from fmdscale.lineage import lineage_of
from fmdscale.saving.archive.grid import Grid
from fmdscale.schema import SERIES_DIMS, stack_dims


class ShardPlan:
    """Enters the variable's stacks into ``stored``. Its masks are of stacks, in the store's order and size."""

    def __init__(self, images: xr.DataArray, stored: StoredImages, grid: Grid, keep_changed: bool) -> None:
        self.stored, self.grid, self.dims = stored, grid, stack_dims(images.dims)
        self.blocks = images.variable.transpose(*stored.sizes).chunk(stored.block).data
        self.name_of = StackNames(images, self.dims)
        lineage, whole = lineage_of(images), images.sizes.get("capture", 1)
        sizes = {dim: images.sizes[dim] for dim in self.dims}
        given = xr.Variable((), whole) if lineage.captures is None else lineage.captures.clip(max=whole)
        self.is_full = bool((given == whole).all())
        ids, captures = (grid.spread(part.set_dims(sizes)).values for part in (lineage.ids, given))

        self._before = stored.ids.copy(), stored.captures.copy()
        self.was_present = stored.captures > 0
        self.kept_changed = self.was_present & (captures > 0) & (stored.ids != ids) & keep_changed
        self.wanted = (captures > 0) & ~self.kept_changed
        self.failed = np.zeros(ids.shape, bool)
        np.copyto(stored.ids, ids, where=self.wanted)
        np.copyto(stored.captures, captures, where=self.wanted)
        # After a foreign operation, only the pixels tell which frames are absent.
        self._found = np.zeros_like(captures) if lineage.captures is None else None

        self.steps = [stored.block.get(dim, 1) for dim in SERIES_DIMS]
        self.starts = [np.arange(0, images.sizes.get(dim, 1), stored.block.get(dim, 1)) for dim in SERIES_DIMS]
        held = self.starts[1] < self.given(captures * self.wanted)[..., None, None]
        self.todo = held.repeat(len(self.starts[0]), axis=-2)  # by the dataset's stack, planes and captures

    def given(self, stacks: Array) -> Array:
        """The dataset's part of an array over the store's stacks."""
        return np.asarray(stacks[self.grid.region(self.dims)])

    def pending(self) -> Iterator[list["Block"]]:
        """Stack by stack, and made on demand, since an archive may have millions."""
        for position in np.argwhere(self.todo.any(axis=(-2, -1))):
            stack = tuple(position.tolist())
            place = tuple(int(self.grid.positions[dim][at]) for dim, at in zip(self.dims, stack, strict=True))
            yield [Block(self, stack, place, (z, capture)) for z, capture in np.argwhere(self.todo[stack]).tolist()]

    def mark_written(self, block: "Block", captures: int) -> None:
        self.todo[(*block.stack, *block.cell)] = False
        if self._found is not None and captures:
            self._found[block.place] = max(self._found[block.place], block.starts["capture"] + captures)

    def settle(self, keep_old: bool) -> None:
        """A stack that failed is absent, or with ``keep_old`` stays what it was."""
        if self._found is not None:
            np.copyto(self.stored.captures, self._found, where=self.wanted)
        for now, before in zip((self.stored.ids, self.stored.captures), self._before, strict=True):
            np.copyto(now, before * keep_old, where=self.failed)

    def changed_stacks(self) -> list[str]:
        return [self.name_of(tuple(stack)) for stack in np.argwhere(self.given(self.kept_changed))]


class Block(NamedTuple):
    """One dask block, and the shard that it becomes."""

    plan: ShardPlan
    stack: tuple[int, ...]  # in the dataset
    place: tuple[int, ...]  # in the store
    cell: tuple[int, int]  # which of the stack's runs of planes, and of captures

    @property
    def name(self) -> str:
        return self.plan.name_of(self.stack)

    @property
    def starts(self) -> dict[str, int]:
        return {dim: at * step for dim, at, step in zip(SERIES_DIMS, self.cell, self.plan.steps, strict=True)}

    @property
    def captures(self) -> int:
        return min(int(self.plan.stored.captures[self.place]) - self.starts["capture"], self.plan.steps[1])

    def shard(self, root: Location) -> Shard:
        return self.plan.stored.shard(root, self.place, self.starts, self.name)

    def key(self, array: Any, dims: Iterable[Hashable]) -> tuple[Any, ...]:
        """Its key in a dask array that is chunked as the images are."""
        index = dict(zip((*self.plan.dims, *SERIES_DIMS), (*self.stack, *self.cell), strict=True))
        return (array.name, *(index.get(str(dim), 0) for dim in dims))

    def region(self, dims: Iterable[Hashable]) -> tuple[Any, ...]:
        """Its part of an array of the store's size."""
        block, starts = self.plan.stored.block, dict(zip(self.plan.dims, self.place, strict=True)) | self.starts
        return (*(slice(starts[d], starts[d] + block[d]) if d in starts else slice(None) for d in map(str, dims)), ...)
