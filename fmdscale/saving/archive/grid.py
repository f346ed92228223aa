"""Where a dataset's labels go in a store that may already hold others."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import StoreError
from fmdscale.io.archive.manifest import Group
from fmdscale.io.lazy import fill_value
from fmdscale.kernels.types import Array
from fmdscale.schema import image_names, stack_dims


def misfit(what: str) -> StoreError:
    return StoreError(f"{what} Choose another target, or overwrite it (--overwrite).")


class Grid:
    """New labels are appended. Old ones keep their places, where their shards are."""

    def __init__(self, dataset: xr.Dataset, old: Group) -> None:
        leading = image_names(dataset) or list(map(str, dataset.data_vars))
        self.stack_dims = stack_dims(dict.fromkeys(dim for name in leading for dim in dataset[name].dims))
        self.sizes: dict[Hashable, int] = dict(old.tables.sizes)
        for images in old.images.values():
            self.sizes.update(images.sizes.items())
        self.labels: dict[str, xr.Variable] = {}
        self.positions: dict[Hashable, Array] = {dim: np.arange(size) for dim, size in dataset.sizes.items()}
        for dim in self.stack_dims:
            if dim in self.sizes and (dim in dataset.indexes) != (dim in old.tables.indexes):
                raise misfit(f"Only one of the store and the result has labels along {dim}.")
            if dim in dataset.indexes:
                index = dataset.indexes[dim]
                merged = old.tables.indexes[dim].union(index, sort=False) if dim in self.sizes else index
                self.labels[dim] = xr.Variable(dim, np.asarray(merged), dataset[dim].attrs)
                self.positions[dim] = merged.get_indexer(index)
        for key, positions in self.positions.items():
            self.sizes[key] = max(self.sizes.get(key, 0), int(positions.max()) + 1)

    def region(self, dims: Iterable[Hashable]) -> tuple[Any, ...]:
        """The index of the dataset's part in an array of the store's size."""
        return (*np.ix_(*(self.positions[dim] for dim in dims)), ...)

    def blank(self, dims: Iterable[Hashable], dtype: Any) -> xr.Variable:
        """An array of the store's size that holds nothing."""
        dims, dtype = tuple(dims), np.dtype(object if np.dtype(dtype).kind in "UT" else dtype)
        return xr.Variable(dims, np.full([self.sizes[dim] for dim in dims], fill_value(dtype), dtype))

    def grown(self, old: xr.Variable) -> xr.Variable:
        grown = self.blank(old.dims, old.dtype)
        grown.data[(*map(slice, old.shape), ...)] = old.values
        grown.attrs = old.attrs
        return grown

    def spread(self, given: xr.Variable) -> xr.Variable:
        """The dataset's values at their places in an array of the store's size."""
        spread = self.blank(given.dims, given.dtype)
        spread.data[self.region(given.dims)] = given.values
        return spread
