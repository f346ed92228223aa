"""The way in and out of every operation: naming its input's axes, matching labels, and labelling its result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.arrays import Labelled, as_data, as_data_array, renaming
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, Step, attach, lineage_of, take
from fmdscale.schema import FOV_DIMS, FRAME_DIMS, SPECTRUM_DIMS, check_frame_size, is_image, stack_dims

_MODEL = ("a", "b", "offset", "pieces")  # a result's noise model, which does not hold for what is made from it

Images = TypeVar("Images", xr.DataArray, Array)


def labelled(images: Any, what: str = "images", axes: str | None = None) -> xr.DataArray:
    """Any kind of images as a DataArray with our names for its dimensions. `same_kind` is the way back."""
    array = as_data_array(images, axes, what)
    if not is_image(array.dims):
        raise InputError(f"{what} has dimensions {array.dims}, without y and x. Name them with `axes`, such as 'TYX'.")
    if array.dtype.kind not in "buif":
        raise InputError(f"{what} has type {array.dtype}, but pixels are real numbers.")
    if array.size == 0:
        raise InputError(f"{what} is empty: its shape is {dict(array.sizes)}.")
    check_frame_size(array.sizes["y"], array.sizes["x"], what)
    return array


def labelled_like(other: Any, images: xr.DataArray, what: str) -> xr.DataArray:
    """`labelled` for a second input, such as a reference.

    If its axes have no names that we know, it is taken to have those of ``images``, with or without ``capture``.
    """
    for dims in (images.dims, tuple(dim for dim in images.dims if dim != "capture")):
        if np.shape(other) == tuple(images.sizes[dim] for dim in dims) and not isinstance(other, xr.Dataset):
            if not isinstance(other, xr.DataArray):
                return labelled(xr.DataArray(as_data(other), dims=dims), what)
            if not is_image(as_data_array(other).dims):
                return labelled(other.rename(dict(zip(other.dims, dims, strict=True))), what)
    return labelled(other, what)


def our_names(dims: str | Sequence[str] | None, images: Any, axes: str | None) -> list[str] | None:
    """Translate dimension names that the caller gave, such as bioio's ``T``, into ours."""
    names = renaming(images, axes) if isinstance(images, xr.DataArray) else {}
    return None if dims is None else [names.get(dim, dim) for dim in ([dims] if isinstance(dims, str) else dims)]


def with_their_names(result: Labelled, images: Any, axes: str | None = None) -> Labelled:
    """Rename a result's dimensions back to the names that the caller's images had."""
    names = renaming(images, axes) if isinstance(images, xr.DataArray) else {}
    theirs = {ours: theirs for theirs, ours in names.items() if ours in result.dims}
    return result.rename(theirs) if theirs else result


def same_kind(result: xr.DataArray, images: Images, axes: str | None = None) -> Images:
    """Return a result as the kind of array that the caller gave: a DataArray, or a plain numpy or dask array."""
    if isinstance(images, xr.DataArray):
        return with_their_names(result, images, axes)
    return cast(Images, result.data[()] if result.chunks is None else result.data)


def require_captures(images: xr.DataArray, least: int, purpose: str) -> None:
    count = images.sizes.get("capture", 1)
    if count < least:
        hint = " It has planes: if they are time points, give axes='TYX' (--axes TYX)." if "z" in images.dims else ""
        raise InputError(f"{purpose} needs at least {least} captures, but the data has {count}.{hint}")


def cover(other: xr.DataArray, images: xr.DataArray, what: str) -> xr.DataArray:
    """Select from ``other`` the labels that the images have, in their order. A label that it lacks is an error."""
    if names := {theirs: ours for theirs, ours in renaming(other).items() if ours in images.dims}:
        other = other.rename(names)
    positions: dict[str, Any] = {}
    for dim in map(str, other.dims):
        if dim in other.indexes and dim in images.coords and dim not in FRAME_DIMS:
            if dim in images.indexes and other.indexes[dim].equals(images.indexes[dim]):
                continue
            if not other.indexes[dim].is_unique:
                raise InputError(f"{what} has a label of {dim} twice.")
            wanted = images[dim].values
            found = other.indexes[dim].get_indexer(wanted.ravel())
            if (found < 0).any():
                raise InputError(f"{what} lacks {dim}={wanted.ravel()[found < 0][0]}, which the images have.")
            positions[dim] = found.reshape(wanted.shape)
        elif dim not in SPECTRUM_DIMS and other.sizes[dim] != images.sizes.get(dim):
            theirs = f"{images.sizes[dim]}" if dim in images.dims else "no such dimension"
            raise InputError(f"{what} has {other.sizes[dim]} along {dim}, but the images have {theirs}.")
        elif dim in other.indexes and dim in images.indexes and not np.allclose(other[dim], images[dim], 1e-5, 0):
            raise InputError(f"{what} has other coordinates along {dim} than the images.")
    return take(other, positions) if positions else other


def matched_reference(reference: Any, images: xr.DataArray) -> xr.DataArray:
    """A reference, checked against the images and put in their order."""
    matched = cover(labelled_like(reference, images, "reference"), images, "The reference")
    for name in (*FOV_DIMS, "channel"):
        # A reference picked with `.sel` keeps its label as a scalar: it is the truth of that stack alone.
        if name in matched.coords and name in images.coords and matched[name].ndim == 0:
            label = matched[name].item()
            if (images[name].values != label).any():
                raise InputError(f"The reference is of {name}={label}, but the images have another {name}.")
    return matched


def finish(
    values: xr.Variable,
    images: xr.DataArray,
    name: str | None,
    step: Step,
    others: Sequence[xr.DataArray] = (),
    captures: xr.Variable | None = None,
) -> xr.DataArray:
    """Give a result the images' order of dimensions, their coordinates, and its lineage."""
    order = [dim for dim in images.dims if dim in values.dims]
    values = values.transpose(*order, ...) if list(values.dims[: len(order)]) != order else values
    coords = images.coords.to_dataset().drop_dims(
        [dim for dim in images.dims if images.sizes[dim] != values.sizes.get(dim)], errors="ignore"
    )
    coords = coords.drop_vars([name for name in _MODEL if name not in images.dims], errors="ignore")
    result = xr.DataArray(values, coords=coords.coords, name=name)
    if result.chunks is not None:
        lineage: Lineage = lineage_of(images)
        lineage = replace(lineage, captures=captures) if captures is not None else lineage
        if lineage.captures is not None and "capture" not in result.dims:
            lineage = replace(lineage, captures=(lineage.captures > 0).astype(np.int64))
        attach(result, lineage.then(step, stack_dims(result.dims), [lineage_of(other) for other in others]))
    return result
