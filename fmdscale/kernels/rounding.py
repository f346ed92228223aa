"""Integer output."""

from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.types import Array


def _nearest(frame: Array, dtype: np.dtype[Any]) -> Array:
    # float32 cannot hold the limits of the 32-bit types.
    return np.asarray(np.rint(frame, dtype=np.result_type(frame, dtype, np.float32)))


def round_frame(frame: Array, dtype: np.dtype[Any]) -> Array:
    """The nearest value that the type holds. Halves go to the even one, which keeps a mean."""
    nearest, limits = _nearest(frame, dtype), np.iinfo(dtype)
    if np.isnan(nearest).any():
        raise InputError(f"It holds NaN, which {dtype} cannot. Write floats, or choose a value with `.fillna`.")
    return np.asarray(nearest.clip(limits.min, limits.max, out=nearest).astype(dtype))


def count_clipped(frame: Array, dtype: np.dtype[Any]) -> int:
    nearest, limits = _nearest(frame, dtype), np.iinfo(dtype)
    return int(np.count_nonzero(nearest < limits.min) + np.count_nonzero(nearest > limits.max))
