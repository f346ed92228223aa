"""OME-Zarr images, plates and collections, versions 0.1 to 0.5. Only the full resolution is read."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zarr

from fmdscale.errors import AccessDenied, InputError
from fmdscale.io.sources.file import READING_THREADS, SourceFile, reading, unknown_version
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, deferred
from fmdscale.io.storage.location import FileInfo, Location
from fmdscale.io.storage.zarr_stores import store_of
from fmdscale.kernels.types import Array
from fmdscale.lineage import digest

_AXES_BY_TYPE = {"time": "T", "channel": "C"}
_MOST_CHUNKS_ASKED_FOR = 4096


def _document(file: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read() or "{}"))
    except (FileNotFoundError, AccessDenied):  # a bucket that may not be listed denies access to a missing key
        return {}


def _attributes(group: Location) -> dict[str, Any]:
    if document := _document(group / "zarr.json"):
        attributes = document.get("attributes", {})
        return dict(attributes.get("ome", attributes))
    return _document(group / ".zattrs")


def _series_paths(group: Location) -> Iterator[str]:
    """Of a collection in bioformats2raw's layout: as listed, or else numbered from 0."""
    numbered = itertools.takewhile(lambda path: _attributes(group / path), map(str, itertools.count()))
    return iter(_attributes(group / "OME").get("series") or numbered)


def _images_in(group: Location, well: str = "") -> Iterator[tuple[Location, dict[str, Any], str]]:
    attributes = _attributes(group)
    if "multiscales" in attributes:
        yield group, attributes, well
        return
    if "plate" in attributes:
        children = [(entry["path"], entry["path"].replace("/", "")) for entry in attributes["plate"]["wells"]]
    elif "well" in attributes:
        children = [(entry["path"], well) for entry in attributes["well"]["images"]]
    else:
        children = [(path, "") for path in _series_paths(group)] if "bioformats2raw.layout" in attributes else []
    for path, name in children:
        if not (found := list(_images_in(group / path, name))):
            raise ValueError(f"its part {group / path} is missing")
        yield from found


def _read_frames(location: Location, axes: str, indices: Array) -> Array:
    """As one box, so that a chunk of many frames is decoded once."""
    others = [i for i, axis in enumerate(axes) if axis not in "YX"]
    first, last = indices.min(axis=0), indices.max(axis=0)
    box = tuple(slice(first[i], last[i] + 1) if i in others else slice(None) for i in range(len(axes)))
    with reading(location):
        pixels = np.asarray(zarr.open_array(store_of(location), mode="r")[box])
    pixels = pixels.transpose(*others, axes.index("Y"), axes.index("X"))[None]
    return np.asarray(pixels[np.zeros(len(indices), int), *(indices - first).T[others]])


def _axes(multiscale: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]


def _letter(axis: dict[str, Any]) -> str:
    name = axis["name"].upper()
    return name if name in tuple("TCZYX") else _AXES_BY_TYPE.get(axis.get("type", ""), "C")


def _scale(multiscale: dict[str, Any], letters: str) -> Scale:
    steps = [
        step for owner in (multiscale["datasets"][0], multiscale) for step in owner.get("coordinateTransformations", ())
    ]
    sizes = np.prod([np.ones(len(letters)), *(step["scale"] for step in steps if "scale" in step)], axis=0)
    given = {
        letter: (size, axis.get("unit")) for letter, size, axis in zip(letters, sizes, _axes(multiscale), strict=True)
    }
    x, y, z = (micrometres(*given.get(letter, (0,))) for letter in "XYZ")
    return Scale(x, y, z, seconds(*given.get("T", (0,))))


def _listed_chunks(location: Location, array: Any) -> dict[str, FileInfo]:
    files, first_key = location.files(), array.metadata.encode_chunk_key((0,) * array.ndim)
    zeroed = {name: re.sub("[0-9]+", "0", name) for name in files}
    chunks = {name: info for name, info in files.items() if zeroed[name] == first_key}
    if not chunks and first_key.replace(".", "/") in zeroed.values():
        raise InputError(
            f'{location} has its chunks in folders, where Zarr would not find them. Set "dimension_separator" to "/" '
            "in its .zarray."
        )
    return chunks


def _stored_chunks(location: Location, array: Any, grid: Sequence[int]) -> dict[str, FileInfo] | None:
    """Where the storage cannot be listed, each chunk is asked for. None if they are too many for that."""

    def stat(key: str) -> FileInfo | None:
        try:
            return (location / key).stat()
        except (FileNotFoundError, AccessDenied):
            return None

    if location.can_list:
        with contextlib.suppress(AccessDenied):
            return _listed_chunks(location, array)
    if math.prod(grid) > _MOST_CHUNKS_ASKED_FOR:
        return None
    keys = [array.metadata.encode_chunk_key(index) for index in np.ndindex(*grid)]
    with ThreadPoolExecutor(READING_THREADS) as pool:
        return {key: info for key, info in zip(keys, pool.map(stat, keys), strict=True) if info}


def _version_and_gaps(location: Location, array: Any) -> tuple[str, int]:
    """What changes with any chunk, and how many chunks are not stored."""
    grid = [math.ceil(size / step) for size, step in zip(array.shape, array.shards or array.chunks, strict=True)]
    if (chunks := _stored_chunks(location, array, grid)) is None:
        return unknown_version(), 0
    fingerprints = {name: info.fingerprint for name, info in chunks.items()}
    version = str(digest([array.metadata.to_dict(), fingerprints])) if all(fingerprints.values()) else unknown_version()
    return version, max(math.prod(grid) - len(chunks), 0)


def read(store: SourceFile) -> Contents:
    contents, gaps = Contents([]), 0
    for group, attributes, well in _images_in(store.location):
        multiscale = attributes["multiscales"][0]
        location, letters = group / multiscale["datasets"][0]["path"], "".join(map(_letter, _axes(multiscale)))
        array = zarr.open_array(store_of(location), mode="r")
        if len(letters) != array.ndim or any(letters.count(letter) != 1 for letter in "YX"):
            raise ValueError(f"the axes of {location} do not describe frames of y and x")
        version, missing = _version_and_gaps(location, array)
        gaps += missing
        image = Image(
            deferred(_read_frames, location, letters),
            letters,
            array.shape,
            np.dtype("u1" if array.dtype == bool else array.dtype.name),
            _scale(multiscale, letters),
            tuple(str(channel.get("label", "")) for channel in attributes.get("omero", {}).get("channels", ())),
            well=well,
            name=group.name if well else "",
            files=(store._replace(version=f"{version}:{digest(attributes)}"),),
        )
        contents.images.append(image)
    if gaps:
        contents.notes.append(
            f"lacks {gaps} of its chunks, which read as its fill value. Unless they are blank, the copy is incomplete."
        )
    if not contents.images:
        contents.notes.append("is a Zarr store without OME metadata. It is left out.")
    return contents
