"""Scores of a frame against its reference. Pixels that are NaN in either are left out."""

import numpy as np

from fmdscale.kernels.jit import kernel
from fmdscale.kernels.types import Array, Floats, as_floats

_SIDE = 11
_GAUSSIAN = np.exp(-((np.arange(_SIDE) - _SIDE // 2) ** 2) / (2 * 1.5**2))
_GAUSSIAN /= _GAUSSIAN.sum()


def _range_of(reference: Array, data_range: float | None) -> float:
    if data_range is not None:
        return data_range
    return float(np.fmax.reduce(reference, axis=None)) - float(np.fmin.reduce(reference, axis=None))


@kernel
def _mean_squared_error(frame: Floats, reference: Floats) -> float:
    sums, counts = np.zeros(frame.shape[1]), np.zeros(frame.shape[1])
    for y in range(len(frame)):
        for x in range(frame.shape[1]):
            error = np.float64(frame[y, x]) - reference[y, x]
            known = not np.isnan(error)
            sums[x] += error * error if known else 0.0
            counts[x] += known
    return float(sums.sum() / counts.sum())


def psnr(frame: Array, reference: Array, data_range: float | None) -> float:
    error = _mean_squared_error(as_floats(frame), as_floats(reference))
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(_range_of(reference, data_range)) ** 2 / error))


@kernel
def _mean_similarity(frame: Floats, reference: Floats, data_range: float) -> float:
    height, width = frame.shape
    inner = width - _SIDE + 1
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    # Four moments are enough, since the two variances are only ever added.
    products, ring = np.empty((4, width)), np.empty((4, _SIDE, inner))
    moments, sums, counts = np.empty((4, inner)), np.zeros(inner), np.zeros(inner)
    taps = np.empty(_SIDE)
    for y in range(height):
        for x in range(width):
            p, q = np.float64(frame[y, x]), np.float64(reference[y, x])
            products[0, x], products[1, x], products[2, x], products[3, x] = p, q, p * p + q * q, p * q
        for moment in range(4):
            source, target = products[moment], ring[moment, y % _SIDE]
            for x in range(inner):
                total = 0.0
                for i in range(_SIDE):
                    total += _GAUSSIAN[i] * source[np.uintp(x + i)]
                target[x] = total
        if y < _SIDE - 1:
            continue
        for i in range(_SIDE):
            taps[(y + 1 + i) % _SIDE] = _GAUSSIAN[i]
        for moment in range(4):
            rows, target = ring[moment], moments[moment]
            for x in range(inner):
                total = 0.0
                for i in range(_SIDE):
                    total += taps[i] * rows[i, x]
                target[x] = total
        for x in range(inner):
            product, squares = moments[0, x] * moments[1, x], moments[0, x] ** 2 + moments[1, x] ** 2
            above = (2 * product + c1) * (2 * (moments[3, x] - product) + c2)
            similarity = above / ((squares + c1) * (moments[2, x] - squares + c2))
            known = not np.isnan(similarity)
            sums[x] += similarity if known else 0.0
            counts[x] += known
    return float(sums.sum() / counts.sum())


def ssim(frame: Array, reference: Array, data_range: float | None) -> float:
    """Wang et al. 2004, at every pixel. Edges are repeated, as in the FMD paper's scores."""
    padded = (as_floats(np.pad(image, _SIDE // 2, mode="edge")) for image in (frame, reference))
    return _mean_similarity(next(padded), next(padded), float(_range_of(reference, data_range)))
