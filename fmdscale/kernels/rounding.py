"""Rounding results to integer types, and counting the pixels that do not fit."""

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


def refuse_all_zero(frames: Array, rounded: Array) -> None:
    """Refuse a rounding that leaves nothing. Give it a block of frames, so that one dark frame in a movie passes."""
    if not rounded.any() and frames.any():
        raise InputError(
            f"Its values lie from {frames.min():.3g} to {frames.max():.3g}, so as {rounded.dtype} all would be 0. "
            "Write floats, or scale the images first."
        )


def count_clipped(frame: Array, dtype: np.dtype[Any]) -> int:
    nearest, limits = _nearest(frame, dtype), np.iinfo(dtype)
    return int(np.count_nonzero(nearest < limits.min) + np.count_nonzero(nearest > limits.max))
