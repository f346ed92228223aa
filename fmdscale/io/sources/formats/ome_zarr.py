"""OME-Zarr images, plates and collections, versions 0.1 to 0.6. Only the full resolution is read."""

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
from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, stage_at
from fmdscale.io.sources.file import READING_THREADS, SourceFile, reading, unknown_version
from fmdscale.io.sources.formats.own_record import recipe_in
from fmdscale.io.sources.formats.units import micrometres, number, position, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, deferred, frames_in_box
from fmdscale.io.sources.naming import natural_order
from fmdscale.io.storage.location import FileInfo, Location
from fmdscale.io.storage.zarr_stores import store_of
from fmdscale.io.writers.image_info import ACQUISITION_KEY, RECORD_KEY, Channel, Setup
from fmdscale.kernels.types import Array
from fmdscale.lineage import digest

_AXES_BY_TYPE = {"time": "T", "channel": "C"}
_MOST_CHUNKS_ASKED_FOR = 4096
_DEEPEST_IMAGE = 3  # levels below the root of a store


def _document(file: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read() or "{}"))
    except (FileNotFoundError, AccessDenied):  # a bucket that may not be listed denies access to a missing key
        return {}


def _attributes(group: Location) -> dict[str, Any]:
    if document := _document(group / "zarr.json"):
        attributes = document.get("attributes", {})
        own = {key: attributes[key] for key in attributes.keys() & {ACQUISITION_KEY, RECORD_KEY}}
        return dict(attributes.get("ome", attributes)) | own
    return _document(group / ".zattrs")


def _series_paths(group: Location) -> Iterator[str]:
    """The paths of a bioformats2raw collection's images: as listed, or else numbered from 0."""
    numbered = itertools.takewhile(lambda path: _attributes(group / path), map(str, itertools.count()))
    return iter(_attributes(group / "OME").get("series") or numbered)


def _images_in(group: Location, well: str = "") -> Iterator[tuple[Location, dict[str, Any], str]]:
    attributes = _attributes(group)
    if "multiscales" in attributes:
        yield group, attributes, well
        return
    if "plate" in attributes:
        paths = [entry["path"] for entry in attributes["plate"]["wells"]]
        # Where rows are numbers too, 1/11 and 11/1 must not both become well 111.
        joint = "" if len({path.replace("/", "") for path in paths}) == len(paths) else "-"
        children = [(path, path.replace("/", joint)) for path in paths]
    elif "well" in attributes:
        children = [(entry["path"], well) for entry in attributes["well"]["images"]]
    else:
        children = [(path, "") for path in _series_paths(group)] if "bioformats2raw.layout" in attributes else []
    for path, name in children:
        if not (found := list(_images_in(group / path, name))):
            raise ValueError(f"its part {group / path} is missing")
        yield from found


def _images_below(group: Location, depth: int) -> list[tuple[Location, dict[str, Any], str]]:
    """The images of a group, or else those in the plain groups that it holds, as Fiji's export has them."""
    if group.is_file():
        return []
    if (images := list(_images_in(group))) or not depth or _is_array(group):
        return images
    names = [name for name in group.entries() if not name.startswith(".") and name not in ("labels", "zarr.json")]
    return [image for name in sorted(names, key=natural_order) for image in _images_below(group / name, depth - 1)]


def _is_array(node: Location) -> bool:
    return bool(_document(node / ".zarray")) or "shape" in _document(node / "zarr.json")


def _read_frames(location: Location, axes: str, indices: Array) -> Array:
    with reading(location):
        return frames_in_box(zarr.open_array(store_of(location), mode="r").__getitem__, axes, indices)


def _axes(multiscale: dict[str, Any]) -> list[dict[str, Any]]:
    axes = multiscale.get("coordinateSystems", [multiscale])[0].get("axes", "tczyx")  # the first is for version 0.6
    return [{"name": axis} if isinstance(axis, str) else axis for axis in axes]


