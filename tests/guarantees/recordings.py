"""Source files whose every frame carries a number, so that a test can tell where a target's frames came from."""

import os
from pathlib import Path

import numpy as np
import tifffile

_PATTERN = np.arange(24, dtype="uint16").reshape(4, 6)
LONG_AGO = 1e9  # seconds since 1970


def frames(numbers):
    return np.stack([_PATTERN + number * _PATTERN.size for number in numbers])


def numbers_of(stack):
    """The number of each frame. Fails if a single pixel is not what `frames` made."""
    stack = np.asarray(stack).reshape(-1, *_PATTERN.shape)
    numbers = tuple(int(value) // _PATTERN.size for value in stack[:, 0, 0])
    np.testing.assert_array_equal(stack, frames(numbers))
    return numbers


def record(path, numbers, time=LONG_AGO):
    """Write a movie. Its pixels have a checksum, and its size depends only on its length."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    packing = {"compression": "zlib", "compressionargs": {"level": 0}}
    tifffile.imwrite(path, frames(numbers), photometric="minisblack", metadata=None, **packing)
    os.utime(path, (time, time))
    return tuple(numbers)


def flip_bit(path, time=None):
    """Spoil a movie's last frame, which only reading it reveals, or mend it again. By default its time is kept."""
    with tifffile.TiffFile(path) as tiff:
        at = tiff.pages[-1].dataoffsets[0] + 20
    time, content = time or path.stat().st_mtime, bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)
    os.utime(path, (time, time))
