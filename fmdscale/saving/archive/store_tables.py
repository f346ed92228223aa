"""A store's small variables: noise models, scores and coordinates. They live in its manifest.

A lazy one travels in the notes of the shards that it describes, so it is computed with them, once.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.io.archive.manifest import Group
from fmdscale.io.archive.shard import Note
from fmdscale.io.lazy import fill_value
from fmdscale.kernels.types import Array
from fmdscale.lineage import digest, lineage_of, mix
from fmdscale.saving.archive.grid import Grid, misfit
from fmdscale.saving.archive.shard_plan import Block, ShardPlan
from fmdscale.saving.storable import storable_attrs
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, image_names


def as_note(values: Array) -> list[Any]:
    flat = np.ravel(values)
    return [np.shape(values), (flat.view(np.int64) if flat.dtype.kind in "mM" else flat).tolist()]


def _cells(plan: ShardPlan, stacks: Array, dims: Iterable[Hashable]) -> xr.Variable:
    """Where a table with these dimensions describes any of these stacks."""
    return xr.Variable(plan.dims, stacks).any([dim for dim in plan.dims if dim not in dims])


def _assign(column: xr.Variable, values: Any, where: xr.Variable) -> None:
    np.copyto(column.data, values, where=where.set_dims(column.sizes).values)


class Tables:
    def __init__(self, dataset: xr.Dataset, old: Group, grid: Grid, plans: Sequence[ShardPlan]) -> None:
        self.grid, self.old = grid, old
        self.coords, self.attrs = {*dataset.coords, *old.tables.coords}, old.tables.attrs | dataset.attrs
        others = {*image_names(dataset), *grid.labels}
        self.given = {str(name): table for name, table in dataset.variables.items() if name not in others}
        self.columns = {
            str(name): grid.grown(part) for name, part in old.tables.variables.items() if name not in others
        }
        self.pool_ids = {name: grid.grown(ids) for name, ids in old.pool_ids.items()}
        self.owners: dict[str, ShardPlan] = {}  # the images that each table describes
        self.carried: dict[ShardPlan, dict[str, xr.Variable]] = {plan: {} for plan in plans}
        self.note_ids = {plan: grid.blank(plan.dims, np.uint64) for plan in plans}
        for name, table in self.given.items():
            self._add_column(name, table)
            placed = set(table.dims) & {*grid.stack_dims, *SERIES_DIMS}
            if plan := next((plan for plan in plans if placed <= set(plan.stored.sizes)), None):
                self.owners[name] = plan
                if table.chunks is None:
                    self._check_shared(name, grid.spread(table), self.columns[name])
                elif self._can_carry(plan, table):
                    self._carry(name, plan, table)

    def _add_column(self, name: str, table: xr.Variable) -> None:
        blank = self.grid.blank(table.dims, table.dtype if table.chunks is not None else table.values.dtype)
        column = self.columns.setdefault(name, blank)
        if (column.dims, column.dtype) != (blank.dims, blank.dtype):
            raise misfit(f"The store's {name} is {column.dtype} {column.dims}, not {blank.dtype} {blank.dims}.")
        column.attrs = storable_attrs(table.attrs)

    def _known(self, name: str) -> xr.Variable:
        """Where the store has a value already."""
        old = self.old.tables.variables.get(name)
        return (
            xr.Variable((), False) if old is None else self.grid.grown(xr.Variable(old.dims, np.ones(old.shape, bool)))
        )

    def _check_shared(self, name: str, new: xr.Variable, old: xr.Variable) -> None:
        """A value must not change under stacks that this run leaves as they are."""
        plan = self.owners[name]
        left = plan.was_present & ~plan.wanted & ~plan.kept_changed
        if left.any() and name in self.old.tables.variables:
            shared = _cells(plan, left, new.dims) & _cells(plan, plan.wanted, new.dims) & self._known(name)
            given = self.grid.spread(xr.Variable(self.given[name].dims, np.ones(self.given[name].shape, bool)))
            if (shared & given & (new != old) & (new.notnull() | old.notnull())).any():
                raise misfit(f"The store's {name} would change, but also describes stacks that this run leaves out.")

    @staticmethod
    def _can_carry(plan: ShardPlan, table: xr.Variable) -> bool:
        lineage = lineage_of(table)
        # A foreign table may have values where there is no shard, or reduce the whole archive for each.
        is_where_shards_are = plan.is_full or lineage.captures is not None
        is_cheap = bool(lineage.steps) or set(plan.dims) <= set(table.dims)
        return is_where_shards_are and is_cheap and not set(table.dims) & set(FRAME_DIMS)

    def _carry(self, name: str, plan: ShardPlan, table: xr.Variable) -> None:
        self.carried[plan][name] = table.chunk({dim: plan.stored.block.get(str(dim), -1) for dim in table.dims})
        ids = lineage_of(table).ids
        ids = self.grid.spread(ids.sum([dim for dim in ids.dims if dim not in plan.dims]))
        self.note_ids[plan] = self.note_ids[plan] + mix(ids, digest(name))
        if len(ids.dims) == len(plan.dims):
            self._clear(name, plan.wanted)
        else:
            pool_ids = self.pool_ids.setdefault(name, ids)
            self._check_shared(name, ids, pool_ids)
            _assign(pool_ids, ids.values, _cells(plan, plan.wanted, ids.dims))

    def _clear(self, name: str, stacks: Array) -> None:
        column = self.columns[name]
        _assign(column, np.array(fill_value(column.dtype), column.dtype), xr.Variable(self.owners[name].dims, stacks))

    def note_id(self, block: Block) -> int:
        """Identifies the tables in the block's note, as the stamp does its pixels."""
        return int(self.note_ids[block.plan].values[block.place])

    def record(self, block: Block, note: Note) -> None:
        for name, (shape, listed) in note["tables"].items():
            column = self.columns[name]
            target = column.data[block.region(column.dims)]
            # The block may have been shorter when it was written, before longer stacks came.
            common: Any = (*(slice(min(sizes)) for sizes in zip(shape, target.shape, strict=True)), ...)
            target[common] = np.array(listed, target.dtype).reshape(shape)[common]

    def _fill(self, name: str, table: xr.Variable) -> None:
        """Except where it describes stacks that were left as they are, or only ones that failed."""
        where = self.grid.spread(xr.Variable(table.dims, np.ones(table.shape, bool)))
        if plan := self.owners.get(name):
            written = plan.wanted & ~plan.failed
            where = where & ~(_cells(plan, plan.was_present & ~written, table.dims) & self._known(name))
            if set(table.dims) & set(plan.dims):
                where = where & (_cells(plan, written, table.dims) | ~_cells(plan, plan.failed, table.dims))
        _assign(self.columns[name], self.grid.spread(table).data, where)

    def finish(self) -> xr.Dataset:
        carried = {name: plan for plan, tables in self.carried.items() for name in tables}
        for name, plan in carried.items():
            if name not in self.pool_ids:
                self._clear(name, plan.failed)
        rest = {name: table for name, table in self.given.items() if name not in carried}
        for key, table in xr.Dataset(rest).compute().variables.items():
            self._fill(str(key), table)
        columns = dict(sorted(self.columns.items()))
        coords = {name: columns.pop(name) for name in list(columns) if name in self.coords}
        return xr.Dataset(columns, self.grid.labels | coords, storable_attrs(self.attrs))
