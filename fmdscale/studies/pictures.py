"""Choosing the grey scales on which a raw frame, its result and their difference are shown."""

from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import Colormap

from fmdscale.kernels.types import Array

_NAN_COLOUR = "#e0a800"  # in neither scale
_GREY, _SIGNED = (matplotlib.colormaps[name].with_extremes(bad=_NAN_COLOUR) for name in ("gray", "RdBu_r"))


class Picture(NamedTuple):
    """An image with its colour map, and the values at the two ends of that map."""

    values: Array
    low: float
    high: float
    colours: Colormap


def _range(values: Array, percentiles: tuple[float, float]) -> tuple[float, float]:
    """The values at two percentiles. The second is always the larger, so that a blank frame can be drawn too."""
    known = values[np.isfinite(values)]
    low, high = map(float, np.percentile(known, percentiles)) if known.size else (0.0, 0.0)
    return low, high if high > low else max(float(known.max(initial=low)), low + 1)


def pictures(raw: Array, denoised: Array | None = None) -> dict[str, Picture]:
    """The pictures ``raw`` and, given a result, ``denoised`` and ``residual`` (raw minus denoised)."""
    raw = raw.astype(np.float64)
    if denoised is None:
        return {"raw": Picture(raw, *_range(raw, (0.1, 99.9)), _GREY)}
    # In dim light the raw frame's range is that of its noise, on which the result would look flat.
    before = Picture(raw, *_range(denoised, (0.1, 99.9)), _GREY)
    with np.errstate(invalid="ignore"):
        residual = raw - denoised
    _, reach = _range(np.abs(residual), (0, 99.5))
    return {
        "raw": before,
        "denoised": before._replace(values=denoised),
        "residual": Picture(residual, -reach, reach, _SIGNED),
    }
