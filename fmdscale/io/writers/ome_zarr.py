"""OME-Zarr 0.5. Pixels and metadata are encoded apart, as files by their paths, for the caller to store."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore

from fmdscale.io.archive.chunks import encode_index, pack, zarr_codecs
from fmdscale.io.lazy import fill_value
from fmdscale.io.writers.image_info import RECORD_KEY, ImageInfo, Record, without_blanks
from fmdscale.kernels.types import Array

DOCUMENT = "zarr.json"
SERIES_GROUP = "OME"

_TILE = 1024
_SMALLEST_LEVEL = 256
_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")

Files = dict[str, bytes]


def _group(ome: dict[str, Any], **attributes: Any) -> bytes:
    attributes = {"ome": {"version": "0.5", **ome}, **attributes}
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, allow_nan=False).encode()


def collection_documents(images: Sequence[str]) -> Files:
    """The bioformats2raw layout, in which readers find several images. The root comes last."""
    return {f"{SERIES_GROUP}/{DOCUMENT}": _group({"series": images}), DOCUMENT: _group({"bioformats2raw.layout": 3})}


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
    """One image. Each block of frames is one shard on each level, so no two tasks share a file."""

    image: ImageInfo
    block: tuple[int, int]  # captures and planes

    def levels(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """Each one's frame, and how many pixels of the first it has in one of its own."""
        (height, width), (rows, columns) = self.image.frame, (1, 1)
        yield (height, width), (rows, columns)
        while max(height, width) > _SMALLEST_LEVEL:
            rows, columns = rows * min(height, 2), columns * min(width, 2)
            height, width = max(height // 2, 1), max(width // 2, 1)
            yield (height, width), (rows, columns)

    def _on_axes(self, *tczyx: Any) -> tuple[Any, ...]:
        return tuple(value for axis, value in zip("TCZYX", tczyx, strict=True) if axis in self.image.axes + "YX")

    def _array_document(self, frame: tuple[int, int], captures: int) -> bytes:
        image, (counts, tile) = self.image, _tiling(frame)
        files: dict[str, Any] = {}
        zarr.create_array(
            MemoryStore(files),
            shape=self._on_axes(captures, len(image.channels), image.planes, *frame),
            dtype=image.dtype,
            chunks=self._on_axes(1, 1, 1, *tile),
            shards=self._on_axes(self.block[0], 1, self.block[1], tile[0] * counts[0], tile[1] * counts[1]),
            compressors=zarr_codecs(image.dtype),
            fill_value=fill_value(image.dtype),
            dimension_names=self._on_axes(*"tczyx"),
        )
        return bytes(files[DOCUMENT].to_bytes())

    def _shard(self, frames: Array) -> bytes:
        (rows, columns), (height, width) = _tiling(frames.shape[2:])
        if any(overhang := (rows * height - frames.shape[2], columns * width - frames.shape[3])):
            frames = np.pad(frames, [(0, size) for size in (0, 0, *overhang)], constant_values=fill_value(frames.dtype))
        tiles = frames.reshape(*frames.shape[:2], rows, height, columns, width).swapaxes(3, 4)
        parts, index = pack({at: tiles[at] for at in np.ndindex(tiles.shape[:4])}, (*self.block, rows, columns))
        return b"".join([*parts, *encode_index(index)])

    def shards(self, frames: Array, capture: int, channel: int, plane: int) -> Iterator[tuple[str, bytes]]:
        """For one block ``(capture, plane, y, x)`` that begins at this place."""
        key = "/".join(map(str, self._on_axes(capture // self.block[0], channel, plane // self.block[1], 0, 0)))
        for level, (frame, _) in enumerate(self.levels()):
            frames = _shrunk(frames, frame) if level else frames
            yield f"{level}/c/{key}", self._shard(frames)

    def _multiscale(self) -> dict[str, Any]:
        image = self.image
        steps = image.frame_interval, None, image.z_step, image.pixel_height, image.pixel_width
        kinds = [("time", "second"), ("channel", None), *[("space", "micrometer")] * 3]
        axes = [
            without_blanks({"name": name, "type": kind, "unit": unit if step else None})
            for name, (kind, unit), step in zip("tczyx", kinds, steps, strict=True)
        ]
        unit = np.array([step or 1.0 for step in steps])
        datasets = []
        for level, (_, factors) in enumerate(self.levels()):
            scale = unit * (1, 1, 1, *factors)
            transformations = [
                {"type": "scale", "scale": self._on_axes(*scale)},
                {"type": "translation", "translation": self._on_axes(*(scale - unit) / 2)},  # of the pixels' centres
            ]
            datasets.append({"path": str(level), "coordinateTransformations": transformations})
        return {"name": image.name, "axes": self._on_axes(*axes), "datasets": datasets, "type": "mean"}

    def documents(self, captures: int, windows: Sequence[tuple[float, float]], record: Record) -> Files:
        """With each channel's range of values. The image's own document comes last."""
        documents = {}
        for level, (frame, _) in enumerate(self.levels()):
            documents[f"{level}/{DOCUMENT}"] = self._array_document(frame, captures)
        channels = [
            without_blanks({"label": name})
            | {
                "color": _COLOURS[i % len(_COLOURS)] if len(windows) > 1 else "FFFFFF",
                "active": True,
                "window": {"min": low, "max": high, "start": low, "end": high},
            }
            for i, (name, (low, high)) in enumerate(zip(self.image.channels, windows, strict=True))
        ]
        ome = {"multiscales": [self._multiscale()], "omero": {"channels": channels}}
        return documents | {DOCUMENT: _group(ome, **{RECORD_KEY: record})}
