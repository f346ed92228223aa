"""Encoding Zarr v3 chunks, as Blosc with a CRC-32C, and the index that packs them into a shard.

The zarr library could do it, but spends 150 microseconds on each chunk, in one thread.
"""

from collections.abc import Mapping
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np

from fmdscale.cluster.schedulers import own_cores
from fmdscale.kernels.averaging import is_present
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array

EMPTY = 2**64 - 1  # in an index


def compression(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Zarr's configuration of Blosc. Denoised floats hardly compress, so they get the quickest codec."""
    codec = "lz4" if dtype.kind == "f" else "zstd"
    return {"cname": codec, "clevel": 1, "shuffle": "shuffle", "typesize": dtype.itemsize, "blocksize": 0}


def zarr_codecs(dtype: np.dtype[Any]) -> list[Any]:
    """The codecs with which the zarr library reads these chunks."""
    from zarr.codecs import BloscCodec, Crc32cCodec

    return [BloscCodec(**compression(dtype)), Crc32cCodec()]


def crc32c(data: bytes) -> bytes:
    """The four bytes of checksum that Zarr appends to a chunk or an index."""
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def _encode(chunk: Array) -> list[bytes]:
    if not is_present(chunk):
        return []
    codec = compression(chunk.dtype)
    pixels: Any = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
    data: Any = imagecodecs.blosc_encode(
        pixels, codec["clevel"], compressor=codec["cname"], shuffle=1, typesize=chunk.itemsize, numthreads=1
    )
    return [data, crc32c(data)]


def decode(data: bytes, dtype: np.dtype[Any]) -> Array:
    """Decompress one chunk, without its checksum, into a flat array."""
    return np.frombuffer(imagecodecs.blosc_decode(data, numthreads=1), dtype.newbyteorder("<"))


def pack(chunks: Mapping[tuple[int, ...], Array], grid: tuple[int, ...]) -> tuple[list[bytes], Array]:
    """Compress 2-D chunks, given by their places in a shard's grid, into its bytes and its index.

    Chunks that are all NaN are left out.
    """
    pixels = max((chunk.size for chunk in chunks.values()), default=1)
    encoded = parallel_map_in_runs(_encode, list(chunks.values()), pixels, own_cores())
    index, offset = np.full((*grid, 2), EMPTY, "<u8"), 0
    for place, parts in zip(chunks, encoded, strict=True):
        if parts:
            index[place] = offset, (size := sum(map(len, parts)))
            offset += size
    return [part for parts in encoded for part in parts], index


def encode_index(index: Array) -> list[bytes]:
    """A shard's index and its checksum, which end the file."""
    return [index.tobytes(), crc32c(index.tobytes())]
