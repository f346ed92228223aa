"""The shards that a job must leave in a store, and what each brings back for the store's tables."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmdscale.cluster.submission import Call
from fmdscale.io.location import Location
from fmdscale.io.shard import Note, Shard
from fmdscale.jobs.layout import Layout, Placed, Stack
from fmdscale.kernels.types import Array
from fmdscale.schema import SERIES_DIMS


def _listed(values: Array) -> list[Any]:
    values = np.ravel(values)
    return list((values.view(np.int64) if values.dtype.kind in "mM" else values).tolist())


def _write(shard: Shard, axes: tuple[Any, ...], captures: int, names: list[str], block: Array, *tables: Array) -> Note:
    parts = {name: [np.shape(table), _listed(table)] for name, table in zip(names, tables, strict=True)}
    return shard.write(block[axes][:, :captures], {"tables": parts})


class Block(NamedTuple):
    layout: Layout
    placed: Placed
    stack: Stack  # in the dataset
    stored: Stack  # in the store
    starts: dict[str, int]

    @property
    def name(self) -> str:
        return self.placed.name_of(self.stack)

    @property
    def counts(self) -> Array:
        """The store's number of captures for each stack of this variable."""
        assert self.placed.stored.lineage.captures is not None
        return self.placed.stored.lineage.captures.values

    def shard(self, root: Location) -> Shard:
        return self.placed.stored.shard(root, self.stored, self.starts, self.name)

    def _region(self, dims: Any, stack: Stack) -> tuple[Any, ...]:
        block, sizes = self.placed.stored.block, self.layout.sizes_given
        places = {dim: slice(at, at + 1) for dim, at in zip(self.placed.lineage.ids.dims, stack, strict=True)}
        places |= {dim: slice(at, min(at + block[dim], sizes[dim])) for dim, at in self.starts.items() if dim in block}
        return tuple(places.get(dim, slice(None)) for dim in dims)

    def _key(self, array: Any, dims: Any) -> tuple[Any, ...]:
        block = self.placed.stored.block
        places = dict(zip(self.placed.lineage.ids.dims, self.stack, strict=True))
        places |= {dim: start // block[dim] for dim, start in self.starts.items() if dim in block}
        return (array.name, *(places.get(dim, 0) for dim in dims))

    def write_call(self, root: Location) -> Call:
        placed, sizes = self.placed, self.placed.stored.sizes
        lazy = placed.lazy_tables
        axes = (*(0 for _ in self.stack), *(slice(None) if dim in sizes else None for dim in SERIES_DIMS))
        captures = int(self.counts[self.stored]) - self.starts["capture"]
        keys = [
            self._key(placed.blocks, sizes),
            *(self._key(table.data, table.dims) for table in lazy.values()),
        ]
        return Call(partial(_write, self.shard(root), axes, captures, list(lazy)), keys, self)

    def record(self, note: Note) -> None:
        """Take the finished shard's small results into the store's tables."""
        for name, (dims, values) in self.placed.table_values.items():
            target = self.layout.columns[name][self._region(dims, self.stored)]
            if values is not None:
                target[...] = values[self._region(dims, self.stack)]
            elif name in note["tables"]:
                shape, listed = note["tables"][name]
                # The block may have been shorter when it was written, before longer stacks came.
                common = tuple(slice(min(sizes)) for sizes in zip(shape, target.shape, strict=True))
                target[common] = np.array(listed, target.dtype).reshape(shape)[common]


def plan_stacks(layout: Layout, keep_changed: bool) -> Iterator[list[Block]]:
    """Enter each stack into the store's lineage, and give its blocks."""
    for placed in layout.images:
        given, stored = placed.lineage, placed.stored.lineage
        assert stored.captures is not None
        ids, counts, new_ids = stored.ids.values, stored.captures.values, given.ids.values
        whole = layout.sizes_given["capture"] if "capture" in placed.stored.sizes else 1
        new_counts = np.full(new_ids.shape, whole) if given.captures is None else given.captures.values
        for stack, place in placed.stacks(keep_changed):
            ids[place], counts[place] = new_ids[stack], new_counts[stack]
            yield [Block(layout, placed, stack, place, starts) for starts in placed.stored.block_starts(place)]
