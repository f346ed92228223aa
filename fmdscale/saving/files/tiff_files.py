"""Planning TIFF files.

A small image is computed and written by one task. A large one is staged: each task stores its block,
and a last one copies the blocks into the file. So a killed movie resumes, and no two machines write to one file.
"""

import math
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import StoreError
from fmdscale.io.lazy import absent
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.tiff import Hyperstack, read_record, tiff_type, write_tiff
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.types import Array
from fmdscale.lineage import hex_digest
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.pieces import Part, Piece, by_image, count_captures, record_of
from fmdscale.saving.files.plan import Bundle, Sizes, Step, store

_MOST_PIXELS_IN_ONE_TASK = 2**24


def is_ome(name: str) -> bool:
    return name.lower().endswith((".ome.tif", ".ome.tiff"))


class TiffFile(NamedTuple):
    location: Location
    capture: int | None = None  # the only one that it holds


def _frames(parts: Sequence[Part], captures: int) -> Iterator[tuple[tuple[int, int, int], Array]]:
    header = parts[0].piece.header
    missing = np.ones((captures, header.planes, len(header.channels)), bool)
    for part in (part for part in parts if part.held):
        for capture, planes in zip(part.held, part.frames(), strict=True):
            for plane, frame in zip(part.piece.planes, planes, strict=True):
                missing[capture, plane, part.piece.channel] = False
                yield (capture, plane, part.piece.channel), frame
    for capture, plane, channel in np.argwhere(missing).tolist():
        yield (capture, plane, channel), absent(header.frame, header.dtype)


@dataclass(frozen=True)
class TiffPacker:
    """Writes its files from the parts that it is given."""

    files: Sequence[TiffFile]
    work: Location
    stamp: str
    may_replace: bool = True

    def __call__(self, parts: Sequence[Part]) -> Sizes:
        sizes = parallel_map(partial(self._pack, parts=parts), self.files, own_cores())
        return {file.location: size for file, size in zip(self.files, sizes, strict=True) if size}

    def _pack(self, file: TiffFile, parts: Sequence[Part]) -> int:
        if file.capture is not None:
            parts = [part.at(file.capture) for part in parts if file.capture in part.held]
        stacks = [
            Hyperstack(header, captures, _frames(own, captures))
            for header, own in by_image(parts).items()
            if (captures := count_captures(own))
        ]
        if not stacks:
            return 0
        # A TIFF is not written in order, so one for a bucket is made on this machine's disk.
        path = Path(
            self.work.url if self.work.is_local else tempfile.gettempdir(), f"{self.stamp}-{uuid.uuid4().hex}.partial"
        )
        write = partial(write_tiff, path, stacks, {"stamp": self.stamp, **record_of(parts)}, is_ome(file.location.name))
        try:
            size = Location.of(path).attempt(write)
            self._publish(path, file.location)
            return size
        finally:
            path.unlink(missing_ok=True)

    def _publish(self, path: Path, target: Location) -> None:
        if not self.may_replace and target.exists() and (read_record(target) or {}).get("stamp") != self.stamp:
            raise StoreError(f"Another program wrote {target} meanwhile. Choose another target")
        Location.of(path).move_to(target)


def _stage(work: Location, name: str, parts: Sequence[Part]) -> Sizes:
    return store(work, [(name, part.frames().astype(part.piece.header.dtype, copy=False).tobytes()) for part in parts])


def _read_staged(file: Location, piece: Piece, captures: slice) -> Array:
    shape, dtype = (len(piece.planes), *piece.header.frame), piece.header.dtype
    size = math.prod(shape) * dtype.itemsize
    content = file.read(captures.start * size, captures.stop * size)
    return np.frombuffer(content, dtype).reshape(captures.stop - captures.start, *shape)


def _staged_name(piece: Piece, stamp: str) -> str:
    place = piece.header.record["stacks"], piece.channel, piece.planes.start, piece.captures.start
    return f"{stamp}-{hex_digest(place)}.block"


def _pack_staged(packer: TiffPacker, parts: Sequence[Part]) -> Sizes:
    def readable(part: Part) -> Part:
        file = packer.work / _staged_name(part.piece, packer.stamp)
        return part._replace(read=partial(_read_staged, file, part.piece))

    return packer(list(map(readable, parts)))


def tiff_bundle(pieces: Sequence[tuple[Field, Piece]], packer: TiffPacker) -> Bundle:
    fields = list(dict.fromkeys(field for field, _ in pieces))
    for field in fields:
        tiff_type(field.header, is_ome(packer.files[0].location.name))  # refused before any work
    pixels = sum(piece.pixels for _, piece in pieces)
    if len(pieces) == 1 or (len(fields) == 1 and pixels <= _MOST_PIXELS_IN_ONE_TASK):
        return Bundle([Step(fields[0], [piece for _, piece in pieces], packer)])
    steps = [
        Step(field, [piece], partial(_stage, packer.work, _staged_name(piece, packer.stamp))) for field, piece in pieces
    ]
    return Bundle(steps, partial(_pack_staged, packer), staged=True)
