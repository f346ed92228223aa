"""Opening a finished store as lazy datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.grids import cells_of, rows_of
from fmdscale.io.archive.manifest import Group, Manifest, StoredImages, read_manifest
from fmdscale.io.archive.shard import Shard
from fmdscale.io.lazy import Loader, Region, lazy_images, masked_dtype
from fmdscale.io.storage.location import Location
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, masked_ids
from fmdscale.schema import FOV_DIMS, SERIES_DIMS, stack_namer


class _ShardFinder:
    """Makes the loaders of one stored image variable. It maps positions in the sorted labels to stored ones."""

    def __init__(
        self, root: Location, images: StoredImages, tables: xr.Dataset, order: dict[str, Any], dtype: Any
    ) -> None:
        self.root, self.images, self.dtype = root, images, dtype
        self.positions = [order.get(dim, range(images.sizes[dim])) for dim in images.dims]
        self.name_of = stack_namer(tables, images.dims)

    @property
    def reads_from(self) -> list[Location]:
        return [self.root]

    def permanent_ids(self, stacks: Array) -> tuple[Array, Array]:
        """Each stack's permanent id, which stays when the stack is replaced, and its revision."""
        images = self.images
        places = stacks.copy()
        for axis, positions in enumerate(self.positions):
            places[:, axis] = np.asarray(positions)[stacks[:, axis]]
        return images.permanent_ids(places), images.revisions(places)

    def first_files(self) -> Iterator[tuple[Any, str]]:
        """The sample and the first file of each field of view, in every group of the store."""
        manifest = read_manifest(self.root)
        for tables in (group.tables for group in manifest.groups.values()) if manifest else ():
            if (files := tables.variables.get("files")) is not None and "sample" in files.dims:
                cells = cells_of(files, files.dims)
                samples, listed = (rows_of(table, files.dims, cells) for table in (tables["sample"].variable, files))
                yield from zip(samples.tolist(), (str(own).partition("\n")[0] for own in listed), strict=True)

    def __call__(self, stack: tuple[int, ...], region: Region) -> Loader:
        stored = tuple(int(positions[at]) for positions, at in zip(self.positions, stack, strict=True))
        spans = [region.get(dim, slice(0, 1)) for dim in SERIES_DIMS]
        return stack_loader(self.root, self.images, stored, spans, self.dtype, self.name_of(stored))


def stack_loader(
    root: Location, images: StoredImages, stack: tuple[int, ...], spans: Sequence[slice], dtype: Any, name: str
) -> Loader:
    """A function that reads a range of a stored stack's planes and captures."""
    steps = [images.block.get(dim, 1) for dim in SERIES_DIMS]
    corners = product(*(range(s.start - s.start % n, s.stop, n) for s, n in zip(spans, steps, strict=True)))
    parts = [(images.shard(root, stack, starts, name), starts) for starts in corners]
    return partial(_read, parts, spans, (images.sizes.get("z", 1), int(images.captures[stack])), dtype)


def _read(
    parts: Sequence[tuple[Shard, tuple[int, ...]]], spans: Sequence[slice], whole: tuple[int, int], dtype: Any
) -> Array:
    """Read a range of a stack's planes and captures. ``parts`` has each shard with its first plane and capture."""
    frames = np.empty((*(span.stop - span.start for span in spans), *parts[0][0].frame), dtype)
    for shard, starts in parts:
        held = [
            range(start, min(start + slots, size))
            for start, slots, size in zip(starts, shard.slots, whole, strict=True)
        ]
        wanted = [range(max(h.start, s.start), min(h.stop, s.stop)) for h, s in zip(held, spans, strict=True)]
        out = frames[tuple(slice(w.start - s.start, w.stop - s.start) for w, s in zip(wanted, spans, strict=True))]
        shard.read_into(out, wanted[0].start - starts[0], wanted[1].start - starts[1], ranged=wanted != held)
    return frames


def as_opened(lineage: Lineage, dtype: Any, masked: bool) -> tuple[Lineage, np.dtype[Any]]:
    """The lineage and dtype of stored images once opened. Masking turns integers into floats, with other ids."""
    if masked and np.dtype(dtype).kind != "f":
        return replace(lineage, ids=masked_ids(lineage.ids)), masked_dtype(dtype)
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
    """Every group of a store as a lazy Dataset, with its labels sorted."""
    return {name: _open_group(root, manifest.origin, group, masked) for name, group in manifest.groups.items()}
