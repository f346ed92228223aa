"""Finding where a detector clips. That is where the data pile up, which need not be the end of their type."""

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.simd import LANES, load, maximum, splat, store, where_greater
from fmdscale.kernels.types import Array, Floats, as_floats


@inline
def _next_value(pixels: Floats, sign: np.float32, bound: np.float32) -> np.float32:
    """The greatest of ``sign * pixels`` under ``bound``."""
    best, lanes = splat(-np.inf), np.empty(LANES, np.float32)
    whole = len(pixels) - len(pixels) % LANES
    for i in range(0, whole, LANES):
        values = sign * load(pixels, i)
        best = maximum(where_greater(bound, values, values, -np.inf), best)
    store(lanes, 0, best)
    found = np.float32(lanes.max())
    for value in sign * pixels[whole:]:
        found = value if found < value < bound else found
    return found


@kernel
def _extremes(pixels: Floats, sign: np.float32) -> tuple[float, Array]:
    """The last finite value in this direction, and how often it and the two before it occur."""
    counts, bound, end = np.zeros(3, np.int64), np.float32(np.inf), np.float32(0)
    for rank in range(3):
        bound = _next_value(pixels, sign, bound)
        end = end if rank else sign * bound
        count, value = 0, sign * bound
        for i in range(len(pixels)):
            count += pixels[i] == value
        counts[rank] = count
    return float(end), counts


def clipping_limits(frames: Array) -> tuple[float, float]:
    """The lowest and highest value; infinite at an end without a pile."""
    pixels, limits = as_floats(frames).ravel(), []
    for sign in (-1, 1):
        end, (last, second, third) = _extremes(pixels, np.float32(sign))
        # Photon counts rise steadily toward zero, where a pile is a sudden step.
        trend = max(second / third, 1) if third else 1
        limits.append(float(end) if second and last > 2 * trend * second + 6 else sign * np.inf)
    return limits[0], limits[1]


def clipped_share(frame: Array) -> float:
    low, high = clipping_limits(frame)
    known = np.count_nonzero(np.isfinite(frame))
    return np.count_nonzero((frame == low) | (frame == high)) / known if known else np.nan
