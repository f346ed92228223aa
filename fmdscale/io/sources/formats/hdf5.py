"""Movies in HDF5 files, among them the image series of NWB, through h5py."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, iso_date
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, nanometres, number, seconds
from fmdscale.io.sources.image import Choices, Contents, Image, Scale, deferred, frames_in_box
from fmdscale.kernels.types import Array

with suppress(ImportError):  # importing it registers Blosc, LZ4, Zstandard and other compression filters
    import hdf5plugin  # noqa: F401

_NWB_MOVIES = ("TwoPhotonSeries", "OnePhotonSeries", "ImageSeries")
_LETTERS = {"time": "T", "frame": "T", "frames": "T", "channel": "C", "channels": "C", "plane": "Z", "row": "Y"}
_LETTERS |= {"column": "X", "height": "Y", "width": "X"} | {letter: letter.upper() for letter in "tzcyx"}
_SMALLEST_FRAME = 8  # pixels a side; what is narrower is a table
_NARROW = 32  # pixels; beside two much longer axes, an axis this short is not a frame's
_MOST_LISTED = 8


@contextmanager
def _open(file: SourceFile) -> Iterator[Any]:
    with file.open() as handle, h5py.File(file.local_path or handle, "r") as document:
        yield document


def _read_frames(file: SourceFile, name: str, axes: str, indices: Array) -> Array:
    with _open(file) as document:
        return frames_in_box(document[name].__getitem__, axes, indices)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _is_nwb_movie(array: Any) -> bool:
    return array.name.endswith("/data") and _text(array.parent.attrs.get("neurodata_type")) in _NWB_MOVIES


def _image_arrays(document: Any) -> list[Any]:
    """The arrays that may hold images. In an NWB file, those are its image series."""
    items: list[Any] = []
    document.visititems(lambda _, item: items.append(item))
    arrays = [item for item in items if isinstance(item, h5py.Dataset) and item.dtype.kind in "uif" and item.ndim > 1]
    if "nwb_version" in document.attrs:
        return [array for array in arrays if _is_nwb_movie(array) and array.size]
    return [array for array in arrays if sorted(array.shape)[-2] >= _SMALLEST_FRAME and array.size]


def _listed(arrays: list[Any]) -> str:
    names = [f"{array.name} ({'x'.join(map(str, array.shape))} {array.dtype.name})" for array in arrays]
    return ", ".join(names[:_MOST_LISTED]) + (f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED))


def _chosen(file: SourceFile, document: Any, name: str | None, notes: list[str]) -> Any:
    if name is not None:
        item = document.get(name)
        item = item.get("data") if isinstance(item, h5py.Group) else item
        if isinstance(item, h5py.Dataset) and item.ndim > 1 and item.dtype.kind in "uifc":
            return item
        raise InputError(f"{file} has no images at {name}. It has: {_listed(_image_arrays(document)) or 'none'}.")
    arrays = _image_arrays(document)
    movies = [array for array in arrays if array.ndim > 2] or arrays
    if len(movies) > 1:
        raise InputError(f"{file} holds several arrays of images: {_listed(arrays)}. Choose one with --dataset.")
    if len(arrays) > 1:
        notes.append(f"is read from its movie, {movies[0].name}. Other arrays are left out; --dataset chooses one.")
    return next(iter(movies), None)


def _labelled_axes(array: Any) -> str | None:
    """From HDF5's dimension labels, or the attributes in which other programs keep them."""
    spellings = [[dim.label for dim in array.dims]]
    spellings += [value for key in ("axes", "dims", "_ARRAY_DIMENSIONS") if (value := array.attrs.get(key)) is not None]
    with suppress(LookupError, TypeError, ValueError):  # as ilastik and VIGRA write them
        spellings.append([axis["key"] for axis in json.loads(array.attrs["axistags"])["axes"]])
    for labels in spellings:
        words = _text(labels) if isinstance(labels, str | bytes) else map(_text, np.atleast_1d(labels))
        axes = "".join(_LETTERS.get(word.lower(), "Q") for word in words)
        if len(axes) == array.ndim and axes.count("Y") == axes.count("X") == 1:
            return axes
    return None


def _given_axes(file: SourceFile, array: Any, axes: str) -> str:
    """A letter for each axis, from letters that may leave out the axes of length 1."""
    if len(axes) == array.ndim:
        return axes
    if len(axes) != sum(size > 1 for size in array.shape):
        raise InputError(f"{file} holds {_listed([array])}, which {axes} does not fit. Give --axes a letter for each.")
    letters = iter(axes)
    return "".join(next(letters) if size > 1 else "Q" for size in array.shape)


