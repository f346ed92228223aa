"""A camera's maps, and which of its pixels are hot, noisy or dead."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmdscale.kernels.types import Array, Floats

MAPS = "offset", "variance", "gain"

_HOT_DEVIATIONS = 5  # of the read noise, or of the pixels' offsets if they differ by more
_NOISY_VARIANCE = 9  # times the typical variance
_DEAD_GAIN = 0.2  # of the typical gain
_STUCK_VARIANCE = 0.02  # of the typical variance
_RESOLVED_VARIANCE = 0.5  # in squared counts. With less, rounding can hold a sound pixel at one value.


def robust_deviation(values: Array) -> float:
    """The standard deviation of normal values, from their median absolute deviation."""
    return 1.4826 * float(np.median(abs(values - np.median(values))))


def even_sample(values: Array) -> Array:
    """Enough of a map's finite values for a median."""
    sample = values.ravel()[:: values.size // 2**13 | 1]
    return sample[np.isfinite(sample)]


def _typical(values: Array) -> float:
    return float(np.median(even_sample(values)))


@dataclass(frozen=True)
class CameraMaps:
    """Each pixel reads ``offset + gain * photons`` counts, with read noise of ``variance``. NaN marks a dead pixel."""

    offset: Floats
    variance: Floats
    gain: Floats

    @cached_property
    def typical_offset(self) -> float:
        return _typical(self.offset)

    @cached_property
    def typical_variance(self) -> float:
        return _typical(self.variance)

    @cached_property
    def typical_gain(self) -> float:
        return _typical(self.gain)

    @cached_property
    def dead(self) -> Array:
        """Pixels that hardly respond to light, or are stuck at one value."""
        dead = ~np.isfinite(self.offset + self.variance + self.gain) | (self.gain < _DEAD_GAIN * self.typical_gain)
        if self.typical_variance >= _RESOLVED_VARIANCE:
            dead |= self.variance < _STUCK_VARIANCE * self.typical_variance
        return np.asarray(dead)

    @cached_property
    def hot(self) -> Array:
        """Pixels that read too high in the dark."""
        spread = max(self.typical_variance**0.5, robust_deviation(even_sample(self.offset)))
        return np.asarray(~self.dead & (self.offset > self.typical_offset + _HOT_DEVIATIONS * spread))

    @cached_property
    def noisy(self) -> Array:
        """Pixels that are not hot, but have over three times the typical read noise."""
        return np.asarray(~self.dead & ~self.hot & (self.variance > _NOISY_VARIANCE * self.typical_variance))
