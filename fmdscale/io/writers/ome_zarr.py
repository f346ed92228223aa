"""Encoding one image as OME-Zarr 0.5 or 0.4. Nothing is stored here: the caller gets each file's path and bytes."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc
from zarr.storage import MemoryStore

from fmdscale.io.archive.chunks import encode_index, pack, zarr_codecs
from fmdscale.io.lazy import fill_value
from fmdscale.io.writers.colours import display_colours
from fmdscale.io.writers.image_info import (
    ACQUISITION_KEY,
    RECORD_KEY,
    Channel,
    ImageInfo,
    Record,
    Setup,
    without_blanks,
)
from fmdscale.io.writers.ome_xml import Described
from fmdscale.kernels.types import Array

_TILE = 1024
_SMALLEST_LEVEL = 256
_BLOSC = Blosc("zstd", 1, Blosc.SHUFFLE)  # which every reader of version 0.4 has

Files = dict[str, bytes]


def _json(content: Any) -> bytes:
    return json.dumps(content, allow_nan=False).encode()


@dataclass(frozen=True)
class Version:
    """A version of OME-Zarr. 0.5 uses Zarr 3, with shards and checksums, and 0.4 uses Zarr 2, which has neither."""

    number: str = "0.5"

    @property
    def is_sharded(self) -> bool:
        return self.number != "0.4"

    @property
    def documents(self) -> list[str]:
        """The metadata files of a group. Readers recognise the group by the last, so it is written last."""
        return ["zarr.json"] if self.is_sharded else [".zattrs", ".zgroup"]

    def group(self, path: str, ome: dict[str, Any], **others: Any) -> Files:
        """The metadata files of a group, with OME's attributes and any others. ``path`` is empty or ends in "/"."""
        if self.is_sharded:
            attributes = {"ome": {"version": self.number, **ome}, **others} if ome else {}
            return {f"{path}zarr.json": _json({"zarr_format": 3, "node_type": "group", "attributes": attributes})}
        # Before 0.5, each part of the metadata states the version.
        marked: dict[str, Any] = {
            key: ome[key] | {"version": self.number} for key in ("plate", "well", "omero") if key in ome
        }
        if "multiscales" in ome:
            marked["multiscales"] = [one | {"version": self.number} for one in ome["multiscales"]]
        return {f"{path}.zattrs": _json(ome | marked | others), f"{path}.zgroup": _json({"zarr_format": 2})}

    def described(self, path: str, document: bytes) -> Described:
        """Read back the description of a stored image, from the first of its `documents`."""
        content = json.loads(document)
        own = (content["attributes"] if self.is_sharded else content)[ACQUISITION_KEY]
        info = own["image"] | {"dtype": np.dtype(own["image"]["dtype"]), "record": {}}
        info |= {"setup": Setup(**own["setup"]), "details": tuple(Channel(**one) for one in own["channels"])}
        return Described(path, ImageInfo(**info), own["captures"], info["dtype"])


def _shrunk(frames: Array, frame: tuple[int, int]) -> Array:
    """Means of 2x2 pixels. An odd row or column is dropped, so that the scale is exactly two."""
    rows, columns = (min(size, 2) for size in frames.shape[-2:])
    total = np.zeros((*frames.shape[:-2], *frame), np.promote_types(frames.dtype, np.float32))
    with np.errstate(invalid="ignore"):  # infinities of both signs
        for y, x in np.ndindex(rows, columns):
            total += frames[..., y : frame[0] * rows : rows, x : frame[1] * columns : columns] / (rows * columns)
    return np.asarray((total if frames.dtype.kind == "f" else np.rint(total)).astype(frames.dtype))