def _axes_by_shape(file: SourceFile, array: Any, notes: list[str]) -> str:
    """Guess unnamed axes: y and x come last, unless the last axis is too short to be a frame's."""
    shape = [size for size in array.shape if size > 1]
    if len(shape) < 3:
        return _given_axes(file, array, "YX") if len(shape) == 2 else "Q" * (array.ndim - 2) + "YX"
    *_, before, height, width = shape
    is_short = (width < _NARROW and min(before, height) >= 2 * _NARROW) or width <= 4 < min(before, height)
    if before == height != width and not is_short and height >= _NARROW:
        raise InputError(
            f"{file} holds {_listed([array])} without names for its axes, and either end may be its frames. "
            "Name them with --axes, such as TYX or YXT."
        )
    if not is_short:
        is_volume = len(shape) == 3 and _scale(array).z > 0
        return _given_axes(file, array, "ZYX" if is_volume else "Q" * (len(shape) - 2) + "YX")
    axes = "T" * (len(shape) > 3) + "Q" * (len(shape) - 4) + "YX" + ("T" if len(shape) == 3 and width > 4 else "C")
    notes.append(f"has no names for its axes. By their lengths they are {axes}; if not, name them with --axes.")
    return _given_axes(file, array, axes)


def _scale(array: Any) -> Scale:
    """From the attribute that Fiji's and ilastik's HDF5 plugins write: the size of a voxel along z, y and x."""
    x, y, z, *_ = (*map(micrometres, np.atleast_1d(array.attrs.get("element_size_um", ()))[::-1]), *[math.nan] * 3)
    return Scale(x, y, z)


def _nwb_scale(series: Any) -> Scale:
    rate = number(series["starting_time"].attrs.get("rate")) if "starting_time" in series else math.nan
    spacing = series.get("imaging_plane/grid_spacing")
    sizes = [] if spacing is None else [micrometres(size, _text(spacing.attrs.get("unit", "m"))) for size in spacing]
    y, x, z, *_ = *sizes, math.nan, math.nan, math.nan  # in the order of the array's axes
    return Scale(x, y, z, seconds(1 / rate if rate else 0))


@best_effort
def _nwb_acquisition(series: Any) -> Acquisition:
    plane = series.get("imaging_plane", {})
    emissions = [plane[path][()] for name in plane if (path := f"{name}/emission_lambda") in plane]
    return Acquisition(
        iso_date(_text(series.file["timestamps_reference_time"][()])),
        along(0, series["timestamps"][()]) if "timestamps" in series else math.nan,
        excitation=nanometres(plane["excitation_lambda"][()]) if "excitation_lambda" in plane else math.nan,
        emission=nanometres(emissions[0]) if len(emissions) == 1 else math.nan,
    )


def _unwritten_chunks(array: Any) -> int:
    if array.chunks is None:
        return int(not array.id.get_storage_size())
    grid = (math.ceil(size / step) for size, step in zip(array.shape, array.chunks, strict=True))
    return int(math.prod(grid) - array.id.get_num_chunks())


def _check_readable(file: SourceFile, document: Any, array: Any) -> None:
    if array.is_virtual or array.external or array.file != document:
        # HDF5 gives zeros for those that it cannot find, and a change in them would go unnoticed.
        raise InputError(f"{file} only points to pixels in other files. Open those.")
    properties = array.id.get_create_plist()
    for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{file} is compressed with HDF5's filter {code}, which h5py lacks: pip install hdf5plugin"
            )


def _image(file: SourceFile, array: Any, given: str | None, notes: list[str]) -> Image:
    nwb_axes = {3: "TYX", 4: "TYXZ"}.get(array.ndim) if _is_nwb_movie(array) else None
    if nwb_axes == "TYXZ" and _text(array.parent.attrs["neurodata_type"]) == "ImageSeries" and array.shape[-1] == 3:
        nwb_axes = "TYXC"
    axes = _given_axes(file, array, given) if given else nwb_axes or _labelled_axes(array)
    axes = axes or _axes_by_shape(file, array, notes)
    image = Image(
        deferred(_read_frames, file, array.name, axes),
        axes,
        array.shape,
        np.dtype(array.dtype.name),
        _scale(array),
        tuple(map(_text, np.atleast_1d(array.attrs.get("channel_names", ())))),
        files=(file._replace(version=f"{file.version}:{array.name}"),),  # another array of it is another stack
    )
    if _is_nwb_movie(array):
        return replace(image, scale=_nwb_scale(array.parent), acquisition=_nwb_acquisition(array.parent))
    return image


def read(file: SourceFile, choices: Choices) -> Contents:
    with _open(file) as document:
        notes: list[str] = []
        if (array := _chosen(file, document, choices.dataset, notes)) is None:
            return Contents([], ["holds no array of images. It is left out."])
        _check_readable(file, document, array)
        image = _image(file, array, choices.axes, notes)
        if missing := _unwritten_chunks(array):
            notes.append(f"has {missing:,} chunks that were never written, which read as its fill value.")
        if (array.attrs.get("conversion", 1), array.attrs.get("offset", 0)) != (1, 0):
            notes.append("has a conversion to other units, which is not applied. Its values are read as stored.")
        return Contents([image], notes)
