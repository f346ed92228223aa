"""One block of one stack, as a task sees it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale import __version__
from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError
from fmdscale.io.writers.header import Header, Record
from fmdscale.kernels.averaging import is_present, stack_length
from fmdscale.kernels.rounding import count_clipped, refuse_all_zero, round_frame
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.types import Array


@dataclass(frozen=True)
class Piece:
    header: Header
    channel: int
    planes: range
    captures: range
    may_be_padded: bool  # with NaN frames, since nobody knows its stack's length

    @property
    def pixels(self) -> int:
        return len(self.captures) * len(self.planes) * math.prod(self.header.frame)


def _listed(table: xr.Variable) -> dict[str, Any]:
    values = table.values
    if values.dtype.kind == "f":
        values = np.where(np.isfinite(values), values, np.array(None))  # JSON has no NaN
    return {"dims": table.dims, "dtype": table.dtype.str, "values": values.tolist()}


@dataclass(frozen=True)
class Note:
    """The small results of a piece. They are kept with its pixels, so a resumed job need not compute them."""

    clipped: list[int]  # for each capture that the piece holds
    extremes: list[float]  # none if no pixel is finite
    tables: dict[str, xr.Variable]

    @property
    def captures(self) -> int:
        return len(self.clipped)

    def cut(self, captures: slice) -> "Note":
        cut = {name: table.isel(capture=captures) for name, table in self.tables.items() if "capture" in table.dims}
        return replace(self, clipped=self.clipped[captures], tables=self.tables | cut)

    def encode(self) -> Record:
        tables = {name: _listed(table) for name, table in self.tables.items()}
        return {"clipped": self.clipped, "extremes": self.extremes, "tables": tables}

    @classmethod
    def decode(cls, entry: Record) -> "Note":
        tables = {
            name: xr.Variable(table["dims"], np.array(table["values"], table["dtype"]))
            for name, table in entry["tables"].items()
        }
        return cls(entry["clipped"], entry["extremes"], tables)


class Part(NamedTuple):
    """A computed piece. ``read`` takes a slice of its captures, and gives ``(capture, plane, y, x)``."""

    piece: Piece
    note: Note
    read: Callable[[slice], Array] | None = None

    @property
    def held(self) -> range:
        return self.piece.captures[: self.note.captures]

    def frames(self) -> Array:
        assert self.read is not None
        return self.read(slice(0, self.note.captures))

    def at(self, capture: int) -> "Part":
        """One of its captures, as an image that has no other."""
        start, read = capture - self.piece.captures.start, self.read
        assert read is not None
        span = slice(start, start + 1)
        return Part(replace(self.piece, captures=range(1)), self.note.cut(span), lambda _: read(span))


def _rounded(frames: Array, dtype: np.dtype[Any]) -> tuple[Array, list[int]]:
    rounded = np.empty(frames.shape, dtype)

    def round_capture(capture: int) -> int:
        rounded[capture] = [round_frame(frame, dtype) for frame in frames[capture]]
        return sum(count_clipped(frame, dtype) for frame in frames[capture])

    clipped = parallel_map(round_capture, range(len(frames)), own_cores())
    refuse_all_zero(frames, rounded)
    return rounded, clipped


def _extremes(frames: Array) -> list[float]:
    extremes = [float(frames.min()), float(frames.max())] if frames.size else []
    return extremes if np.isfinite(extremes).all() else _extremes(frames[np.isfinite(frames)])


def make_part(piece: Piece, block: Array, tables: Mapping[str, xr.Variable]) -> Part:
    """From a block in the archive's order of dimensions: without its padding, and in the header's type."""
    frames = np.reshape(block, (len(piece.planes), -1, *piece.header.frame)).swapaxes(0, 1)[: len(piece.captures)]
    if piece.may_be_padded:
        frames = frames[: stack_length(np.array([any(map(is_present, planes)) for planes in frames]))]
    clipped = [0] * len(frames)
    if frames.dtype.name != piece.header.dtype.name:
        frames, clipped = _rounded(frames, piece.header.dtype)
    note = Note(clipped, _extremes(frames), dict(tables)).cut(slice(len(piece.captures)))
    return Part(piece, note, frames.__getitem__)


def count_captures(parts: Sequence[Part]) -> int:
    """The length of the image that these make up. Frames that they lack are NaN, which takes floats."""
    header = parts[0].piece.header
    captures = max((part.held.stop for part in parts if part.held), default=0)
    frames = sum(len(part.held) * len(part.piece.planes) for part in parts)
    if frames < captures * header.planes * len(header.channels) and header.dtype.kind != "f":
        raise InputError(
            f"Some of its frames are missing, which {header.dtype} cannot mark as NaN. "
            "Write floats, or one channel at a time."
        )
    return captures


def by_image(parts: Iterable[Part]) -> dict[Header, list[Part]]:
    images: dict[Header, list[Part]] = {}
    for part in parts:
        images.setdefault(part.piece.header, []).append(part)
    return images


def record_of(parts: Sequence[Part]) -> Record:
    """How the images were made, and each block's noise model and checks."""
    images = {header: i for i, header in enumerate(by_image(parts))}
    blocks = [
        {
            "image": images[piece.header],
            "channel": piece.channel,
            "plane": piece.planes.start,
            "capture": piece.captures.start,
            **note.encode(),
        }
        for piece, note, _ in parts
    ]
    return {"version": __version__, "images": [header.record for header in images], "blocks": blocks}
