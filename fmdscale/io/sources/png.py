"""PNG frames."""

import struct
from functools import partial

import imagecodecs
import numpy as np

from fmdscale.io.location import Location
from fmdscale.io.sources.series import Series, reading
from fmdscale.kernels.types import Array

_HEADER = struct.Struct(">8s4x4sIIBB")
_END = b"IEND\xaeB`\x82"
_COLOUR = 2  # a bit of the colour type


def _read(file: Location, channel: int, planes: slice, captures: slice) -> Array:
    with reading(file):
        data = file.read()
        if _END not in data[-4096:]:
            raise ValueError("it is truncated")
        pixels = imagecodecs.png_decode(data)
        return np.asarray(pixels[..., channel] if pixels.ndim == 3 else pixels)[None, None]


def read_png(file: Location, axes: str | None) -> list[Series]:
    signature, chunk, width, height, depth, kind = _HEADER.unpack(file.read(0, _HEADER.size))
    if signature != b"\x89PNG\r\n\x1a\n" or chunk != b"IHDR":
        raise ValueError("it is not a PNG file")
    channels = ("red", "green", "blue") if kind & _COLOUR else ()
    return [Series(partial(_read, file), (height, width), np.dtype("u2" if depth == 16 else "u1"), channels)]
