"""Planning TIFF files.

A small image is computed and written by one task. For a large one each task stores its block,
and a last one copies the blocks into the file. So a killed movie resumes, and no two machines write to one file.
"""

import math
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError, StoreError
from fmdscale.io.lazy import absent
from fmdscale.io.storage.local import LocalPath
from fmdscale.io.storage.location import Location
from fmdscale.io.writers.tiff import Hyperstack, read_record, tiff_type, write_tiff
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.types import Array
from fmdscale.lineage import hex_digest
from fmdscale.saving.blocks import checksum
from fmdscale.saving.files.fields import Field
from fmdscale.saving.files.pieces import Piece, by_image, count_captures, record_of
from fmdscale.saving.files.plan import HEAD_BYTES, Bundle, Site, Step, Written, store

_MOST_PIXELS_IN_ONE_TASK = 2**24


def is_ome(name: str) -> bool:
    """Whether a file's name asks for OME-TIFF."""
    return name.lower().endswith((".ome.tif", ".ome.tiff"))


def _frames(pieces: Sequence[Piece], captures: int) -> Iterator[tuple[tuple[int, int, int], Array]]:
    image = pieces[0].image
    missing = np.ones((captures, image.planes, len(image.channels)), bool)
    for piece in (piece for piece in pieces if piece.held):
        for capture, planes in zip(piece.held, piece.frames(), strict=True):
            for plane, frame in zip(piece.planes, planes, strict=True):
                missing[capture, plane, piece.channel] = False
                yield (capture, plane, piece.channel), frame
    for capture, plane, channel in np.argwhere(missing).tolist():
        yield (capture, plane, channel), absent(image.frame, image.dtype)


class TiffFile(NamedTuple):
    """A file to write, and the part of its image that it holds."""

    path: str
    capture: int | None = None  # the only one that it holds, if that is so
    plane: int | None = None  # likewise, of that capture


def _part_for(file: TiffFile, capture: int, pieces: Sequence[Piece]) -> list[Piece]:
    planes = slice(None) if file.plane is None else slice(file.plane, file.plane + 1)
    image = pieces[0].image.part(planes, slice(capture, capture + 1))
    held = [piece for piece in pieces if capture in piece.held and (file.plane is None or file.plane in piece.planes)]
    return [piece.at(capture, image, file.plane) for piece in held]


@dataclass(frozen=True)
class TiffPacker:
    """Writes one or more TIFF files from computed pieces. It runs on a worker."""

    files: Sequence[TiffFile]
    identity: Mapping[str, str]  # for the record: the output's id as "stamp"
    may_replace: bool = True

    def __call__(self, site: Site, pieces: Sequence[Piece]) -> Written:
        heads = parallel_map(lambda file: self._pack(site, file, pieces), self.files, own_cores())
        return {site.root / file.path: head for file, head in zip(self.files, heads, strict=True) if head}

    def _pack(self, site: Site, file: TiffFile, pieces: Sequence[Piece]) -> bytes:
        path = file.path
        if file.capture is not None:
            pieces = _part_for(file, file.capture, pieces)
        stacks = [
            Hyperstack(image, captures, _frames(own, captures))
            for image, own in by_image(pieces).items()
            if (captures := count_captures(own))
        ]
        if not stacks:
            return b""
        # A TIFF is not written in order, so one for a bucket is made on this machine's disk.
        folder = site.work.url if site.work.is_local else tempfile.gettempdir()
        draft = Path(folder, f"{self.identity['stamp']}-{uuid.uuid4().hex}.partial")
        location = LocalPath(draft.as_posix())
        try:
            location.attempt(partial(write_tiff, draft, stacks, {**self.identity, **record_of(pieces)}, is_ome(path)))
            head = location.read(0, HEAD_BYTES)
            self._publish(location, site.root / path)
            return head
        finally:
            draft.unlink(missing_ok=True)

    def _publish(self, draft: Location, target: Location) -> None:
        if "outline" in self.identity and target.exists():  # a folder's files are guarded by its ledger
            if not self.may_replace and (read_record(target) or {}).get("stamp") != self.identity["stamp"]:
                raise StoreError(f"Another program wrote {target} meanwhile. Choose another target.")
            draft.flush()  # or a power cut could leave neither file
        draft.move_to(target)


def _block_name(piece: Piece, output_id: str) -> str:
    place = piece.image.record["stacks"], piece.channel, piece.planes.start, piece.captures.start
    return f"{output_id}-{hex_digest(place)}.block"


def _store_block(output_id: str, site: Site, pieces: Sequence[Piece]) -> Written:
    (piece,) = pieces
    return store(
        site.work, [(_block_name(piece, output_id), piece.frames().astype(piece.image.dtype, copy=False).tobytes())]
    )


def _read_block(file: Location, piece: Piece, captures: slice) -> Array:
    shape, dtype = (len(piece.planes), *piece.image.frame), piece.image.dtype
    size = math.prod(shape) * dtype.itemsize
    content = file.read(captures.start * size, captures.stop * size)
    frames = np.frombuffer(content, dtype).reshape(captures.stop - captures.start, *shape)
    is_whole = len(frames) == len(piece.held)
    if is_whole and checksum(frames.swapaxes(0, 1), piece.starts) != piece.metadata.get("checksum"):
        file.remove()
        raise InputError(
            f"Its block {file} was damaged while it waited, as by a power cut. Run again to compute it anew."
        )
    return frames


def _join_blocks(packer: TiffPacker, site: Site, pieces: Sequence[Piece]) -> Written:
    files = [site.work / _block_name(piece, packer.identity["stamp"]) for piece in pieces]
    return packer(site, [replace(p, read=partial(_read_block, file, p)) for p, file in zip(pieces, files, strict=True)])


def tiff_bundle(pieces: Sequence[tuple[Field, Piece]], packer: TiffPacker) -> Bundle:
    """The steps that write a packer's files: one for a small image, and else one for each block and a last one."""
    fields = list(dict.fromkeys(field for field, _ in pieces))
    for field in fields:
        tiff_type(field.image, is_ome(packer.files[0].path))  # refused before any work
    pixels = sum(piece.pixels for _, piece in pieces)
    if len(pieces) == 1 or (len(fields) == 1 and pixels <= _MOST_PIXELS_IN_ONE_TASK):
        return Bundle([Step(fields[0], [piece for _, piece in pieces], packer)])
    steps = [Step(field, [piece], partial(_store_block, packer.identity["stamp"])) for field, piece in pieces]
    return Bundle(steps, partial(_join_blocks, packer), joins=True)
