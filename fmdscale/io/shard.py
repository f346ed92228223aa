"""One Zarr v3 shard, encoded whole.

    frames (Blosc, each with a CRC-32C) | note (JSON) | seal | index (with a CRC-32C)

Zarr readers follow the index and never see the note or the seal. The seal holds a stamp that says
which block of which stack this is, so a stray shard cannot pass for the right one. The note holds
the block's small results, so a resumed job need not compute them again.
"""

import json
import math
import struct
from dataclasses import dataclass
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError, ShardError
from fmdscale.io.lazy import fill_value
from fmdscale.io.location import Location
from fmdscale.kernels.averaging import is_present
from fmdscale.kernels.threads import spread
from fmdscale.kernels.types import Array

_SEAL = struct.Struct("<4sQII")  # magic, stamp, the note's length and checksum
_MAGIC = b"FMDS"
_EMPTY = 2**64 - 1
_USUAL_NOTE = 2**14
_PIXELS_PER_THREAD = 2**18

Note = dict[str, Any]


def compression(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Zarr's configuration of Blosc. Denoised floats hardly compress, so they get the quickest codec."""
    codec = "lz4" if dtype.kind == "f" else "zstd"
    return {"cname": codec, "clevel": 1, "shuffle": "shuffle", "typesize": dtype.itemsize, "blocksize": 0}


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def _in_runs(function: Any, items: list[Any], pixels: int) -> list[Any]:
    """Spread frames over the cores, in runs long enough to be worth a thread."""
    step = max(_PIXELS_PER_THREAD // pixels, 1)
    runs = [items[start : start + step] for start in range(0, len(items), step)]
    return [result for run in spread(lambda run: list(map(function, run)), runs, own_cores()) for result in run]


def _encode(frame: Array) -> list[bytes]:
    if not is_present(frame):
        return []
    codec = compression(frame.dtype)
    pixels: Any = np.ascontiguousarray(frame, frame.dtype.newbyteorder("<"))
    data: Any = imagecodecs.blosc_encode(
        pixels, codec["clevel"], compressor=codec["cname"], shuffle=1, typesize=frame.itemsize, numthreads=1
    )
    return [data, _checksum(data)]


@dataclass(frozen=True)
class Shard:
    location: Location
    slots: tuple[int, int]  # planes and captures
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    stamp: int
    stack: str  # for messages

    def _damaged(self, problem: str) -> ShardError:
        remedy = "Run `fmdscale verify`, then the job that wrote it."
        error = ShardError(f"{self.stack}: shard {self.location} is {problem}. {remedy}")
        error.problem = problem
        return error

    @property
    def _index_size(self) -> int:
        return 16 * math.prod(self.slots) + 4

    def encode(self, frames: Array, note: Note) -> tuple[list[bytes], Note]:
        """The file's parts for ``(plane, capture, y, x)``, without all-NaN frames. The note gains their count."""
        if (frames.dtype.name, frames.shape[2:]) != (self.dtype.name, self.frame):
            raise InputError(
                f"{self.stack}: its frames are {frames.dtype} {frames.shape[2:]}, but the array "
                f"declares {self.dtype} {self.frame}. Correct the function that made them."
            )
        places = list(np.ndindex(frames.shape[:2]))
        encoded = _in_runs(_encode, [frames[place] for place in places], math.prod(self.frame))
        index, offset = np.full((*self.slots, 2), _EMPTY, "<u8"), 0
        for place, parts in zip(places, encoded, strict=True):
            if parts:
                index[place] = offset, len(parts[0]) + 4
                offset += len(parts[0]) + 4
        filled = np.flatnonzero((index[..., 0] != _EMPTY).any(axis=0))
        note = note | {"captures": int(filled.max(initial=-1)) + 1}
        text = json.dumps(note).encode()
        seal = _SEAL.pack(_MAGIC, self.stamp, len(text), google_crc32c.value(text))
        chunks = [part for parts in encoded for part in parts]
        return [*chunks, text, seal, index.tobytes(), _checksum(index.tobytes())], note

    def _fetch(self, start: int | None = None) -> bytes:
        try:
            return self.location.read(start)
        except FileNotFoundError:
            raise self._damaged("missing") from None

    def _trailer(self, data: bytes) -> tuple[Array, int, int]:
        """The index, and the note's length and checksum."""
        tail = data[-self._index_size - _SEAL.size :]
        if len(tail) < self._index_size + _SEAL.size or _checksum(tail[_SEAL.size : -4]) != tail[-4:]:
            raise self._damaged("truncated or corrupt")
        magic, stamp, length, checksum = _SEAL.unpack_from(tail)
        if magic != _MAGIC or stamp != self.stamp:
            raise self._damaged("stray, from another stack or job")
        return np.frombuffer(tail[_SEAL.size : -4], "<u8").reshape(*self.slots, 2), length, checksum

    def _note(self, data: bytes) -> Note:
        _, length, checksum = self._trailer(data)
        end = self._index_size + _SEAL.size
        text = (data if len(data) >= end + length else self._fetch(-end - length))[-end - length : -end]
        if google_crc32c.value(text) != checksum:
            raise self._damaged("corrupt")
        return dict(json.loads(text))

    def read_note(self) -> Note:
        """Reads only the shard's end."""
        return self._note(self._fetch(-self._index_size - _SEAL.size - _USUAL_NOTE))

    def _chunk(self, data: bytes, entry: Array) -> bytes | None:
        offset, size = map(int, entry)
        if offset == _EMPTY:
            return None
        chunk = data[offset : offset + size - 4]
        if _checksum(chunk) != data[offset + size - 4 : offset + size]:
            raise self._damaged("corrupt")
        return chunk

    def check(self) -> Note:
        """Test every checksum."""
        data = self._fetch()
        for entry in self._trailer(data)[0].reshape(-1, 2):
            self._chunk(data, entry)
        return self._note(data)

    def read(self, planes: int, captures: int, dtype: Any) -> Array:
        """The first planes and captures, as ``(plane, capture, y, x)``."""
        data = self._fetch()
        index = self._trailer(data)[0]
        frames = np.empty((planes, captures, *self.frame), dtype)

        def decode(place: tuple[int, ...]) -> None:
            if (chunk := self._chunk(data, index[place])) is None:
                frames[place] = fill_value(dtype)
            else:
                pixels = imagecodecs.blosc_decode(chunk, numthreads=1)
                frames[place] = np.frombuffer(pixels, self.dtype.newbyteorder("<")).reshape(self.frame)

        _in_runs(decode, list(np.ndindex(planes, captures)), math.prod(self.frame))
        return frames
