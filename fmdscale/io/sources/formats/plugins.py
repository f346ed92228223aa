"""Any other format that an installed bioio plugin reads."""

import re
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, deferred, frames_in_box
from fmdscale.kernels.types import Array

_AXES = {"M": "P"} | {axis: axis for axis in "TZSYX"}  # any other tells signals apart, as channels do
# Some plugins claim these too, since they describe other files of a set. Every folder has them.
_NEVER_IMAGES = re.compile(r"\.(txt|csv|xml|json|log|ini|cfg|html?|pdf|xlsx?|db|dat|tar|htd|mlf|mrf|index)")


@cache
def _readers() -> dict[str, list[Any]]:
    """The reader classes for each suffix. A plugin that cannot be imported reads nothing."""
    readers = defaultdict(list)
    for entry in sorted(entry_points(group="bioio.readers"), key=lambda entry: entry.name):
        with suppress(ImportError):
            metadata = entry.load().ReaderMetadata
            for extension in metadata.get_supported_extensions():
                readers["." + extension.rpartition(".")[2].lower()].append(metadata.get_reader())
    return dict(readers)


def reads(suffix: str) -> bool:
    return not _NEVER_IMAGES.fullmatch(suffix) and suffix in _readers()


def _open(file: SourceFile) -> Any:
    if file.local_path is None:
        raise InputError(f"{file}: bioio's plugins read only files on a disk. Copy it to one.")
    if not (readers := _readers().get("." + file.name.rpartition(".")[2].lower())):
        raise InputError(f"{file} needs a bioio plugin, which is not installed where it is read.")
    for reader in readers[:-1]:
        with suppress(Exception):  # each library has its own way to say that a file is not of its kind
            return reader(file.local_path)
    return readers[-1](file.local_path)


def _read_frames(file: SourceFile, scene: int, axes: str, indices: Array) -> Array:
    with file.open():
        reader = _open(file)
        reader.set_scene(scene)
        # This runs inside a task, which must not wait for the scheduler that runs it.
        return frames_in_box(lambda box: reader.dask_data[box].compute(scheduler="synchronous"), axes, indices)


def read(file: SourceFile) -> Contents:
    reader, contents = _open(file), Contents([])
    for scene in range(len(reader.scenes)):
        reader.set_scene(scene)
        axes, sizes = "".join(_AXES.get(axis, "C") for axis in reader.dims.order), reader.physical_pixel_sizes
        interval = getattr(reader, "time_interval", None)
        interval = interval.total_seconds() if isinstance(interval, timedelta) else interval
        scale = Scale(micrometres(sizes.X), micrometres(sizes.Y), micrometres(sizes.Z), seconds(interval))
        names = tuple(map(str, reader.channel_names or ()))
        prepare = deferred(_read_frames, file, scene, axes)
        contents.images.append(Image(prepare, axes, tuple(reader.shape), np.dtype(reader.dtype.name), scale, names))
    return contents
