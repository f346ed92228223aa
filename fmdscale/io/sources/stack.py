"""The files that hold a stack, and loaders for any range of its frames."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError
from fmdscale.io.lazy import Loader
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.formats import is_tiff
from fmdscale.io.sources.headers import Header, read_header
from fmdscale.io.sources.series import Series
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array

_ONE = slice(0, 1)


class Part(NamedTuple):
    """One series of one file or set."""

    header: Header
    number: int = 0

    @property
    def series(self) -> Series:
        return self.header.series[self.number]

    @property
    def files(self) -> tuple[SourceFile, ...]:
        """Those that hold its pixels."""
        return self.series.image.files or (self.header.file,)

    def loader(self, channel: str, planes: slice, captures: slice) -> Loader:
        series, file = self.series, self.header.file
        if model := self.header.copied_from:
            return partial(_load_presumed, file, model, self.header.axes, series.format, channel)
        shape = (planes.stop - planes.start, captures.stop - captures.start, *series.frame)
        return partial(_load, str(file), series.loader(channel, planes, captures), shape, series.image.dtype)


def _load(name: str, loader: Loader, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    with reading(name):
        frames = loader()
        if frames.shape[1:] != shape[2:] or not np.can_cast(frames.dtype, dtype):
            raise ValueError("its pixels are not as its header says")
        return np.asarray(frames, dtype).reshape(shape)


def _load_checked(file: SourceFile, axes: str | None, expected: str, channel: str) -> Array:
    header = read_header(file, axes)
    found = header.series[0].format if header.is_frame else "not a single frame"
    if found != expected:
        raise _misfit(file, found, expected)
    return Part(header).loader(channel, _ONE, _ONE)()


def _load_presumed(file: SourceFile, model: SourceFile, axes: str | None, expected: str, channel: str) -> Array:
    if not is_tiff(file.path):
        return _load_checked(file, axes, expected, channel)
    # Imported here, as every reader is, so that opening an archive does not wait for tifffile.
    from fmdscale.io.sources.formats.tiff_file import open_tiff
    from fmdscale.io.sources.formats.tiff_twins import read_twin

    if (frame := read_twin(file, model)) is not None:
        return frame[None, None]
    with open_tiff(file):  # so that it is parsed once
        return _load_checked(file, axes, expected, channel)


def _misfit(file: SourceFile, found: str, expected: str) -> InputError:
    return InputError(f"{file} is {found} but its stack is {expected}. Move it out, or set --pattern.")


def _join(rows: Sequence[Sequence[Loader]], pixels: int) -> Array:
    parts = iter(parallel_map_in_runs(call, [load for row in rows for load in row], pixels, own_cores()))
    return _chained([_chained([next(parts) for _ in row], axis=1) for row in rows], axis=0)


def _chained(parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


class Stack:
    """One channel of one field of view, as a table of files: a row for each plane, and columns along ``capture``."""

    def __init__(self, rows: Sequence[Sequence[Part]], channel: str) -> None:
        self.rows, self.channel = rows, channel
        self.file, self.series = rows[0][0].header.file, rows[0][0].series
        self.starts = [0, *itertools.accumulate(part.series.captures for part in rows[0])]
        self.planes, self.captures = len(rows) * self.series.planes, self.starts[-1]

    def parts(self) -> Iterator[Part]:
        """Its files, in the order of their captures."""
        return itertools.chain.from_iterable(zip(*self.rows, strict=True))

    def identity(self, captures: int | None = None) -> list[Any]:
        """Values that change when a file does, or how it is read. ``captures`` limits them to the first captures."""
        captures = self.captures if captures is None else captures
        parts = itertools.islice(self.parts(), len(self.rows) * bisect.bisect_left(self.starts, captures))
        versions = [(file.name, file.version, part.header.set_version) for part in parts for file in part.files]
        return [self.channel, self.series.axes, self.series.image.shape, self.planes, captures, versions]

    def loader(self, planes: slice, captures: slice) -> Loader:
        rows, planes = (self.rows, planes) if len(self.rows) == 1 else (self.rows[planes], _ONE)
        columns = range(bisect.bisect(self.starts, captures.start) - 1, bisect.bisect_left(self.starts, captures.stop))
        spans = {
            i: slice(max(captures.start - self.starts[i], 0), min(captures.stop, self.starts[i + 1]) - self.starts[i])
            for i in columns
        }
        loaders = [[row[i].loader(self.channel, planes, span) for i, span in spans.items()] for row in rows]
        frames_each = (planes.stop - planes.start) * (captures.stop - captures.start) // len(spans)
        return partial(_join, loaders, frames_each * math.prod(self.series.frame))


def stacks_of(*rows: Sequence[Part]) -> dict[str, Stack]:
    """A stack for each channel of these files, by its label. Raises if the files differ in format."""
    first = rows[0][0]
    for part in itertools.chain.from_iterable(rows):
        if part.series.format != first.series.format:
            expected = f"{first.series.format} (from {first.header.file.name})"
            raise _misfit(part.header.file, part.series.format, expected)
    return {channel: Stack(rows, channel) for channel in first.series.channels}
