"""Zeiss's CZI: which subblocks make a frame, and which frames a field of view."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.lazy import Loader
from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, iso_date, seconds_between, stage_at
from fmdscale.io.sources.arranging import arranged
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats import czi_file
from fmdscale.io.sources.formats.czi_file import PIXEL_TYPES, CziFile, Subblock
from fmdscale.io.sources.formats.units import micrometres, nanometres, number, position, seconds
from fmdscale.io.sources.image import COLOURS, Contents, Image, Scale
from fmdscale.kernels.types import Array

# Blocks and views look elsewhere; rotations, illuminations and phases give other signals from one place.
_AXES = {"B": "P", "V": "P", "T": "T", "Z": "Z", "C": "C", "R": "C", "I": "C", "H": "C"}
_T, _C = map(list(_AXES).index, "TC")
_READABLE = {czi_file.UNCOMPRESSED, czi_file.LZW, czi_file.JPEG_XR, czi_file.ZSTD, czi_file.ZSTD_WITH_HEADER}
_DIMENSIONS = "Metadata/Information/Image/Dimensions"
_TAG = re.compile(rb"<(StageXPosition|StageYPosition|FocusPosition|AcquisitionTime)>([^<]*)<")
_MOST_TAGGED_CAPTURES = 2000  # of a file, whose subblocks are read for their time on opening


class _Area(NamedTuple):
    """A rectangle in the pixel coordinates of a mosaic."""

    y: int
    x: int
    height: int
    width: int


class _Tile(NamedTuple):
    """One plane of a subblock. Most subblocks have just one."""

    area: _Area
    block: Subblock
    inside: tuple[int, ...]


Plane = tuple[int, ...]  # indices along `_AXES`
Field = dict[Plane, list[_Tile]]  # the tiles that make up each frame of one field of view


def _tiles(block: Subblock) -> Iterator[tuple[Plane, _Tile]]:
    *outer, height, width = block.sizes.values()
    area = _Area(block.starts["Y"], block.starts["X"], height, width)
    for inside in itertools.product(*map(range, outer)):
        steps = dict(zip(block.sizes, inside, strict=False))
        yield tuple(block.starts.get(axis, 0) + steps.get(axis, 0) for axis in _AXES), _Tile(area, block, inside)


def _bounds(areas: Sequence[_Area]) -> _Area:
    y, x = min(area.y for area in areas), min(area.x for area in areas)
    return _Area(y, x, max(a.y + a.height for a in areas) - y, max(a.x + a.width for a in areas) - x)


def _overlap(a: _Area, b: _Area) -> bool:
    return a.x < b.x + b.width and b.x < a.x + a.width and a.y < b.y + b.height and b.y < a.y + a.height


def _fills_a_rectangle(areas: Sequence[_Area]) -> bool:
    whole = _bounds(areas)
    is_covered = sum(area.height * area.width for area in areas) == whole.height * whole.width
    return is_covered and not any(itertools.starmap(_overlap, itertools.combinations(areas, 2)))


def _fields(scene: Field) -> list[Field]:
    """Split a scene into fields of view: one if its tiles fill a rectangle exactly, and else one for each tile.

    The plane with the most tiles shows where they are. Those of other planes go with the nearest, since channels may
    be shifted against each other and a stage may follow a cell.
    """
    places = sorted(tile.area for tile in max(scene.values(), key=len))
    if all(sorted(tile.area for tile in tiles) == places for tiles in scene.values()) and _fills_a_rectangle(places):
        return [scene]
    fields: dict[tuple[_Area, int], Field] = defaultdict(dict)
    known = set(places)
    for plane, tiles in scene.items():
        for tile in tiles:
            alike = [] if tile.area in known else [place for place in places if place[2:] == tile.area[2:]]
            place = min(alike, key=partial(math.dist, tile.area), default=tile.area)
            layer = next(i for i in itertools.count() if plane not in fields[place, i])
            fields[place, layer][plane] = [tile]
    return [fields[key] for key in sorted(fields)]


def _read_frames(file: SourceFile, wanted: list[tuple[list[_Tile], int]], frame: tuple[int, int], dtype: str) -> Array:
    frames, decoded = np.empty((len(wanted), *frame), dtype), None
    with file.open() as handle:
        document = CziFile(handle, file.size)
        for target, (tiles, colour) in zip(frames, wanted, strict=True):
            top, left, _, _ = _bounds([tile.area for tile in tiles])
            for (y, x, height, width), block, inside in tiles:
                if block != decoded:
                    pixels, decoded = document.pixels(block), block
                target[y - top : y - top + height, x - left : x - left + width] = pixels[inside][..., colour]
    return frames


def _prepare(file: SourceFile, frames: list[list[_Tile]], frame: tuple[int, int], dtype: str, indices: Array) -> Loader:
    return partial(_read_frames, file, [(frames[row[0]], row[-1]) for row in indices.tolist()], frame, dtype)


def _scale(root: Element) -> Scale:
    x, y, z = (micrometres(root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{a}']/Value"), "m") for a in "XYZ")
    return Scale(x, y, z, seconds(root.findtext(f"{_DIMENSIONS}/T/Positions/Interval/Increment")))


class _Metadata:
    """What the XML, the time stamps and the tags of subblocks say about the frames of a file."""

    def __init__(self, document: CziFile, fields: Sequence[Field]) -> None:
        self.document, self.root, self.stamps = document, fromstring(document.xml()), document.time_stamps()
        self.scale, self.channels = _scale(self.root), self.root.findall(f"{_DIMENSIONS}/Channels/Channel")
        self.captures_tagged = max(_MOST_TAGGED_CAPTURES // len(fields), 1)
        firsts = [self._tags(field[min(field)][0]) for field in fields]
        self.date = iso_date(self.root.findtext("Metadata/Information/Image/AcquisitionDateAndTime"))
        self.date = self.date or iso_date(firsts[0].get("AcquisitionTime"))
        # The tags of some files repeat or lack positions. Then the tiles' places in the mosaic give them.
        stages = np.array([[position(tags.get(f"Stage{axis}Position")) for axis in "XY"] for tags in firsts])
        self.has_stage = len(fields) == 1 or (
            np.isfinite(stages).all() and len(np.unique(stages, axis=0)) == len(fields)
        )
        self.origin = self._origin([field[min(field)] for field in fields])

    def _in_mosaic(self, tiles: list[_Tile]) -> tuple[float, float]:
        """The centre of some tiles, in micrometres."""
        area = _bounds([tile.area for tile in tiles])
        return (area.x + area.width / 2) * self.scale.x, (area.y + area.height / 2) * self.scale.y

    def _origin(self, frames: Sequence[list[_Tile]]) -> Array:
        """Where the mosaic's corner lies on the stage, by the centre of the first scene. Zero if that is not given."""
        scene = frames[0][0].block.starts.get("S", 0)
        text = self.root.findtext(f"{_DIMENSIONS}/S/Scenes/Scene[@Index='{scene}']/CenterPosition", "")
        own = [tile for tiles in frames for tile in tiles if tile.block.starts.get("S", 0) == scene]
        x, _, y = text.partition(",")
        return np.nan_to_num(np.subtract([position(x), position(y)], self._in_mosaic(own)))

    def _tags(self, tile: _Tile) -> dict[str, str]:
        return {name.decode(): text.decode() for name, text in _TAG.findall(self.document.tags(tile.block))}

    def _stage(self, tiles: list[_Tile]) -> tuple[float, float, float]:
        tags = [self._tags(tile) for tile in tiles]
        x, y, z = (
            float(np.mean([position(own.get(name)) for own in tags]))
            for name in ("StageXPosition", "StageYPosition", "FocusPosition")
        )
        if not self.has_stage:
            x, y = np.add(self.origin, self._in_mosaic(tiles)).tolist()
        return x, y, z

    def _times(self, field: Field) -> Array:
        """Each frame's time. Subblocks' tags come first, since the file's stamps do not tell positions apart."""
        firsts = {plane[_T]: field[plane][0] for plane in sorted(field, reverse=True)}
        times = {}
        if len(firsts) <= self.captures_tagged or not len(self.stamps):
            tagged = {t: self._tags(firsts[t]) for t in sorted(firsts)[: self.captures_tagged]}
            times = {t: seconds_between(self.date, iso_date(tags.get("AcquisitionTime"))) for t, tags in tagged.items()}
        if len(self.stamps) and (len(set(filter(math.isfinite, times.values()))) < len(firsts)):
            times = dict(enumerate((self.stamps - self.stamps[0]).tolist()))
        return along(0, (times.get(plane[_T], math.nan) for plane in field))

    def _colour(self, index: int, channel: Element) -> str:
        shown = self.root.findall("Metadata/DisplaySetting/Channels/Channel")
        text = channel.findtext("Color") or (shown[index].findtext("Color") if index < len(shown) else "") or ""
        return f"#{text[-6:].upper()}" if re.fullmatch("#([0-9a-fA-F]{2}){3,4}", text) else ""

    @best_effort
    def of(self, field: Field) -> Acquisition:
        objective = next(self.root.iterfind("Metadata/Information/Instrument/Objectives/Objective"), Element("none"))
        numbers = np.clip([plane[_C] for plane in field], 0, len(self.channels))
        channels = [*self.channels, Element("none")]

        def by_channel(name: str, convert: Any, unit: str) -> Any:
            return along(0, (convert(channel.findtext(name), unit) for channel in channels))[numbers]

        return Acquisition(
            self.date,
            self._times(field),
            **stage_at(self._stage(field[min(field)])),
            exposure=by_channel("ExposureTime", seconds, "ns"),
            objective=objective.get("Name") or objective.findtext("Manufacturer/Model") or "",
            magnification=number(objective.findtext("NominalMagnification")),
            numerical_aperture=number(objective.findtext("LensNA")),
            colour=along(0, itertools.starmap(self._colour, enumerate(channels)))[numbers],
            excitation=by_channel("ExcitationWavelength", nanometres, "nm"),
            emission=by_channel("EmissionWavelength", nanometres, "nm"),
        )


