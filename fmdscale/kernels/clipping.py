"""Finding where a detector clips. That is where the data pile up, which need not be the end of their type."""

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.simd import LANES, load, maximum, splat, store, where_greater
from fmdscale.kernels.types import Array, Floats, as_floats


@kernel
def _next_value(pixels: Floats, sign: np.float32, bound: np.float32, lanes: Floats) -> tuple[float, int]:
    """The greatest of ``sign * pixels`` under ``bound``, and how often it occurs. ``lanes`` is scratch space."""
    best, whole = splat(-np.inf), len(pixels) - len(pixels) % LANES
    for i in range(0, whole, LANES):
        values = sign * load(pixels, i)
        best = maximum(where_greater(bound, values, values, -np.inf), best)
    store(lanes, 0, best)
    found, count = lanes[0], 0
    for i in range(whole - LANES, len(pixels)):
        value = lanes[whole - 1 - i] if i < whole else sign * pixels[i]
        found = value if found < value < bound else found
    for i in range(len(pixels)):
        count += pixels[i] == sign * found
    return float(found), count


def _extremes(pixels: Floats, sign: np.float32) -> tuple[float, list[int]]:
    """The last finite value in this direction, and how often it and the two before it occur."""
    found = [(np.inf, 0)]
    for _ in range(3):
        found.append(_next_value(pixels, sign, np.float32(found[-1][0]), np.empty(LANES, np.float32)))
    return float(sign * found[1][0]), [count for _, count in found[1:]]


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
