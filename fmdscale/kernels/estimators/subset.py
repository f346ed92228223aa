"""The fixed, bounded part of a stack that calibration reads."""

import numpy as np

from fmdscale.kernels.types import Array

# Pairs of neighbours at growing distances. They do not depend on a stack's length, so neither
# padding in a ragged archive nor chunking changes a calibration.
_PAIR_STARTS = (0, 2, 6, 12, 24, 48, 198, 998, 7998)
_MOST_PLANES = 4
_MOST_PIXELS = 2**20
_BAND = 64


def sampled_captures(count: int) -> Array:
    captures = np.add.outer(_PAIR_STARTS, (0, 1)).ravel()
    return captures[captures < count]


def sampled_planes(count: int) -> Array:
    return np.unique(((np.arange(_MOST_PLANES) + 0.5) * count / _MOST_PLANES).astype(np.intp))


def sampled_rows(height: int, width: int) -> Array:
    """Every row, or for a large frame, bands of 64 spread evenly over it."""
    bands = max(_MOST_PIXELS // (_BAND * width), 2)
    if height <= (bands + 1) * _BAND:
        return np.arange(height)
    starts = (np.arange(bands) + 0.5) * height / bands - _BAND / 2
    return np.add.outer(starts.astype(np.intp) // 2 * 2, np.arange(_BAND)).ravel()
