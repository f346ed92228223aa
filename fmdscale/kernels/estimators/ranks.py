"""Quantiles and stable orders of a few thousand numbers, which calibration needs by the dozen.

Both use numpy's plain sort, which is vectorised, and so much faster than its ``quantile`` and stable ``argsort``.
"""

import numpy as np

from fmdscale.kernels.types import Array


def quantile(values: Array, share: float) -> float:
    """As `numpy.quantile`, for a vector without NaN."""
    ordered, place = np.sort(values), share * (len(values) - 1)
    low, high = float(ordered[int(place)]), float(ordered[min(int(place) + 1, len(values) - 1)])
    return low if low == high else low + (high - low) * (place % 1)


def median(values: Array) -> float:
    """As `numpy.median`, for a vector without NaN."""
    return quantile(values, 0.5)


def ascending(values: Array) -> Array:
    """The positions of the values from least to greatest. Those that are equal in float32 keep their order."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32)  # adding zero turns -0.0 into 0.0
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    return np.asarray(np.sort(keys.astype(np.int64) << 32 | np.arange(len(values))) & 0xFFFFFFFF)
