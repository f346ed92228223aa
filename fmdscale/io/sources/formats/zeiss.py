"""Zeiss's CZI, through pylibCZIrw."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree.ElementTree import fromstring

import numpy as np
from pylibCZIrw import czi

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import COLOURS, Contents, Image, Scale, deferred
from fmdscale.kernels.types import Array

# Blocks and views look elsewhere; rotations, illuminations and phases give other signals from one place.
_AXES = {"B": "P", "V": "P", "T": "T", "Z": "Z", "C": "C", "R": "C", "I": "C", "H": "C"}
_DTYPES = {"Gray8": "u1", "Gray16": "u2", "Gray32Float": "f4", "Bgr24": "u1", "Bgr48": "u2", "Bgr96Float": "f4"}


class _Area(NamedTuple):
    x: int
    y: int
    width: int
    height: int


Planes = set[tuple[int, ...]]


@contextmanager
def _open(file: SourceFile) -> Iterator[Any]:
    if file.local_path is None:
        raise InputError(f"{file}: the CZI library reads only files on a disk. Copy it to one.")
    with file.open(), czi.open_czi(file.local_path) as document:
        yield document


def _read_frames(file: SourceFile, scene: int | None, area: _Area, first: dict[str, int], indices: Array) -> Array:
    with _open(file) as document:
        frames = []
        for *steps, _, _, colour in indices.tolist():
            plane = {axis: start + step for (axis, start), step in zip(first.items(), steps, strict=True)}
            pixels = document.read(roi=tuple(area), plane=plane, scene=scene)
            frames.append(pixels[..., ::-1][..., colour])  # stored as blue, green, red
        return np.stack(frames)


def _stored_tiles(document: Any) -> tuple[dict[int | None, dict[_Area, Planes]], set[str]]:
    """The planes that each tile of each scene has at full resolution, and the codecs in use."""
    scenes: dict[int | None, dict[_Area, Planes]] = defaultdict(lambda: defaultdict(set))
    codecs = set()

    def note(index: int, block: Any) -> bool:
        at, place = block.coordinate.to_dict(), block.logicalRect
        if (place.w, place.h) == (block.physicalSize.w, block.physicalSize.h):
            scenes[at.get("S")][_Area(place.x, place.y, place.w, place.h)].add(tuple(at.get(a, 0) for a in _AXES))
            codecs.add(block.get_compression_mode().name)
        return True

    document.enumerate_subblocks(note)
    return scenes, codecs


def _overlap(a: _Area, b: _Area) -> bool:
    return a.x < b.x + b.width and b.x < a.x + a.width and a.y < b.y + b.height and b.y < a.y + a.height


def _fields(tiles: dict[_Area, Planes]) -> dict[_Area, Planes]:
    """Tiles that fill a rectangle exactly are one frame. Others stay apart, or the gaps would read as zeros."""
    x, y = min(tile.x for tile in tiles), min(tile.y for tile in tiles)
    whole = _Area(x, y, max(t.x + t.width for t in tiles) - x, max(t.y + t.height for t in tiles) - y)
    planes = next(iter(tiles.values()))
    if (
        sum(tile.width * tile.height for tile in tiles) == whole.width * whole.height
        and all(other == planes for other in tiles.values())
        and not any(_overlap(a, b) for a in tiles for b in tiles if a < b)
    ):
        return {whole: planes}
    return {tile: tiles[tile] for tile in sorted(tiles, key=lambda tile: (tile.y, tile.x))}


def _scale_and_names(xml: str) -> tuple[Scale, tuple[str, ...]]:
    root = fromstring(xml)
    x, y, z = (micrometres(root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{a}']/Value"), "m") for a in "XYZ")
    dimensions = "Metadata/Information/Image/Dimensions"
    interval = seconds(root.findtext(f"{dimensions}/T/Positions/Interval/Increment"))
    names = tuple(channel.get("Name", "") for channel in root.iterfind(f"{dimensions}/Channels/Channel"))
    return Scale(x, y, z, interval), names


def read(file: SourceFile) -> Contents:
    with _open(file) as document:
        scenes, codecs = _stored_tiles(document)
        kinds, (scale, names) = set(document.pixel_types.values()), _scale_and_names(document.raw_metadata)
    if len(kinds) != 1 or not kinds <= _DTYPES.keys() or not scenes:
        raise InputError(f"{file} has no frames of one pixel type at full resolution. Export it as OME-TIFF.")
    (kind,), contents = kinds, Contents([])
    if any("Jpg" in codec for codec in codecs):
        contents.notes.append("is compressed with JPEG XR. If that was lossy, its noise is not the detector's.")
    for scene in sorted(scenes, key=lambda scene: scene or 0):
        fields = _fields(scenes[scene])
        if len(fields) > 1:
            contents.notes.append("is a mosaic. Each tile is a field of view, and overlaps show the upper tile.")
        for area, planes in fields.items():
            first, last = np.min(list(planes), axis=0), np.max(list(planes), axis=0)
            sizes = (last - first + 1).tolist()
            if len(planes) < math.prod(sizes):
                raise ValueError(f"a scene has {len(planes)} of its {math.prod(sizes)} frames")
            prepare = deferred(_read_frames, file, scene, area, dict(zip(_AXES, first.tolist(), strict=True)))
            shape = (*sizes, area.height, area.width, 3 if kind.startswith("Bgr") else 1)
            axes = "".join(_AXES.values()) + "YXS"
            own_names = names[first[axes.index("C")] : last[axes.index("C")] + 1]
            contents.images.append(Image(prepare, axes, shape, np.dtype(_DTYPES[kind]), scale, own_names, COLOURS))
    return contents