def _images(file: SourceFile, field: Field, metadata: _Metadata) -> Contents:
    """The images of one field of view: one, unless its channels differ in planes or pixel type."""
    contents, kinds = Contents([]), defaultdict[int, Field](dict)
    for plane in sorted(field):
        kinds[field[plane][0].block.pixel_type][plane] = field[plane]
    names = [channel.get("Name", "") for channel in metadata.channels]
    if len(kinds) > 1 and not (names and all(names)):
        names = list(map(str, range(max(plane[_C] for plane in field) + 1)))
    for pixel_type, own in kinds.items():
        (dtype, samples), frames = PIXEL_TYPES[pixel_type], list(own.values())
        frame = _bounds([tile.area for tile in frames[0]])[2:]
        image = Image(
            partial(_prepare, file, frames, frame, dtype),
            "QYXS",
            (len(frames), *frame, min(samples, 3)),
            np.dtype(dtype),
            metadata.scale,
            tuple(names),
            COLOURS,
            acquisition=metadata.of(own),
        )
        contents.add(arranged(image, "".join(_AXES.values()), list(own)))
    if len(kinds) > 1:
        contents.images = [replace(image, part=i, lacks_channels=True) for i, image in enumerate(contents.images)]
    if len({tiles[0].area[:2] for tiles in field.values() if len(tiles) == 1}) > 1:
        contents.notes.append(
            "has channels or time points that lie a little apart. They are read as stored, unshifted."
        )
    return contents