def _transformations(owner: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of a level or of a whole pyramid, with the sequences of version 0.6 spelled out."""
    return [
        step for entry in owner.get("coordinateTransformations", ()) for step in entry.get("transformations", [entry])
    ]


def _letter(axis: dict[str, Any]) -> str:
    name = axis["name"].upper()
    return name if name in tuple("TCZYX") else _AXES_BY_TYPE.get(axis.get("type", ""), "C")


def _scale(multiscale: dict[str, Any], letters: str) -> Scale:
    steps = _transformations(multiscale["datasets"][0]) + _transformations(multiscale)
    sizes = np.prod([np.ones(len(letters)), *(step["scale"] for step in steps if "scale" in step)], axis=0)
    given = {
        letter: (size, axis.get("unit")) for letter, size, axis in zip(letters, sizes, _axes(multiscale), strict=True)
    }
    x, y, z = (micrometres(*given.get(letter, (0,))) for letter in "XYZ")
    return Scale(x, y, z, seconds(*given.get("T", (0,))))


def _as_recorded(setup: Setup, channels: Sequence[Channel], letters: str) -> Acquisition:
    """The metadata from fmdscale's own attribute, which holds what OME-Zarr has no place for."""

    def over(axes: str, values: Any, dtype: Any = float) -> Any:
        """An array over some of T, C and Z, as one over the image's first axes."""
        array = np.array(values, dtype)
        sizes = dict(zip(axes, array.shape, strict=True))
        return array.reshape([sizes.get(letter, 1) for letter in letters[:-1]])

    shape = max((np.shape(np.array(one.times, float)) for one in channels), key=len)
    times = np.array([one.times or np.full(shape, np.nan) for one in channels], float)
    light = {
        name: over("C", [getattr(one, name) for one in channels]) for name in ("exposure", "excitation", "emission")
    }
    return Acquisition(
        setup.date,
        over("TCZ", np.moveaxis(times, -1, 0)) if times.size else math.nan,
        number(setup.stage_x),
        number(setup.stage_y),
        over("Z", setup.stage_z) if setup.stage_z else math.nan,
        objective=setup.objective,
        magnification=number(setup.magnification),
        numerical_aperture=number(setup.numerical_aperture),
        colour=over("C", [one.colour for one in channels], object),
        **light,
    )


@best_effort
def _acquisition(attributes: dict[str, Any], multiscale: dict[str, Any], letters: str) -> Acquisition:
    """An image's metadata. Without our own attribute, its translation is the stage position."""
    if own := attributes.get(ACQUISITION_KEY):
        return _as_recorded(Setup(**own["setup"]), [Channel(**one) for one in own["channels"]], letters)
    steps = _transformations(multiscale["datasets"][0])
    shifts = next((step["translation"] for step in steps if "translation" in step), [None] * len(letters))
    shifts = shifts if any(shifts) else [None] * len(letters)  # most writers give zeros for what they do not know
    units = [axis.get("unit") for axis in _axes(multiscale)]
    stage = {letter: position(shift, unit) for letter, shift, unit in zip(letters, shifts, units, strict=True)}
    colours = [str(channel.get("color", "")) for channel in attributes.get("omero", {}).get("channels", ())]
    colours = [f"#{colour.upper()}" if re.fullmatch("[0-9a-fA-F]{6}", colour) else "" for colour in colours] or [""]
    colour = along(letters.index("C"), colours) if "C" in letters else colours[0]
    return Acquisition(**stage_at(stage.get(axis, math.nan) for axis in "XYZ"), colour=colour)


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
    """The chunks that exist. Storage that cannot be listed is asked for each, unless they are too many (None)."""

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
    """A version that changes with any chunk of an array, and the number of chunks that are not stored."""
    grid = [math.ceil(size / step) for size, step in zip(array.shape, array.shards or array.chunks, strict=True)]
    if (chunks := _stored_chunks(location, array, grid)) is None:
        return unknown_version(), 0
    fingerprints = {name: info.fingerprint for name, info in chunks.items()}
    version = str(digest([array.metadata.to_dict(), fingerprints])) if all(fingerprints.values()) else unknown_version()
    return version, max(math.prod(grid) - len(chunks), 0)


def _pyramids(store: Location) -> Iterator[tuple[Location, dict[str, Any], dict[str, Any], str]]:
    """Each image's group, that group's attributes, its entry in their ``multiscales``, and its well.

    bioio lists a group's scenes as further entries. Others only downsample the same array in another way.
    """
    for group, attributes, well in _images_below(store, _DEEPEST_IMAGE):
        listed = set[str]()
        for multiscale in attributes["multiscales"]:
            if multiscale["datasets"][0]["path"] not in listed:
                yield group, attributes, multiscale, well
            listed.update(level["path"] for level in multiscale["datasets"])


def read(store: SourceFile) -> Contents:
    contents, gaps = Contents([]), 0
    for group, attributes, multiscale, well in _pyramids(store.location):
        is_first = multiscale is attributes["multiscales"][0]
        location, letters = group / multiscale["datasets"][0]["path"], "".join(map(_letter, _axes(multiscale)))
        array = zarr.open_array(store_of(location), mode="r")
        if len(letters) != array.ndim or any(letters.count(letter) != 1 for letter in "YX"):
            raise ValueError(f"the axes of {location} do not describe frames of y and x")
        version, missing = _version_and_gaps(location, array)
        gaps += missing
        described = {key: value for key, value in attributes.items() if key != RECORD_KEY}
        image = Image(
            deferred(_read_frames, location, letters),
            letters,
            array.shape,
            np.dtype("u1" if array.dtype == bool else array.dtype.name),
            _scale(multiscale, letters),
            tuple(str(channel.get("label", "")) for channel in attributes.get("omero", {}).get("channels", ())),
            well=well,
            name=group.name if well and is_first else "",
            files=(store._replace(version=f"{version}:{digest(described)}"),),
            acquisition=_acquisition(attributes, multiscale, letters),
            recipe=recipe_in(attributes.get(RECORD_KEY)),
        )
        contents.images.append(image)
    if gaps:
        contents.notes.append(
            f"lacks {gaps} of its chunks, which read as its fill value. Unless they are blank, the copy is incomplete."
        )
    if not contents.images:
        contents.notes.append(
            "is a Zarr store without OME metadata, and is left out. In Python, open its array and give axes=."
        )
    return contents