def _tiling(frame: tuple[int, int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How many tiles there are down and across, and their size."""
    counts = tuple(math.ceil(size / _TILE) for size in frame)
    return counts, tuple(math.ceil(size / count) for size, count in zip(frame, counts, strict=True))


@dataclass(frozen=True)
class Pyramid:
    """An image at several resolutions. Each block of frames is one shard on each level, so no tasks share a file."""

    image: ImageInfo
    block: tuple[int, int]  # captures and planes
    version: Version

    def levels(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """Each level's frame size, and its downsampling factors along y and x."""
        (height, width), (rows, columns) = self.image.frame, (1, 1)
        yield (height, width), (rows, columns)
        while max(height, width) > _SMALLEST_LEVEL:
            rows, columns = rows * min(height, 2), columns * min(width, 2)
            height, width = max(height // 2, 1), max(width // 2, 1)
            yield (height, width), (rows, columns)

    def _on_axes(self, *tczyx: Any) -> tuple[Any, ...]:
        return tuple(value for axis, value in zip("TCZYX", tczyx, strict=True) if axis in self.image.axes + "YX")

    def _array_document(self, frame: tuple[int, int], captures: int) -> tuple[str, bytes]:
        image, (counts, tile) = self.image, _tiling(frame)
        files: dict[str, Any] = {}
        layout: dict[str, Any]
        if self.version.is_sharded:
            shards = self._on_axes(self.block[0], 1, self.block[1], tile[0] * counts[0], tile[1] * counts[1])
            layout = {
                "shards": shards,
                "compressors": zarr_codecs(image.dtype),
                "dimension_names": self._on_axes(*"tczyx"),
            }
        else:
            layout = {"zarr_format": 2, "compressors": _BLOSC, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
        zarr.create_array(
            MemoryStore(files),
            shape=self._on_axes(captures, len(image.channels), image.planes, *frame),
            dtype=image.dtype.newbyteorder("<"),
            chunks=self._on_axes(1, 1, 1, *tile),
            fill_value=fill_value(image.dtype),
            **layout,
        )
        name = "zarr.json" if self.version.is_sharded else ".zarray"
        return name, bytes(files[name].to_bytes())

    def _files(self, frames: Array, capture: int, channel: int, plane: int) -> Iterator[tuple[str, bytes]]:
        """One level of a block: its shard, or each of its chunks."""
        (rows, columns), (height, width) = _tiling(frames.shape[2:])
        if any(overhang := (rows * height - frames.shape[2], columns * width - frames.shape[3])):
            frames = np.pad(frames, [(0, size) for size in (0, 0, *overhang)], constant_values=fill_value(frames.dtype))
        tiled = frames.reshape(*frames.shape[:2], rows, height, columns, width).swapaxes(3, 4)
        tiles = {at: tiled[at] for at in np.ndindex(tiled.shape[:4])}
        if self.version.is_sharded:
            parts, index = pack(tiles, (*self.block, rows, columns))
            key = self._on_axes(capture // self.block[0], channel, plane // self.block[1], 0, 0)
            yield "/".join(map(str, ("c", *key))), b"".join([*parts, *encode_index(index)])
            return
        for (t, z, y, x), tile in tiles.items():
            pixels = np.ascontiguousarray(tile, self.image.dtype.newbyteorder("<"))
            yield "/".join(map(str, self._on_axes(capture + t, channel, plane + z, y, x))), bytes(_BLOSC.encode(pixels))

    def shards(self, frames: Array, capture: int, channel: int, plane: int) -> Iterator[tuple[str, bytes]]:
        """The files of one block ``(capture, plane, y, x)`` that begins at this place, on every level."""
        for level, (frame, _) in enumerate(self.levels()):
            frames = _shrunk(frames, frame) if level else frames
            yield from ((f"{level}/{key}", content) for key, content in self._files(frames, capture, channel, plane))

    def multiscale(self, folder: str = "") -> dict[str, Any]:
        """The image's entry in ``multiscales``: its axes, and each level's path, scale and stage position."""
        image = self.image
        steps = image.frame_interval, None, image.z_step, image.pixel_height, image.pixel_width
        kinds = [("time", "second"), ("channel", None), *[("space", "micrometer")] * 3]
        axes = [
            without_blanks({"name": name, "type": kind, "unit": unit if step else None})
            for name, (kind, unit), step in zip("tczyx", kinds, steps, strict=True)
        ]
        unit = np.array([step or 1.0 for step in steps])
        stage = None, None, image.setup.depth_at(0), image.setup.stage_y, image.setup.stage_x
        origin = np.array([(place or 0.0) if step else 0.0 for place, step in zip(stage, steps, strict=True)])
        datasets = []
        for level, (_, factors) in enumerate(self.levels()):
            scale = unit * (1, 1, 1, *factors)
            transformations = [
                {"type": "scale", "scale": self._on_axes(*scale)},
                {"type": "translation", "translation": self._on_axes(*origin + (scale - unit) / 2)},  # of centres
            ]
            datasets.append({"path": f"{folder}{level}", "coordinateTransformations": transformations})
        return {"name": image.name, "axes": self._on_axes(*axes), "datasets": datasets, "type": "mean"}

    def documents(self, captures: int, windows: Sequence[tuple[float, float]], record: Record) -> Files:
        """The metadata files of the levels, and last of the image. ``windows`` are the channels' ranges of values."""
        image, documents = self.image, {}
        for level, (frame, _) in enumerate(self.levels()):
            name, content = self._array_document(frame, captures)
            documents[f"{level}/{name}"] = content
        channels = [
            without_blanks({"label": channel.name})
            | {"color": colour, "active": True, "window": {"min": low, "max": high, "start": low, "end": high}}
            for channel, colour, (low, high) in zip(
                image.details, display_colours(list(image.details)), windows, strict=True
            )
        ]
        plain = {key: value for key, value in vars(image).items() if key not in ("record", "setup", "details")}
        acquisition = {
            "image": plain | {"dtype": image.dtype.name},
            "captures": captures,
            "setup": image.setup._asdict(),
            "channels": [channel._asdict() for channel in image.details],
        }
        ome = {"multiscales": [self.multiscale()], "omero": {"channels": channels}}
        return documents | self.version.group("", ome, **{RECORD_KEY: record, ACQUISITION_KEY: acquisition})
