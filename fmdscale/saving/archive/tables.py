"""A store's small variables: noise models, scores and coordinates. They live in its manifest.

A lazy one is computed with the blocks that it describes, and also kept in their shards for a resumed run.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fmdscale.grids import Array, blank, cells_of, common_part, grown, is_among, on_grid, project, rows_of, unique_cells
from fmdscale.io.archive.manifest import Group
from fmdscale.lineage import lineage_of
from fmdscale.saving.archive.layout import Layout, Placement
from fmdscale.saving.archive.storable import storable_attrs
from fmdscale.saving.refusals import needs_overwrite
from fmdscale.schema import image_names


def _given(layout: Layout) -> dict[str, xr.Variable]:
    others = {*image_names(layout.dataset), *layout.labels}
    return {str(name): table for name, table in layout.dataset.variables.items() if name not in others}


def _own_dims(layout: Layout, table: xr.Variable) -> list[Hashable]:
    return [dim for dim in table.dims if dim in layout.stack_dims]


def _projected(parts: Sequence[tuple[Placement, Array]], dims: Sequence[Hashable]) -> Array:
    nothing = np.zeros((0, len(dims)), int)
    return np.concatenate([nothing, *(project(cells, own.stacks.dims, dims) for own, cells in parts)])


def _described(owners: Sequence[Placement], dims: Sequence[Hashable]) -> tuple[Array, Array, Array]:
    """Along these dimensions: the cells of this run's stacks, their places in the store, and the other stacks'."""
    rows = [own.rows[~own.is_duplicate[own.rows]] for own in owners]
    cells = _projected([(own, own.stacks.cells[at]) for own, at in zip(owners, rows, strict=True)], dims)
    places = _projected([(own, own.places[at]) for own, at in zip(owners, rows, strict=True)], dims)
    others = _projected([(own, own.left_out(at)) for own, at in zip(owners, rows, strict=True)], dims)
    places, inverse = unique_cells(places)
    distinct = np.empty_like(places)
    distinct[inverse] = cells
    return distinct, places, others


def _owners(layout: Layout, dims: Sequence[Hashable]) -> list[Placement]:
    return [own for own in layout.placements if set(dims) <= set(own.stacks.dims)]


def _check_shared(layout: Layout, name: str, new: xr.Variable, old: xr.Variable, owners: Sequence[Placement]) -> None:
    """Raise if a value of the table would change that also describes stored stacks which this run leaves alone."""
    dims = _own_dims(layout, new)
    cells, places, others = _described(owners, dims)
    if name not in layout.old.pool_ids:  # such a table stays as it is where the stack's source has changed
        others = _projected([(own, own.left_out(np.arange(len(own.places)))) for own in owners], dims)
    is_shared = is_among(places, others)
    now, before = rows_of(new, dims, cells[is_shared]), rows_of(old, dims, places[is_shared])
    now, before = now[common_part(now, before)], before[common_part(now, before)]
    if ((now != before) & ~(pd.isna(now) & pd.isna(before))).any():
        raise needs_overwrite(f"The store's {name} would change, but also describes stacks that this run leaves out.")


def _pools(layout: Layout) -> dict[str, tuple[Placement, xr.Variable]]:
    """The ids of the lazy tables whose values several stacks share."""
    pools = {}
    for own in layout.placements:
        for name, table in own.stacks.tables.items():
            sizes = {dim: own.stacks.sizes[str(dim)] for dim in lineage_of(table).ids.dims if dim in own.stacks.dims}
            if len(sizes) < len(own.stacks.dims):
                pools[name] = own, on_grid(sizes, own.stacks.dims, own.stacks.cells, own.table_ids[name])
    return pools


def check_tables(layout: Layout) -> None:
    """Refuse tables that do not fit those of the store."""
    for name, table in _given(layout).items():
        if (old := layout.old.tables.variables.get(name)) is None:
            continue
        if (old.dims, old.dtype) != (table.dims, dtype := blank((), table.dtype).dtype):
            raise needs_overwrite(f"The store's {name} is {old.dtype} {old.dims}, not {dtype} {table.dims}.")
        if table.chunks is None:
            _check_shared(layout, name, table, old, _owners(layout, _own_dims(layout, table)))
    for name, (owner, ids) in _pools(layout).items():
        if name in layout.old.pool_ids:
            _check_shared(layout, name, ids, layout.old.pool_ids[name], [owner])


def _merged(layout: Layout, new: xr.Variable, old: xr.Variable | None, carrier: Placement | None = None) -> xr.Variable:
    """The stored table with the dataset's values written over it, except at the stacks that the run leaves alone."""
    dims, sizes = _own_dims(layout, new), {dim: layout.sizes[dim] for dim in new.dims}
    owners = [carrier] if carrier else _owners(layout, dims)
    cells, places, others = _described(owners, dims)
    if carrier is None:  # it may also have values where there is no stack
        spare = cells_of(new, dims)
        spare = spare[~is_among(spare, _projected([(own, own.stacks.cells) for own in owners], dims))]
        at = layout.places_of(dims, spare)
        is_free = (at >= 0).all(axis=1) & ~is_among(at.clip(0), np.concatenate([places, others]))
        cells, places = np.concatenate([cells, spare[is_free]]), np.concatenate([places, at[is_free]])
    given = rows_of(new, dims, cells)
    rows = blank((len(given), *(size for dim, size in sizes.items() if dim not in dims)), given.dtype)
    rows[common_part(rows, given)] = given
    if old is not None:
        is_shared = is_among(places, others) & (carrier is None)
        before = rows_of(old, dims, places[is_shared])
        index: Any = (is_shared, *common_part(rows, before)[1:])
        rows[index] = before
    merged = on_grid(sizes, dims, places, rows, old)
    merged.attrs = storable_attrs(new.attrs)
    return merged


