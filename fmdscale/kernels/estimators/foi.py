"""Noise from one frame (Foi, Trimeche, Katkovnik and Egiazarian 2008).

Wavelet detail is the noise and the wavelet approximation the signal. Away from edges, pixels are
grouped into level sets of the smoothed signal, and each set gives a mean and a variance.
"""

from collections.abc import Sequence

import numpy as np

from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.estimators.evidence import Evidence, level_curve
from fmdscale.kernels.filters import box_mean, filter_valid
from fmdscale.kernels.types import Array, Floats

_DAUBECHIES = np.array([0.035226292, -0.085441274, -0.135011020, 0.459877502, 0.806891509, 0.332670553])
_DETAIL = (_DAUBECHIES[::-1] * (-1) ** np.arange(6)).astype(np.float32)
# Turned round, so that both filters weigh the same pixels most.
_APPROXIMATION = (_DAUBECHIES[::-1] / _DAUBECHIES.sum()).astype(np.float32)
_WINDOW = 7
_EDGE_THRESHOLD = 1.3  # in standard deviations of the detail
_FEWEST_SMOOTH = 0.25


def _centre_and_surround(image: Array) -> tuple[Floats, Floats]:
    """Means of the 3x3 centre and the rest of the window. Choosing pixels by the rest biases nothing."""
    centre = box_mean(image, 3)
    return centre, (_WINDOW**2 * box_mean(image, _WINDOW) - 9 * centre) / (_WINDOW**2 - 9)


def _smooth_pixels(frame: Floats, limits: tuple[float, float]) -> list[Array]:
    centre = np.float32(np.median(np.where(np.isfinite(frame[::8, ::8]), frame[::8, ::8], 0)))
    centred = frame - centre  # keeps float32's digits for the noise
    detail, signal = filter_valid(centred, _DETAIL, 2), filter_valid(centred, _APPROXIMATION, 2)
    finer, guide = _centre_and_surround(signal)
    deviation = np.float32(np.sqrt(np.pi / 2)) * _centre_and_surround(np.abs(detail))[1]
    # Edges and ridges: the smoothed signal's slope, and its distance from a finer smoothing.
    slopes = np.gradient(np.pad(guide, 1, mode="edge"))
    edge = (np.abs(slopes[0]) + np.abs(slopes[1]))[1:-1, 1:-1] + np.abs(finer - guide)
    middle = frame[1:-4:2, 1:-4:2]
    varying = box_mean(middle != frame[2:-3:2, 2:-3:2], _WINDOW) > 0
    usable = varying & np.isfinite(edge) & (deviation > 0)
    roughness = edge[usable] / deviation[usable]
    chosen = roughness < _EDGE_THRESHOLD
    if len(roughness) and chosen.mean() < _FEWEST_SMOOTH:
        chosen = roughness <= np.quantile(roughness, _FEWEST_SMOOTH)
    usable[usable] = chosen
    # The detail's variance follows the pixels under its own filter, so the level is taken there.
    levels = [guide[usable] + np.float64(centre), filter_valid(centred, _DETAIL**2, 2)[usable] + np.float64(centre)]
    return [*levels, detail[usable] ** 2, middle[usable] <= limits[0], middle[usable] >= limits[1]]


def measure_foi(frames: Sequence[Floats]) -> Evidence:
    """The variance at the finest scale, which is the whole variance only if the noise is white."""
    limits = clipping_limits(np.concatenate([frame.ravel() for frame in frames]))
    with np.errstate(invalid="ignore", over="ignore"):
        parts = [_smooth_pixels(frame, limits) for frame in frames]
    guide, levels, energies, low, high = (np.concatenate(part) for part in zip(*parts, strict=True))
    curve = level_curve(guide, levels, energies, 1, low, high)
    if len(curve) == 0:
        return Evidence(note="no noise to measure")
    return Evidence("foi", curve, float(np.sqrt(energies.mean())) / (4 * _WINDOW))
