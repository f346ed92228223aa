"""The metadata and small arrays that let plain Zarr and xarray open a store. All come from its manifest."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.grids import Array, cells_of, fill_value, is_sparse, plain_value
from fmdscale.io.archive.chunks import zarr_codecs
from fmdscale.io.archive.manifest import ROOT_DOCUMENT, Group, Manifest
from fmdscale.io.storage.location import Location
from fmdscale.schema import FRAME_DIMS

_LARGEST_SPARSE_TABLE = 2**24  # values. Zarr has no sparse arrays, so larger ones are only in the manifest


def _jsonable(attrs: dict[Any, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(attrs, default=plain_value)))


def _viewed(values: Array) -> Array:
    """The values with any text made valid UTF-8, which Zarr needs and a file's name need not be."""
    if values.dtype.kind != "O":
        return values
    texts = [text and text.encode(errors="backslashreplace").decode() for text in values.flat]
    return np.array(texts, object).reshape(values.shape)


def _describe_sparse(store: Any, path: str, table: xr.Variable) -> None:
    """Write a sparse table with a chunk for each label of its first dimension, so it is never dense in memory."""
    import zarr

    array = zarr.create_array(
        store,
        name=path,
        shape=table.shape,
        dtype=str if table.dtype.kind == "O" else table.dtype,
        chunks=(1, *table.shape[1:]),
        fill_value=fill_value(table.dtype),
        dimension_names=list(map(str, table.dims)),
        attributes=_jsonable(table.attrs),
    )
    for (at,) in cells_of(table, table.dims[:1]).tolist():
        array[at] = _viewed(table[at].values)


def _describe_group(store: Any, path: str, group: Group, version: int) -> None:
    import zarr

    shown = {
        str(name): table
        for name, table in group.tables.variables.items()
        if not is_sparse(table) or table.size <= _LARGEST_SPARSE_TABLE
    }
    dense = {
        name: xr.Variable(table.dims, _viewed(table.values), _jsonable(table.attrs))
        for name, table in shown.items()
        if not is_sparse(table)
    }
    tables = xr.Dataset(dense).set_coords([name for name in dense if name in group.tables.coords])
    tables.attrs = _jsonable(group.tables.attrs) | {"fmdscale": {"format": version, "version": __version__}}
    whole = {name: {"chunks": table.shape} for name, table in dense.items() if table.ndim}
    tables.to_zarr(store, group=path or None, mode="a", zarr_format=3, consolidated=False, encoding=whole)
    for name in shown.keys() - dense.keys():
        _describe_sparse(store, f"{path}/{name}".lstrip("/"), shown[name])
    for images in group.images.values():
        dims = list(images.sizes)
        coordinates = [
            name
            for name, table in shown.items()
            if name in group.tables.coords and name not in dims and set(table.dims) <= set(dims)
        ]
        recipe = {"recipe": images.lineage.steps} if images.lineage.steps else {}
        zarr.create_array(
            store,
            name=images.path,
            shape=tuple(images.sizes.values()),
            dtype=images.dtype,
            chunks=tuple(images.sizes[dim] if dim in FRAME_DIMS else 1 for dim in dims),
            shards=tuple(images.block[dim] for dim in dims),
            compressors=zarr_codecs(images.dtype),
            fill_value=fill_value(images.dtype),
            dimension_names=dims,
            attributes=_jsonable(
                images.attrs | recipe | ({"coordinates": " ".join(coordinates)} if coordinates else {})
            ),
        )


def write_view(root: Location, manifest: Manifest, files: Iterable[str]) -> None:
    """Write the Zarr metadata and small arrays, in place of any among the store's ``files``.

    The root document goes last, since xarray opens nothing without it.
    """
    import zarr  # only here, since a job that writes a TIFF need not wait for it

    documents: dict[str, Any] = {}
    store, paths = zarr.storage.MemoryStore(documents), ["", *list(manifest.groups)[1:]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", zarr.errors.ZarrUserWarning)  # that consolidation is not yet in the spec
        warnings.simplefilter("ignore", zarr.errors.UnstableSpecificationWarning)
        for path, group in zip(paths, manifest.groups.values(), strict=True):
            _describe_group(store, path, group, manifest.format)
        zarr.consolidate_metadata(store)
    groups = zip(paths, manifest.groups.values(), strict=True)
    tables = tuple(f"{path}/{name}/".lstrip("/") for path, group in groups for name in group.tables.variables)
    root.remove_all([name for name in files if name.startswith(tables) and name not in documents])
    last = documents.pop(ROOT_DOCUMENT)
    for key, content in documents.items():
        (root / key).write([content.to_bytes()])
    root.flush(documents)
    (root / ROOT_DOCUMENT).write([last.to_bytes()], durable=True)
