"""Micro-Manager's NDTiff: TIFF files whose frames are labelled in ``NDTiff.index``.

The index also gives each frame's size and pixel type. It is believed over the TIFF tags, which call 8 bits 16.
"""

import itertools
import json
import math
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from fmdscale.errors import InputError
from fmdscale.io.lazy import Loader
from fmdscale.io.sources.acquisition import along
from fmdscale.io.sources.arranging import arranged
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.micromanager import acquisition_from, colours_by_name
from fmdscale.io.sources.formats.tiff_file import check_whole, open_tiff
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import COLOURS, Contents, Image, Scale
from fmdscale.kernels.types import Array

_AXES = {"time": "T", "z": "Z", "position": "P", "row": "P", "column": "P"}  # any other is a channel
_EIGHT_BIT, _COLOUR = 0, 2  # the other pixel types have up to 16 bits
_MOST_RECORDS = 2000  # frames whose metadata are read on opening; each has kilobytes of JSON


class _Entry(NamedTuple):
    """One frame in ``NDTiff.index``: its labels, and where its pixels and its metadata lie."""

    labels: dict[str, Any]
    name: str
    offset: int
    width: int
    height: int
    pixel_type: int
    compression: int
    record_offset: int
    record_bytes: int
    record_compression: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 if self.pixel_type == _COLOUR else 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("u1" if self.pixel_type in (_EIGHT_BIT, _COLOUR) else "u2")


def is_member(tiff: Any) -> bool:
    """Whether a TIFF is NDTiff, by its header. If its index is lost, it must not pass for a plain stack."""
    return bool(tiff.is_micromanager and (tiff.micromanager_metadata or {}).get("MajorVersion", 0) >= 2)


def _entries(index: SourceFile) -> list[_Entry]:
    with tempfile.TemporaryDirectory() as folder:  # tifffile reads an index only from a path
        copy = Path(folder, index.name)
        copy.write_bytes(index.read())
        return [_Entry(*entry) for entry in tifffile.read_ndtiff_index(copy)]


def _read_frames(
    wanted: list[tuple[tuple[SourceFile, int], int]], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    frames = []
    for file, run in itertools.groupby(wanted, lambda frame: frame[0][0]):
        with file.open() as handle:
            for (_, offset), colour in run:
                handle.seek(offset)
                pixels = np.frombuffer(handle.read(math.prod(shape) * dtype.itemsize), dtype)
                frames.append(pixels.reshape(shape)[..., colour])
    return np.stack(frames)


def _prepare(places: list[tuple[SourceFile, int]], shape: tuple[int, ...], dtype: Any, indices: Array) -> Loader:
    return partial(_read_frames, [(places[row[0]], row[-1]) for row in indices.tolist()], shape, dtype)


def _checked_members(file: SourceFile, entries: Sequence[_Entry], notes: list[str]) -> dict[str, SourceFile]:
    members = {name: file.beside(name) for name in dict.fromkeys(entry.name for entry in entries)}
    if file.name not in members:
        raise ValueError("NDTiff.index does not list it")
    for name, member in members.items():
        own = [entry for entry in entries if entry.name == name]
        with open_tiff(member) as tiff:
            if max(entry.offset + math.prod(entry.shape) * entry.dtype.itemsize for entry in own) > member.size:
                raise ValueError("it is truncated")
            check_whole(tiff)
            # A file that was never closed ends in a page with no tags.
            if (unlisted := len(tiff.pages) - len(own) - (not tiff.pages[-1].tags)) > 0:
                notes.append(f"has frames that NDTiff.index does not list ({unlisted:,}), which are left out.")
    return members


def _record(handle: Any, entry: _Entry) -> dict[str, Any]:
    handle.seek(entry.record_offset)
    try:
        return dict(json.loads(handle.read(entry.record_bytes).rstrip(b"\0")))
    except (TypeError, ValueError):
        return {}


def _records(entries: Sequence[_Entry], members: dict[str, SourceFile], indices: Array, axes: str) -> list[Any]:
    """Each frame's metadata. Of a long acquisition, only the first time points' first planes have theirs read."""
    order = np.lexsort([indices[:, axes.index(axis)] for axis in "TZ" if axis in axes] or [np.arange(len(entries))])
    records: list[dict[str, Any]] = [{}] * len(entries)
    for name, run in itertools.groupby(sorted(order[:_MOST_RECORDS].tolist()), lambda i: entries[i].name):
        with members[name].open() as handle:
            for i in run:
                records[i] = _record(handle, entries[i])
    return records


def _indices(entries: Sequence[_Entry], names: Sequence[str]) -> tuple[Array, dict[str, list[Any]]]:
    """Each frame's index along each axis, and the axes' labels. Times and planes keep their own numbers."""
    columns, ticks = [], {}
    for name in names:
        labels = [entry.labels.get(name, 0) for entry in entries]
        is_numbered = all(isinstance(label, int) for label in labels)
        ticks[name] = sorted(set(labels)) if is_numbered else list(dict.fromkeys(labels))
        ranks = {label: rank for rank, label in enumerate(ticks[name])}
        columns.append(labels if is_numbered and name in ("time", "z") else [ranks[label] for label in labels])
    return np.transpose(columns), ticks


def read_set(file: SourceFile, tiff: Any) -> Contents:
    index, notes = file.beside("NDTiff.index"), list[str]()
    entries = _entries(index)
    members, first = _checked_members(file, entries, notes), entries[0]
    if any((entry.shape, entry.dtype, entry.compression) != (first.shape, first.dtype, 0) for entry in entries):
        raise InputError(f"{file} holds frames of several sizes or types. Export each camera's as OME-TIFF.")
    names = list({name for entry in entries for name in entry.labels} or ["time"])
    names.sort(key=lambda name: ("PTZC".index(_AXES.get(name, "C")), name != "channel", name))
    axes, (indices, ticks) = "".join(_AXES.get(name, "C") for name in names), _indices(entries, names)
    if repeated := len(indices) - len(np.unique(indices, axis=0)):
        notes.append(f"has {repeated:,} frames that a later one with the same labels replaced. They are left out.")
    records = _records(entries, members, indices, axes)
    summary = tiff.micromanager_metadata.get("Summary", {})
    pixel = micrometres(summary.get("PixelSize_um") or records[0].get("PixelSizeUm"))
    shown = colours_by_name(file, summary)
    colour = along(0, (shown.get(entry.labels.get("channel", ""), "") for entry in entries))
    places = [(members[entry.name], entry.offset) for entry in entries]
    frames = Image(
        partial(_prepare, places, first.shape, first.dtype.newbyteorder(tiff.byteorder)),
        "QYXS" if first.pixel_type == _COLOUR else "QYX",
        (len(entries), *first.shape[: 3 if first.pixel_type == _COLOUR else 2]),
        first.dtype,
        Scale(pixel, pixel, micrometres(summary.get("z-step_um")), seconds(summary.get("Interval_ms"), "ms")),
        tuple(map(str, ticks.get("channel", ()))),
        COLOURS,
        files=tuple(members.values()),
        acquisition=acquisition_from(records)._replace(colour=colour),
    )
    contents = arranged(frames, axes, indices)
    return Contents(contents.images, notes + contents.notes, side_files=(index,))
