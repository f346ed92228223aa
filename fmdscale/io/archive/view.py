"""The metadata and small arrays that let plain Zarr and xarray open a store. All come from its manifest."""

import json
import warnings
from typing import Any

import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.io.archive.chunks import zarr_codecs
from fmdscale.io.archive.manifest import FORMAT_VERSION, Group, Manifest, plain_value
from fmdscale.io.lazy import fill_value
from fmdscale.io.storage.location import Location
from fmdscale.schema import FRAME_DIMS

ROOT_DOCUMENT = "zarr.json"


def _jsonable(attrs: dict[Any, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(attrs, default=plain_value)))


def _viewed(table: xr.Variable) -> xr.Variable:
    values = table.values
    if values.dtype.kind == "O":  # Zarr's text is UTF-8, which a file's name need not be
        texts = [text.encode(errors="backslashreplace").decode() for text in values.flat]
        values = np.array(texts, object).reshape(values.shape)
    return xr.Variable(table.dims, values, _jsonable(table.attrs))


def _describe_group(store: Any, path: str, group: Group) -> None:
    import zarr

    coords, variables = (
        {name: _viewed(part[name].variable) for name in part} for part in (group.tables.coords, group.tables.data_vars)
    )
    tables = xr.Dataset(variables, coords)
    tables.attrs = _jsonable(group.tables.attrs) | {"fmdscale": {"format": FORMAT_VERSION, "version": __version__}}
    whole = {name: {"chunks": variable.shape} for name, variable in tables.variables.items() if variable.ndim}
    tables.to_zarr(store, group=path or None, mode="a", zarr_format=3, consolidated=False, encoding=whole)
    for images in group.images.values():
        dims = list(images.sizes)
        coordinates = [
            str(name) for name, coord in tables.coords.items() if name not in dims and set(coord.dims) <= set(dims)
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


def write_view(root: Location, manifest: Manifest) -> None:
    """The root document goes last: without it, plain xarray refuses the store."""
    import zarr  # only here, since a job that writes a TIFF need not wait for it

    documents: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(documents)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", zarr.errors.ZarrUserWarning)  # that consolidation is not yet in the spec
        warnings.simplefilter("ignore", zarr.errors.UnstableSpecificationWarning)
        for i, (name, group) in enumerate(manifest.groups.items()):
            _describe_group(store, name if i else "", group)
        zarr.consolidate_metadata(store)
    for key in sorted(documents, key=lambda key: key == ROOT_DOCUMENT):
        (root / key).write([documents[key].to_bytes()])
