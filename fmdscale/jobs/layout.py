"""Where a dataset's stacks go in a store that may already hold others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError, StoreError
from fmdscale.io.lazy import fill_value
from fmdscale.io.manifest import Group, StackNames, StoredImages
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, lineage_of
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS, block_shape, is_image, stack_dims, stored_order

Stack = tuple[int, ...]


def _grown(old: xr.Variable | None, like: Any, sizes: dict[str, int]) -> xr.Variable:
    """An array of the store's new size that holds the old values, and nothing elsewhere."""
    dtype = np.dtype(object if like.dtype.kind in "UT" else like.dtype)
    values = np.full([sizes[dim] for dim in like.dims], fill_value(dtype), dtype)
    if old is not None:
        values[tuple(map(slice, old.shape))] = old.values
    return xr.Variable(like.dims, values, like.attrs)


@dataclass
class Placed:
    """An image variable on its way into the store."""

    blocks: Any  # a dask array in the store's order of dimensions, one block to a shard
    lineage: Lineage
    stored: StoredImages
    positions: list[Array]  # along each stack dimension, from the dataset's to the store's
    name_of: StackNames
    changed: Array  # stacks that the store holds with another id
    tables: dict[str, xr.Variable]  # the small variables that travel in this variable's shards

    @cached_property
    def lazy_tables(self) -> dict[str, xr.Variable]:
        return {name: table for name, table in self.tables.items() if table.chunks is not None}

    @cached_property
    def table_values(self) -> dict[str, tuple[Any, Array | None]]:
        """Each table's dimensions, and its values unless it is lazy."""
        return {
            name: (table.dims, None if name in self.lazy_tables else table.values)
            for name, table in self.tables.items()
        }

    def stacks(self, skip_changed: bool) -> Iterator[tuple[Stack, Stack]]:
        """Each stack that may hold frames: its position in the dataset, and in the store."""
        wanted = (
            np.ones(self.lineage.ids.shape, bool) if self.lineage.captures is None else self.lineage.captures.values > 0
        )
        for stack in map(tuple, np.argwhere(wanted & ~(self.changed & skip_changed)).tolist()):
            yield stack, tuple(int(along[at]) for along, at in zip(self.positions, stack, strict=True))


