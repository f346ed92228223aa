"""Nikon's ND2, through the nd2 package."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NoReturn

import nd2
import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, hex_colour, stage_at
from fmdscale.io.sources.arranging import arranged, in_written_order
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, nanometres, number, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, deferred
from fmdscale.kernels.types import Array

_IN_FRAME = "CYXS"
_JULIAN_1970 = 2440587.5
_MOST_RECORDS = 2000


def _refuse_missing(index: int = 0) -> NoReturn:
    raise ValueError(f"frame {index} is missing")


@contextmanager
def _open(file: SourceFile) -> Iterator[Any]:
    with file.open() as handle:
        source: Any = file.local_path or handle
        with nd2.ND2File(source) as document:
            document._rdr._missing_frame = _refuse_missing  # type: ignore[attr-defined]  # its own gives zeros
            yield document


def _read_frames(file: SourceFile, frame: tuple[int, ...], indices: Array) -> Array:
    with _open(file) as document:
        # Copied while the file is open: the frames are views of its memory map.
        return np.stack(
            [
                document.read_frame(index).reshape(frame)[channel, :, :, colour]
                for index, channel, _, _, colour in indices.tolist()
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


@best_effort
def _acquisition(document: Any, axes: str, indices: Array) -> Acquisition:
    """The metadata. A frame's record is slow to decode, so only those of first planes are read, up to a limit."""
    channels = document.metadata.channels
    order = np.lexsort([indices[:, axes.index(axis)] for axis in "TZ" if axis in axes] or [np.arange(len(indices))])
    firsts = [i for i in order.tolist() if "Z" not in axes or not indices[i, axes.index("Z")]]
    records = {i: document.frame_metadata(i).channels[0] for i in firsts[:_MOST_RECORDS]}
    table = np.full((4, len(indices)), math.nan)
    for i, record in records.items():
        table[:, i] = record.time.relativeTimeMs / 1e3, *record.position.stagePositionUm
    days = records[0].time.absoluteJulianDayNumber - _JULIAN_1970 - table[0, 0] / 86400
    exposures = re.findall(r"Exposure: ([0-9.,]+) *(\w+)", document.text_info.get("capturing", ""))
    exposure = [seconds(value.replace(",", "."), unit) for value, unit in exposures]
    microscope = channels[0].microscope
    return Acquisition(
        datetime.fromtimestamp(round(days * 86400, 3), UTC).isoformat() if 0 < days < 10**5 else "",
        table[0],
        **stage_at(table[1:]),
        exposure=along(1, exposure) if len(exposure) == len(channels) else math.nan,
        objective=microscope.objectiveName or "",
        magnification=number(microscope.objectiveMagnification),
        numerical_aperture=number(microscope.objectiveNumericalAperture),
        colour=along(1, (hex_colour(one.channel.color) for one in channels)),
        excitation=along(1, (nanometres(one.channel.excitationLambdaNm) for one in channels)),
        emission=along(1, (nanometres(one.channel.emissionLambdaNm) for one in channels)),
    )


def _frames_written(document: Any) -> int:
    """The header's count of frames, or fewer if the file's own index ends before that."""
    indexed = getattr(document._rdr, "_frame_offsets", None)  # legacy files have no such index
    return int(min(document.attributes.sequenceCount, math.inf if indexed is None else max(indexed, default=-1) + 1))


def read(file: SourceFile) -> Contents:
    with _open(file) as document:
        if document.attributes.compressionType == "lossy":
            raise InputError(f"{file} has lossy compression, so its noise is not the detector's. Save it without.")
        loops = {axis: size for axis, size in document.sizes.items() if axis not in _IN_FRAME}
        frame, planned = tuple(document.sizes.get(axis, 1) for axis in _IN_FRAME), math.prod(loops.values())
        if (count := min(_frames_written(document), planned)) < 1:
            raise ValueError("it has no frames")
        axes = "".join(axis if axis in "TZP" else "Q" for axis in loops)
        indices = in_written_order(count, list(loops.values())) if loops else np.zeros((1, 0), int)
        scale, names = _scale_and_names(document)
        # Colours stay numbered: the library does not say in which order it gives them.
        frames = Image(
            deferred(_read_frames, file, frame),
            f"Q{_IN_FRAME}",
            (count, *frame),
            document.dtype,
            scale,
            names,
            acquisition=_acquisition(document, axes, indices),
        )
    return arranged(frames, axes, indices, planned)
