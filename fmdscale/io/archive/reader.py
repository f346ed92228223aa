"""A finished store as lazy datasets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.io.archive.manifest import Group, Manifest, StackNames, StoredImages
from fmdscale.io.lazy import Loader, Region, lazy_images, masked_dtype
from fmdscale.io.storage.location import Location
from fmdscale.lineage import Lineage, mix
from fmdscale.schema import FOV_DIMS, SERIES_DIMS


class _ShardFinder:
    def __init__(
        self, root: Location, images: StoredImages, tables: xr.Dataset, order: dict[str, Any], dtype: Any
    ) -> None:
        self.root, self.images, self.dtype = root, images, dtype
        self.positions = [order.get(dim, range(images.sizes[dim])) for dim in images.dims]
        self.name_of = StackNames(tables, images.dims)

    @property
    def reads_from(self) -> list[Location]:
        return [self.root]

    def __call__(self, stack: tuple[int, ...], region: Region) -> Loader:
        stored = tuple(int(positions[at]) for positions, at in zip(self.positions, stack, strict=True))
        spans = {dim: region.get(dim, slice(0, 1)) for dim in SERIES_DIMS}
        shard = self.images.shard(
            self.root, stored, {dim: span.start for dim, span in spans.items()}, self.name_of(stored)
        )
        planes, captures = (span.stop - span.start for span in spans.values())
        return partial(shard.read, planes, captures, self.dtype)


def as_opened(lineage: Lineage, dtype: Any, masked: bool) -> tuple[Lineage, np.dtype[Any]]:
    """Masking makes integers another array, with ids of its own."""
    if masked and np.dtype(dtype).kind != "f":
        return replace(lineage, ids=mix(lineage.ids, 1)), masked_dtype(dtype)
    return lineage, masked_dtype(dtype) if masked else np.dtype(dtype)


def _open_group(root: Location, origin: str, group: Group, masked: bool) -> xr.Dataset:
    tables = group.tables
    order = {dim: np.argsort(tables[dim].values, kind="stable") for dim in FOV_DIMS if dim in tables.indexes}
    dataset = tables.isel(order)
    for name, images in group.images.items():
        stored = images.lineage
        assert stored.captures is not None
        ids, captures = (part.isel(order, missing_dims="ignore") for part in (stored.ids, stored.captures))
        lineage, dtype = as_opened(Lineage(ids, captures, origin, (), stored.group), images.dtype, masked)
        variable = lazy_images(
            images.sizes, images.block, dtype, lineage, _ShardFinder(root, images, tables, order, dtype)
        )
        variable.attrs = images.attrs | ({"recipe": list(stored.steps)} if stored.steps else {})
        variable.encoding["stored_dtype"] = images.dtype
        dataset[name] = variable
    return dataset


def open_store(root: Location, manifest: Manifest, masked: bool) -> dict[str, xr.Dataset]:
    return {name: _open_group(root, manifest.origin, group, masked) for name, group in manifest.groups.items()}