def _scenes(file: SourceFile, blocks: Sequence[Subblock]) -> list[Field]:
    if not blocks or any(block.pixel_type not in PIXEL_TYPES for block in blocks):
        raise InputError(f"{file} has no frames of intensities at full resolution. Export it as OME-TIFF.")
    if any(block.compression not in _READABLE for block in blocks):
        raise InputError(f"{file} is compressed with JPEG or a camera's own codec. Save it again without compression.")
    scenes: dict[int, Field] = defaultdict(lambda: defaultdict(list))
    for block in blocks:
        for plane, tile in _tiles(block):
            scenes[block.starts.get("S", 0)][plane].append(tile)
    return [scenes[index] for index in sorted(scenes)]


def read(file: SourceFile) -> Contents:
    contents = Contents([])
    with file.open() as handle:
        document = CziFile(handle, file.size)
        blocks = [block for block in document.subblocks() if not block.is_reduced]
        scenes = [_fields(scene) for scene in _scenes(file, blocks)]
        fields = [field for scene in scenes for field in scene]
        metadata = _Metadata(document, fields)
        for field in fields:
            contents.add(_images(file, field, metadata))
    if any(block.compression == czi_file.JPEG_XR for block in blocks):
        contents.notes.append("is compressed with JPEG XR. If that was lossy, its noise is not the detector's.")
    if len(fields) > len(scenes):
        contents.notes.append("is a mosaic. Each tile is a field of view.")
    return contents
