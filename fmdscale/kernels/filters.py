"""Small separable filters. Each output pixel is summed in one fixed order, so tiling changes nothing."""

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.types import Array, Floats, as_floats


@kernel
def filter_valid(image: Floats, taps: Floats, step: int) -> Floats:
    """A separable filter, where it fits whole, at every ``step``-th pixel."""
    height, width = (image.shape[0] - len(taps)) // step + 1, (image.shape[1] - len(taps)) // step + 1
    out, line = np.empty((height, width), np.float32), np.empty(image.shape[1], np.float32)
    across = np.empty(image.shape[1] - len(taps) + 1, np.float32)
    for y in range(height):
        line[:], across[:] = 0, 0
        for i, tap in enumerate(taps):
            source = image[y * step + i]
            for x in range(len(line)):
                line[x] += tap * source[x]
        for i, tap in enumerate(taps):
            shifted = line[i:]
            for x in range(len(across)):
                across[x] += tap * shifted[x]
        for x in range(width):
            out[y, x] = across[np.uintp(x * step)]
    return out


def box_mean(image: Array, side: int) -> Floats:
    """The mean of an odd-sided square around each pixel. The image is mirrored at its edges."""
    padded = as_floats(np.pad(image, side // 2, mode="symmetric"))
    return filter_valid(padded, np.full(side, 1 / side, np.float32), 1)
