"""PNG frames."""

import io
import struct
from typing import IO

import imagecodecs
import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.image import COLOURS, Contents, Image, deferred
from fmdscale.kernels.types import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"IEND\xaeB`\x82"
_CHUNK = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
_COLOUR, _ALPHA, _PALETTE = 2, 4, 3  # two bits of the colour type, and one of its values


def _check_end(handle: IO[bytes], size: int) -> None:
    handle.seek(max(size - 4096, 0))
    if _END not in handle.read():
        raise ValueError("it is truncated")


def _chunks_before_pixels(handle: IO[bytes]) -> dict[bytes, bytes]:
    chunks: dict[bytes, bytes] = {}
    while True:
        length, name = _CHUNK.unpack(handle.read(_CHUNK.size))
        if name == b"IDAT":
            return chunks
        chunks[name] = handle.read(length)
        handle.seek(_CHECKSUM_BYTES, io.SEEK_CUR)


def _read_frames(file: SourceFile, stretch: int, indices: Array) -> Array:
    with file.open() as handle:
        pixels = np.atleast_3d(imagecodecs.png_decode(handle.read()))
    frames = np.moveaxis(pixels, -1, 0)[indices[:, -1]]
    return frames // stretch if stretch > 1 else frames


def read(file: SourceFile) -> Contents:
    with file.open() as handle:
        if handle.read(len(_SIGNATURE)) != _SIGNATURE:
            raise ValueError("it is not a PNG file")
        _check_end(handle, file.size)
        handle.seek(len(_SIGNATURE))
        chunks = _chunks_before_pixels(handle)
    if b"acTL" in chunks:
        raise InputError(f"{file} is an animated PNG. Save its frames as a TIFF stack.")
    width, height, depth, kind = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    palette = chunks[b"PLTE"] if kind == _PALETTE else b""
    is_grey = palette[0::3] == palette[1::3] == palette[2::3] if palette else not kind & _COLOUR
    # The decoder stretches 1, 2 and 4 bits of grey to 8.
    stretch = 255 // (2**depth - 1) if depth < 8 and not palette else 1
    # Viewers write alpha with 8 bits. With 16, it is a channel of an array that had as many as a colour image.
    alpha = ("alpha" if depth == 16 else None,) * bool(kind & _ALPHA)
    colours, dtype = (*(("grey",) if is_grey else COLOURS), *alpha), np.dtype("u2" if depth == 16 else "u1")
    prepare = deferred(_read_frames, file, stretch)
    return Contents([Image(prepare, "YXS", (height, width, len(colours)), dtype, colours=colours)])
