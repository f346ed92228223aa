"""Zarr v3's chunks, as Blosc with a CRC-32C, and the index that packs them into a shard.

zarr itself spends 150 microseconds on each, in one thread.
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
    from zarr.codecs import BloscCodec, Crc32cCodec

    return [BloscCodec(**compression(dtype)), Crc32cCodec()]


def checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def _encode(chunk: Array) -> list[bytes]:
    if not is_present(chunk):
        return []
    codec = compression(chunk.dtype)
    pixels: Any = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
    data: Any = imagecodecs.blosc_encode(
        pixels, codec["clevel"], compressor=codec["cname"], shuffle=1, typesize=chunk.itemsize, numthreads=1
    )
    return [data, checksum(data)]


def decode(data: bytes, dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(imagecodecs.blosc_decode(data, numthreads=1), dtype.newbyteorder("<"))


def pack(chunks: Mapping[tuple[int, ...], Array], grid: tuple[int, ...]) -> tuple[list[bytes], Array]:
    """The bytes of these 2-D chunks, by their places in a shard's grid, and its index. All-NaN ones are left out."""
    pixels = max((chunk.size for chunk in chunks.values()), default=1)
    encoded = parallel_map_in_runs(_encode, list(chunks.values()), pixels, own_cores())
    index, offset = np.full((*grid, 2), EMPTY, "<u8"), 0
    for place, parts in zip(chunks, encoded, strict=True):
        if parts:
            index[place] = offset, (size := sum(map(len, parts)))
            offset += size
    return [part for parts in encoded for part in parts], index


def encode_index(index: Array) -> list[bytes]:
    return [index.tobytes(), checksum(index.tobytes())]