class Layout:
    """One group of the store as it will be: ``group`` starts with what is there, and is filled in."""

    def __init__(self, dataset: xr.Dataset, name: str, path: str, old: Group | None) -> None:
        self.dataset, self.name, self.old = dataset, name, old
        pictures = [str(key) for key, variable in dataset.data_vars.items() if is_image(variable.dims)]
        for key in (*dataset.variables, *dataset.dims):
            if not isinstance(key, str) or not key or "/" in key or key.startswith("."):
                raise InputError(f"{key!r} cannot name a variable or dimension in a store. Use `.rename`.")
        self.stack_dims = stack_dims(dict.fromkeys(dim for key in pictures for dim in dataset[key].dims))
        self.sizes = {str(dim): size for dim, size in dataset.sizes.items()}
        self.sizes_given = dict(self.sizes)
        self.positions = {dim: np.arange(size) for dim, size in self.sizes.items()}
        labels = {dim: self._merge_labels(dim) for dim in self.stack_dims if dim in dataset.indexes}
        for images in old.images.values() if old else ():
            self.sizes |= {dim: max(size, self.sizes.get(dim, 0)) for dim, size in images.sizes.items()}
        small = {str(key): variable for key, variable in dataset.variables.items() if key not in (*pictures, *labels)}
        self.group = Group(self._old_images(), self._tables(small, labels))
        self.columns = {key: self.group.tables.variables[key].values for key in small}
        self.computed_apart = small  # less those that a variable's shards take along
        self.images = [self._place(key, f"{path}{key}") for key in pictures]

    def fill_remaining_tables(self) -> None:
        """Those that no shard takes along, such as the scores of a dataset without images."""
        for name, table in xr.Dataset(self.computed_apart).compute().variables.items():
            self.columns[str(name)][np.ix_(*(self.positions[str(dim)] for dim in table.dims))] = table.values

    def _merge_labels(self, dim: str) -> xr.Variable:
        """New labels are appended. Old ones keep their places, where their shards are."""
        index = self.dataset.indexes[dim]
        if not index.is_unique:
            raise InputError(f"The labels of {dim} repeat, so stacks cannot be told apart.")
        merged = (
            self.old.tables.indexes[dim].union(index, sort=False)
            if self.old and dim in self.old.tables.indexes
            else index
        )
        self.positions[dim], self.sizes[dim] = merged.get_indexer(index), len(merged)
        return xr.Variable(dim, np.asarray(merged), self.dataset[dim].attrs)

    def _tables(self, small: dict[str, xr.Variable], labels: dict[str, xr.Variable]) -> xr.Dataset:
        old = self.old.tables if self.old else xr.Dataset()
        before = {str(key): variable for key, variable in old.variables.items() if key not in labels}
        sizes = {str(dim): size for dim, size in old.sizes.items()} | self.sizes
        variables = {key: _grown(before.get(key), like, sizes) for key, like in (before | small).items()}
        for key in small.keys() & set(self.dataset.indexes):  # immutable once in a Dataset, so filled here
            variables[key].values[: self.dataset.sizes[key]] = small.pop(key).values
        coords = {key: variables.pop(key) for key in list(variables) if key in self.dataset.coords or key in old.coords}
        return xr.Dataset(variables, labels | coords, old.attrs | self.dataset.attrs)

    def _old_images(self) -> dict[str, StoredImages]:
        images = {}
        for key, old in self.old.images.items() if self.old else ():
            ids, captures = (_grown(part, part, self.sizes) for part in (old.lineage.ids, old.lineage.captures))
            images[key] = replace(
                old,
                sizes={dim: self.sizes[dim] for dim in old.sizes},
                lineage=replace(old.lineage, ids=ids, captures=captures),
            )
        return images

    def _new_images(self, array: xr.DataArray, path: str, lineage: Lineage) -> StoredImages:
        sizes = {dim: self.sizes[dim] for dim in stored_order(array.dims)}
        ids = _grown(None, lineage.ids, sizes)
        blank = Lineage(
            ids,
            xr.Variable(ids.dims, np.zeros(ids.shape, np.int64)),
            lineage.origin,
            lineage.steps,
            self.name,
        )
        attrs = {
            key: value for key, value in array.attrs.items() if key not in ("_FillValue", "scale_factor", "add_offset")
        }
        return StoredImages(path, sizes, block_shape(sizes), np.dtype(array.dtype.name), blank, attrs)

    def _place(self, key: str, path: str) -> Placed:
        array = self.dataset[key]
        order, lineage = stored_order(array.dims), lineage_of(array)
        stored = self.group.images.setdefault(key, self._new_images(array, path, lineage))
        fixed = [dim for dim in ("z", *FRAME_DIMS) if dim in order]
        if (tuple(stored.sizes), stored.dtype.name) != (order, array.dtype.name) or any(
            stored.sizes[dim] != array.sizes[dim] for dim in fixed
        ):
            raise StoreError(
                f"The store's {key} is {stored.dtype} {stored.sizes}, which {array.dtype} {dict(array.sizes)} does not fit."
            )
        dims = stack_dims(order)
        positions = [self.positions[dim] for dim in dims]
        assert stored.lineage.captures is not None
        was_present = np.asarray(stored.lineage.captures.values[np.ix_(*positions)] > 0)
        changed = was_present & (stored.lineage.ids.values[np.ix_(*positions)] != lineage.ids.transpose(*dims).values)
        parts = {
            name: part if part is None else part.transpose(*dims)
            for name, part in (("ids", lineage.ids), ("captures", lineage.captures))
        }
        if lineage.captures is not None:
            changed &= parts["captures"].values > 0  # type: ignore[union-attr]
        tables = self._take_tables(stored)
        blocks = array.variable.transpose(*order).chunk(stored.block).data
        return Placed(blocks, replace(lineage, **parts), stored, positions, StackNames(array, dims), changed, tables)  # type: ignore[arg-type]

    def _take_tables(self, stored: StoredImages) -> dict[str, xr.Variable]:
        """The small variables of which each of these shards has its own part."""
        inside = set(stored.sizes) - set(FRAME_DIMS)
        outside = {*self.stack_dims, *SERIES_DIMS, *FRAME_DIMS} - inside
        names = [
            name
            for name, table in self.computed_apart.items()
            if inside & set(table.dims) and not outside & set(table.dims)
        ]
        tables = {name: self.computed_apart.pop(name) for name in names}
        return {
            name: table
            if table.chunks is None
            else table.chunk({dim: stored.block.get(str(dim), -1) for dim in table.dims})
            for name, table in tables.items()
        }