def _cleared(layout: Layout, table: xr.Variable) -> xr.Variable:
    """A stored table that this run does not give, with its values removed for the stacks that were replaced."""
    for own in layout.placements:
        places = own.places[own.rows[own.replaces[own.rows]]]
        if len(places) and set(own.stacks.dims) <= set(table.dims):
            rows = blank(rows_of(table, own.stacks.dims, places).shape, table.dtype)
            table = table.copy(data=on_grid(table.sizes, own.stacks.dims, places, rows, table).data)
    return table


def finish_group(layout: Layout) -> Group:
    """The group as the new manifest lists it. Lazy tables that no block's task could compute are computed here."""
    old, given = layout.old, _given(layout)
    stored = old.tables.variables
    tables = {str(name): grown(stored[name], layout.sizes) for name in stored if name not in layout.labels}
    carried = {name: own for own in layout.placements for name in own.stacks.results}
    tables |= {name: _cleared(layout, tables[name]) for name in tables.keys() - given.keys() - carried.keys()}
    for name, own in carried.items():
        tables[name] = _merged(layout, own.stacks.table(name, own.rows), stored.get(name), own)
    rest = xr.Dataset({name: table for name, table in given.items() if name not in carried}).compute()
    tables |= {str(name): _merged(layout, table, stored.get(name)) for name, table in rest.variables.items()}
    pool_ids = {name: grown(ids, layout.sizes) for name, ids in old.pool_ids.items()}
    pool_ids |= {name: _merged(layout, ids, old.pool_ids.get(name), own) for name, (own, ids) in _pools(layout).items()}

    tables = dict(sorted(tables.items()))
    coords = {name: tables.pop(name) for name in list(tables) if name in {*layout.dataset.coords, *old.tables.coords}}
    images = layout.images | {own.stacks.name: own.finish() for own in layout.placements}
    attrs = storable_attrs(old.tables.attrs | layout.dataset.attrs)
    return Group(images, xr.Dataset(tables, layout.labels | coords, attrs), pool_ids)
