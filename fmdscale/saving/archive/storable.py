"""Checking, before a target is touched, that a store can hold a dataset's names, types and sizes."""

from collections.abc import Hashable, Mapping
from typing import Any

import xarray as xr

from fmdscale.errors import InputError
from fmdscale.grids import Array, is_sparse
from fmdscale.schema import check_frame_size, image_names, stack_dims, stored_order

# xarray would apply these on opening, to values that are stored as they are.
_DECODING_ATTRS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "coordinates")


def storable_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes without those that would make xarray rescale or mask the stored values."""
    return {str(key): value for key, value in attrs.items() if key not in _DECODING_ATTRS}


def _check_name(name: Hashable) -> None:
    if not isinstance(name, str) or not name or name == "zarr.json" or name[0] == "." or set(name) & set("/\\"):
        raise InputError(f"{name!r} cannot name a group, variable or dimension in a store. Rename it.")


def _check_images(name: str, images: xr.DataArray) -> None:
    if images.dtype.kind not in "buif" or images.dtype.itemsize > 8:
        raise InputError(f"{name} has type {images.dtype}, but pixels are real numbers of at most 64 bits.")
    if reserved := set(images.dims) - set(stored_order(images.dims)):
        raise InputError(f"Images cannot have the dimension {reserved.pop()}, as {name} has. Use `.rename`.")
    check_frame_size(images.sizes["y"], images.sizes["x"], name)


def _stored_values(variable: xr.Variable) -> Array:
    return variable.data.entries if is_sparse(variable) else variable.values


def _check_dataset(dataset: xr.Dataset) -> None:
    for name in (*dataset.variables, *dataset.dims):
        _check_name(name)
    for dim, size in dataset.sizes.items():
        if size == 0:
            raise InputError(f"There is nothing to save: {dim} is empty.")
    for dim in stack_dims(dataset.dims):
        if dim in dataset.indexes and not dataset.indexes[dim].is_unique:
            raise InputError(f"The labels of {dim} repeat, so stacks cannot be told apart. Make them unique.")
    for name in image_names(dataset):
        _check_images(name, dataset[name])
    for name, variable in dataset.variables.items():
        is_objects = variable.dtype.kind == "O" and variable.chunks is None
        if variable.dtype.kind not in "buifmMOUT" or (
            is_objects and not all(isinstance(value, str) for value in _stored_values(variable).flat)
        ):
            raise InputError(f"{name} holds values that are not real numbers, times or text. Convert or drop it.")


def check_storable(datasets: Mapping[str, xr.Dataset]) -> None:
    """Raise `InputError` unless every dataset can be written as a group of one store."""
    if not datasets:
        raise InputError("There is nothing to save.")
    for name, dataset in datasets.items():
        _check_name(name)
        _check_dataset(dataset)
    root, *children = datasets
    if shared := set(children) & set(datasets[root].variables):
        raise InputError(f"{shared.pop()} names both a group and a variable of the first group. Rename one.")
