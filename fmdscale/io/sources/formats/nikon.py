"""Nikon's ND2, through the nd2 package."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import nd2
import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, deferred
from fmdscale.kernels.types import Array

_IN_FRAME = "CYXS"


def _refuse_missing(index: int = 0) -> NoReturn:
    raise ValueError(f"frame {index} is missing")


@contextmanager
def _open(file: SourceFile) -> Iterator[Any]:
    with file.open() as handle:
        source: Any = file.local_path or handle
        with nd2.ND2File(source) as document:
            document._rdr._missing_frame = _refuse_missing  # type: ignore[attr-defined]  # its own gives zeros
            yield document


def _read_frames(file: SourceFile, loops: tuple[int, ...], frame: tuple[int, ...], indices: Array) -> Array:
    numbers = np.ravel_multi_index((np.zeros(len(indices), int), *indices.T[: len(loops)]), (1, *loops))
    with _open(file) as document:
        # Copied while the file is open: the frames are views of its memory map.
        return np.stack(
            [
                document.read_frame(number).reshape(frame)[channel, :, :, colour]
                for number, (channel, _, _, colour) in zip(numbers, indices[:, len(loops) :], strict=True)
            ]
        )


def _frame_interval(document: Any) -> float:
    for loop in document.experiment:
        periods = getattr(loop.parameters, "periods", [loop.parameters])
        if "TimeLoop" in loop.type and len({period.periodMs for period in periods}) == 1:
            return seconds(periods[0].periodDiff.avg or periods[0].periodMs, "ms")
    return math.nan


def _scale_and_names(document: Any) -> tuple[Scale, tuple[str, ...]]:
    channels = getattr(document.metadata, "channels", None)  # legacy files have none
    if not channels:
        return Scale(), ()
    volume = channels[0].volume
    x, y, z = (
        micrometres(size * known) for size, known in zip(volume.axesCalibration, volume.axesCalibrated, strict=True)
    )
    return Scale(x, y, z, _frame_interval(document)), tuple(channel.channel.name for channel in channels)


def read(file: SourceFile) -> Contents:
    with _open(file) as document:
        if document.attributes.compressionType == "lossy":
            raise InputError(f"{file} has lossy compression, so its noise is not the detector's. Save it without.")
        loops = {axis: size for axis, size in document.sizes.items() if axis not in _IN_FRAME}
        frame = tuple(document.sizes.get(axis, 1) for axis in _IN_FRAME)
        if (present := document.attributes.sequenceCount) < (expected := math.prod(loops.values())):
            raise ValueError(f"it has {present} of the {expected} frames that its header claims")
        scale, names = _scale_and_names(document)
        # Colours stay numbered: the library does not say in which order it gives them.
        image = Image(
            deferred(_read_frames, file, tuple(loops.values()), frame),
            "".join(axis if axis in "TZP" else "Q" for axis in loops) + _IN_FRAME,
            (*loops.values(), *frame),
            document.dtype,
            scale,
            names,
        )
    return Contents([image])
