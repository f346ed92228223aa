"""One group of a store as it will be: what it holds now, with a dataset laid over it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.io.archive.manifest import Group, StoredImages
from fmdscale.lineage import Lineage, lineage_of
from fmdscale.saving.archive.grid import Grid, misfit
from fmdscale.saving.archive.shard_plan import ShardPlan
from fmdscale.saving.archive.store_tables import Tables
from fmdscale.saving.storable import storable_attrs
from fmdscale.schema import block_shape, image_names, stack_dims, stored_order


class Layout:
    def __init__(self, dataset: xr.Dataset, name: str, prefix: str, old: Group, keep_changed: bool) -> None:
        self.name, self.grid = name, Grid(dataset, old)
        self.images = {key: self._grown(images) for key, images in old.images.items()}
        for key in image_names(dataset):
            if key in self.images:
                _check_fit(dataset[key], old.images[key])
            else:
                self.images[key] = self._blank(dataset[key], prefix + key)
        self.plans = [
            ShardPlan(dataset[key], self.images[key], self.grid, keep_changed) for key in image_names(dataset)
        ]
        self.tables = Tables(dataset, old, self.grid, self.plans)

    def _grown(self, old: StoredImages) -> StoredImages:
        ids, captures = (self.grid.grown(xr.Variable(old.dims, part)) for part in (old.ids, old.captures))
        sizes = {dim: self.grid.sizes[dim] for dim in old.sizes}
        return replace(old, sizes=sizes, lineage=replace(old.lineage, ids=ids, captures=captures))

    def _blank(self, images: xr.DataArray, path: str) -> StoredImages:
        sizes, given = {dim: self.grid.sizes[dim] for dim in stored_order(images.dims)}, lineage_of(images)
        ids, captures = (self.grid.blank(stack_dims(sizes), dtype) for dtype in (np.uint64, np.int64))
        lineage = Lineage(ids, captures, given.origin, given.steps, self.name)
        attrs = storable_attrs(images.attrs) | ({"fmdscale_version": __version__} if given.steps else {})
        return StoredImages(path, sizes, block_shape(sizes), np.dtype(images.dtype.name), lineage, attrs)

    def finish(self, keep_old: bool) -> Group:
        """``keep_old`` keeps the earlier version of a stack that failed."""
        for plan in self.plans:
            plan.settle(keep_old)
        return Group(self.images, self.tables.finish(), self.tables.pool_ids)


def _check_fit(images: xr.DataArray, old: StoredImages) -> None:
    same_frames = all(old.sizes.get(dim) == images.sizes.get(dim) for dim in ("z", "y", "x"))
    if not same_frames or (tuple(old.sizes), old.dtype.name) != (stored_order(images.dims), images.dtype.name):
        raise misfit(f"The store's {images.name} is {old.dtype} {old.sizes}, not {images.dtype} {dict(images.sizes)}.")


def lay_out(datasets: Mapping[str, xr.Dataset], old: Mapping[str, Group], keep_changed: bool = False) -> list[Layout]:
    root = next(iter(old or datasets))
    return [
        Layout(dataset, name, "" if name == root else f"{name}/", old.get(name, Group()), keep_changed)
        for name, dataset in datasets.items()
    ]
