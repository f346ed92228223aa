"""A simulated detector: photons in, counts out."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from fmdscale.kernels.noise.model import NoiseModel, spectrum_of
from fmdscale.kernels.types import Array

MAX_CORRELATION = 0.7


@dataclass(frozen=True)
class Detector:
    """A camera or photomultiplier, which adds shot noise and read noise to the expected photons."""

    gain: float  # counts per photon
    read_noise: float  # standard deviation, in counts
    offset: float
    correlation: float  # of the noise in neighbouring pixels
    dtype: str  # an integer type rounds and clips
    excess_noise: float = 1.0  # multiplies the shot noise's variance: about 1.3 in a photomultiplier, 2 in an EMCCD

    @property
    def _taps(self) -> Array:
        """The three-point filter that gives white noise this correlation, and leaves its variance as it is."""
        rho = self.correlation
        side = rho / (1 + math.sqrt(1 - 2 * rho**2))
        return np.asarray(np.array([side, 1, side]) / math.sqrt(1 + 2 * side**2))

    @property
    def noise(self) -> NoiseModel:
        rounding = 1 / 12 if np.dtype(self.dtype).kind in "iu" else 0
        a = self.gain * self.excess_noise
        b = self.read_noise**2 + rounding - a * self.offset
        return NoiseModel(a, b, self.offset, spectrum_of(np.correlate(self._taps, self._taps, "full")[2:]))

    def expected(self, photons: Array) -> Array:
        return self.gain * photons + self.offset

    def capture(self, photons: Array, rng: Generator) -> Array:
        """One noisy frame."""
        detected: Array = rng.poisson(photons)
        if spread := self.excess_noise - 1:
            detected = rng.gamma(detected / spread, spread)  # each photon gives a pulse of its own height
        noise = self.gain * (detected - photons)
        noise += self.read_noise * rng.standard_normal(photons.shape, np.float32)
        for axis in (0, 1) if self.correlation else ():
            noise = ndimage.correlate1d(noise, self._taps, axis, mode="wrap")
        counts = self.expected(photons) + noise
        if np.dtype(self.dtype).kind in "iu":
            limits = np.iinfo(self.dtype)
            counts = np.clip(np.rint(counts), limits.min, limits.max)
        return np.asarray(counts, self.dtype)
