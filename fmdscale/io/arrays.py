"""Other libraries' arrays as labelled images: plain numpy, dask and zarr arrays, and DataArrays with other names."""

from collections.abc import Hashable
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.schema import FRAME_DIMS

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

_DIMS = {"T": "capture", "C": "channel", "Z": "z", "Y": "y", "X": "x", "P": "fov", "S": "rgb"}
_FOREIGN_NAMES = {*"TCZYX", *"tc"}  # as bioio and OME-Zarr spell them


def _dims_of(axes: str, shape: tuple[int, ...], what: str) -> tuple[str, ...]:
    letters = axes.upper() if "C" in axes.upper() else axes.upper().replace("S", "C")
    if set(letters) - set(_DIMS) or len(set(letters)) < len(letters) or not set("YX") <= set(letters):
        raise InputError(
            f"axes={axes!r} must hold Y and X, and besides only T (time), Z, C (channel) and P (position), once each."
        )
    if len(letters) != len(shape):
        raise InputError(f"{what} has shape {shape}, which axes={axes!r} does not fit. Give one letter for each axis.")
    return tuple(_DIMS[letter] for letter in letters)


def _looks_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and (min(shape[:2]) > 16 if shape[2] <= 4 else shape[2] <= 8 and min(shape[:2]) >= 128)


def _default_dims(shape: tuple[int, ...], what: str) -> tuple[str, ...]:
    if len(shape) not in (2, 3):
        likely = ("TZYXC" if _looks_channels_last(shape[-3:]) else "TCZYX")[-max(len(shape), 2) :]
        raise InputError(
            f"{what} has shape {shape}, but a plain array is (y, x) or (capture, y, x). "
            f"Name its axes, such as axes={likely!r}."
        )
    if _looks_channels_last(shape):
        raise InputError(
            f"{what} has shape {shape}, like a colour image, but a plain array is (capture, y, x). "
            "Give axes='YXC' if its last axis is channels, and else axes='TYX'."
        )
    return ("capture", *FRAME_DIMS)[-len(shape) :]


def renaming(labelled: Any, axes: str | None = None, what: str = "images") -> dict[Hashable, str]:
    """Our names for the dimensions of a DataArray or Dataset that have others. ``axes`` names them by their order."""
    if axes is not None:
        pairs = zip(labelled.dims, _dims_of(axes, labelled.shape, what), strict=True)
        return {theirs: ours for theirs, ours in pairs if theirs != ours}
    taken = {*labelled.dims, *labelled.coords}
    names = {dim: _DIMS[str(dim).upper()] for dim in labelled.dims if dim in _FOREIGN_NAMES}
    return {theirs: ours for theirs, ours in names.items() if ours not in taken}


def as_data(array: Any) -> Any:
    """Wrap an array that lies in storage, such as zarr's or h5py's, in dask. xarray would read all of it."""
    if not hasattr(array, "chunks") or isinstance(array, da.Array):
        return array
    return da.from_zarr(array) if hasattr(array, "store_path") else da.from_array(array, name=False)


def as_data_array(images: Any, axes: str | None = None, what: str = "images") -> xr.DataArray:
    """The images with our names for their dimensions. An array that lies in storage stays lazy."""
    if isinstance(images, xr.Dataset):
        raise InputError(f"{what} is a Dataset. Pass one of its variables: {', '.join(map(str, images.data_vars))}.")
    if isinstance(images, xr.DataArray):
        names = renaming(images, axes, what)
        hidden = [name for name in names.values() if name in images.coords and name not in images.dims]
        return images.drop_vars(hidden).rename(names) if names else images
    shape = tuple(np.shape(images))
    dims = _default_dims(shape, what) if axes is None else _dims_of(axes, shape, what)
    return xr.DataArray(as_data(images), dims=dims)


def _step(labelled: Any, dim: str, convert: Any, unit: str) -> float:
    """The spacing of a coordinate, if it is even. Whole numbers without a unit count positions, and are no scale."""
    if dim not in labelled.dims or dim not in labelled.coords or labelled.sizes[dim] < 2:
        return np.nan
    values, given = labelled[dim].values, labelled[dim].attrs.get("units", labelled[dim].attrs.get("unit"))
    if values.dtype.kind in "mM":
        values, given = (values - values[0]) / np.timedelta64(1, "s"), "s"
    if values.dtype.kind not in ("f" if given is None else "iuf"):
        return np.nan
    steps = np.diff(values.astype(float))
    if not np.allclose(steps, steps.mean(), rtol=1e-2, atol=0) or (given is None and steps.mean() == 1):
        return np.nan
    return float(convert(f"{steps.mean():.12g}", given or unit))


def with_scale(labelled: Labelled) -> Labelled:
    """With the pixel size, z step and frame interval that its coordinates show, where it does not state them.

    Coordinates are in the ``units`` of their attrs, or else in micrometres and seconds, as bioio gives them.
    """
    x, y, z = (_step(labelled, dim, micrometres, "um") for dim in "xyz")
    found = {"pixel_size": x, "pixel_aspect": y / x, "z_step": z}
    found["frame_interval"] = _step(labelled, "capture", seconds, "s")
    new = {name: value for name, value in found.items() if not np.isnan(value) and name not in labelled.coords}
    return labelled.assign_coords(new) if new else labelled


def _colours_as_channels(images: xr.DataArray) -> xr.DataArray:
    """bioio gives an RGB image one channel and a last axis ``S``. Left so, each colour would be a field of view."""
    colours = next((dim for dim in ("S", _DIMS["S"]) if dim in images.dims), None)
    if colours is None or images.sizes.get("channel", 1) > 1:
        return images
    return images.isel(channel=0, drop=True, missing_dims="ignore").rename({colours: "channel"})


def with_our_names(data: Any, axes: str | None = None) -> Any:
    """Images or a Dataset with our names for their dimensions and their scale, as writers and reports need them."""
    if not isinstance(data, xr.Dataset):
        return with_scale(_colours_as_channels(as_data_array(data, axes)))
    if axes is not None:
        raise InputError("`axes` names the axes of one array. Use `.rename` for a Dataset.")
    return with_scale(data.rename(names) if (names := renaming(data)) else data)
