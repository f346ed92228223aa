"""Reading and writing one Zarr v3 shard, the file that holds one block.

    frames (Blosc, each with a CRC-32C) | metadata (JSON) | footer | index (with a CRC-32C)

Zarr readers follow the index and never see the metadata or the footer. The footer holds an id that says
which block of which stack this is, so a stray shard cannot pass for the right one. The metadata holds
the block's small results, so a resumed job need not compute them again.
"""

import json
import math
import struct
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import ShardError
from fmdscale.grids import fill_value, plain_value
from fmdscale.io.archive import chunks
from fmdscale.io.storage.location import Location
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array

_FOOTER = struct.Struct("<4sQII")  # magic, block_id, the metadata's length and checksum
_MAGIC = b"FMDS"
_USUAL_METADATA = 2**14

EDITED = "edited by another program"


@dataclass(frozen=True)
class Shard:
    """The file of one block, with the layout and the id that it must have. Reading it tests both."""

    location: Location
    slots: tuple[int, int]  # planes and captures
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    block_id: int
    stack: str  # for messages

    def _damaged(self, problem: str) -> ShardError:
        remedy = "Run `fmdscale verify` on the store, and then the command that wrote it."
        error = ShardError(f"{self.stack}: shard {self.location} is {problem}. {remedy}")
        error.problem = problem
        return error

    @property
    def _index_size(self) -> int:
        return 16 * math.prod(self.slots) + 4

    def encode(self, frames: Array, metadata: dict[str, Any]) -> list[bytes]:
        """The file's bytes, in parts, for frames as ``(plane, capture, y, x)``. All-NaN frames take no space."""
        parts, index = chunks.pack({place: frames[place] for place in np.ndindex(frames.shape[:2])}, self.slots)
        text = json.dumps(metadata, default=plain_value).encode()
        footer = _FOOTER.pack(_MAGIC, self.block_id, len(text), google_crc32c.value(text))
        return [*parts, text, footer, *chunks.encode_index(index)]

    def _fetch(self, start: int | None = None, stop: int | None = None) -> bytes:
        try:
            return self.location.read(start, stop)
        except FileNotFoundError:
            raise self._damaged("missing") from None

    def _trailer(self, data: bytes) -> tuple[Array, int, int]:
        """Check the end of the file, and return the index and the metadata's length and checksum."""
        tail = data[-self._index_size - _FOOTER.size :]
        if len(tail) < self._index_size + _FOOTER.size or chunks.crc32c(tail[_FOOTER.size : -4]) != tail[-4:]:
            raise self._damaged("truncated or corrupt")
        magic, block_id, length, checksum = _FOOTER.unpack_from(tail)
        if magic != _MAGIC and block_id != self.block_id:  # a good index, but no footer
            raise self._damaged(EDITED)
        if magic != _MAGIC or block_id != self.block_id:
            raise self._damaged("stray, from another stack or job")
        return np.frombuffer(tail[_FOOTER.size : -4], "<u8").reshape(*self.slots, 2), length, checksum

    def _metadata(self, data: bytes) -> dict[str, Any]:
        _, length, checksum = self._trailer(data)
        end = self._index_size + _FOOTER.size
        text = (data if len(data) >= end + length else self._fetch(-end - length))[-end - length : -end]
        if google_crc32c.value(text) != checksum:
            raise self._damaged("corrupt")
        return dict(json.loads(text))

    def read_metadata(self) -> dict[str, Any]:
        """The block's metadata, for which only the end of the file is read."""
        return self._metadata(self._fetch(-self._index_size - _FOOTER.size - _USUAL_METADATA))

    def _chunk(self, data: bytes, entry: Array, start: int = 0) -> bytes | None:
        """One frame's checked bytes, out of ``data``, which is the file from ``start`` on."""
        offset, size = map(int, entry)
        if offset == chunks.EMPTY:
            return None
        offset -= start
        chunk = data[offset : offset + size - 4]
        if chunks.crc32c(chunk) != data[offset + size - 4 : offset + size]:
            raise self._damaged("corrupt")
        return chunk

    def check(self) -> dict[str, Any]:
        """Read the whole file, test every checksum, and return the block's metadata."""
        data = self._fetch()
        for entry in self._trailer(data)[0].reshape(-1, 2):
            self._chunk(data, entry)
        return self._metadata(data)

    def _ranges(self, index_of: tuple[slice, slice]) -> tuple[Array, list[tuple[bytes, int]]]:
        """Fetch some of the frames: their part of the index, and for each plane its bytes and their offset."""
        size = self._index_size + _FOOTER.size
        trailer = self._fetch(-size)[-size:]
        index, planes = self._trailer(trailer)[0][index_of], []
        for entries in index:
            stored = entries[entries[:, 0] != chunks.EMPTY]
            start, stop = (int(stored[:, 0].min()), int(stored.sum(axis=1).max())) if len(stored) else (0, 0)
            planes.append((self._fetch(start, stop) if stop else b"", start))
        # Another shard's frames could lie at the same offsets, each with a good checksum.
        if self._fetch(-size)[-size:] != trailer:
            raise self._damaged("stray, replaced while it was read")
        return index, planes

    def read_into(self, out: Array, plane: int = 0, capture: int = 0, ranged: bool = False) -> None:
        """Fill ``out``, which is ``(plane, capture, y, x)``, with the frames from this plane and capture on.

        With ``ranged``, only their bytes and the index are fetched. Otherwise one request fetches the whole file.
        """
        wanted = slice(plane, plane + out.shape[0]), slice(capture, capture + out.shape[1])
        if ranged:
            index, planes = self._ranges(wanted)
        else:
            data = self._fetch()
            index, planes = self._trailer(data)[0][wanted], [(data, 0)] * len(out)

        def decode(place: tuple[int, ...]) -> None:
            data, start = planes[place[0]]
            chunk = self._chunk(data, index[place], start)
            out[place] = (
                fill_value(out.dtype) if chunk is None else chunks.decode(chunk, self.dtype).reshape(self.frame)
            )

        parallel_map_in_runs(decode, list(np.ndindex(out.shape[:2])), math.prod(self.frame), own_cores())
