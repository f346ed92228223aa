"""A denoiser's mean squared error on a movie or volume that has no ground truth.

With raw pixels ``y = x + n`` and a result ``f``, the error is ``|f - x|^2 = |f - y|^2 - |n|^2 + 2 n.f`` (Efron 2004,
"The estimation of prediction error"). A good result's error is a hundredth of the noise, so the last two terms must be
known far better than a noise model gives them. Both are measured on the recording itself:

- ``|n|^2`` comes from the frequencies that the microscope cannot pass, which hold noise alone (`noise_floor`).
- ``n.f``, the noise that the result has kept, comes from held-out pixels. The method runs a second time with some
  pixels replaced by the mean of their neighbours, and the change in its result shows how far it had followed them.

So the score is that of the method on the whole recording, whichever neighbouring frames it uses.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from fmdscale.kernels.denoise.holes import with_blank_lines_marked
from fmdscale.kernels.noise_floor import finest_detail, noise_floor
from fmdscale.kernels.types import Array, Floats, as_floats

SMALLEST_SIDE = 16
_SPACING = 7  # between held-out pixels; any closer, and the second run would see much other noise than the first
_KEPT_ACCURACY = 0.03  # how well held-out pixels give the noise that a nonlinear method keeps, as a share of it


class SquaredError(NamedTuple):
    """A mean over pixels, and its standard error."""

    value: float
    uncertainty: float = 0.0


def _without_blanks(raw: Array) -> Floats:
    """NaN where nothing was measured: in blank lines, and in dropped frames, which hold one value."""
    pixels = with_blank_lines_marked(np.where(np.isfinite(raw), raw, np.nan))
    pixels[np.fmin.reduce(pixels, (-2, -1)) == np.fmax.reduce(pixels, (-2, -1))] = np.nan
    return pixels


def _filled(pixels: Floats) -> Floats:
    """Holes take the pixel's mean over the frames, which adds next to nothing at high frequencies."""
    known = ~np.isnan(pixels)
    if known.all():
        return pixels
    counts = known.sum(axis=-3, keepdims=True)
    means = np.where(counts, np.nansum(pixels, axis=-3, keepdims=True) / np.maximum(counts, 1), np.nanmean(pixels))
    return as_floats(np.where(known, pixels, means))


def _scattered(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """A mask of evenly spaced pixels, on other rows in consecutive frames and at random columns."""
    frames, rows, columns = np.ogrid[: shape[-3], : shape[-2], : shape[-1]]
    starts = rng.integers(_SPACING, size=(*shape[:-1], 1))
    return np.asarray(((rows + 3 * frames) % _SPACING == 0) & (columns % _SPACING == starts))


def _mean_of_neighbours(pixels: Floats) -> Floats:
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], ndmin=pixels.ndim) / 4
    return as_floats(ndimage.correlate(pixels, cross, mode="mirror"))


def _filtered(values: Array, response: Array) -> Array:
    """``response`` has a factor for each cosine coefficient of the last axes."""
    axes = [axis for axis in range(-response.ndim, 0) if response.shape[axis] > 1]
    return np.asarray(fft.idctn(fft.dctn(values, axes=axes) * response, axes=axes) if axes else values * response)


class HeldOut:
    """Scores denoisers on one recording, ``(..., frame, y, x)``.

    Run a method on ``raw`` and on ``masked``, with one noise model for both. NaN and blank rows are left out. A network
    must not have been trained on these very frames.

    Attributes:
        masked: The recording with its held-out pixels replaced.
        noise: The raw frames' own error. It is NaN where there is no noise, or a side is under `SMALLEST_SIDE`.
        correlated: The axes along which the noise is, of "t", "y" and "x". Along both y and x, it is hard to tell from
            a scene that changes fast, and the uncertainty may be infinite.

    Example:
        >>> held_out = HeldOut(raw)
        >>> error = held_out.error(denoise(raw), denoise(held_out.masked))
        >>> gain = 10 * np.log10(held_out.noise.value / error.value)
    """

    def __init__(self, raw: Array, seed: int = 0) -> None:
        self._pixels = _without_blanks(raw)
        self._known = ~np.isnan(self._pixels)
        removed = self._pixels - _mean_of_neighbours(self._pixels)
        held = _scattered(raw.shape, np.random.default_rng(seed)) & ~np.isnan(removed)
        removed[~held] = 0
        self.masked, self.noise, self.correlated = as_floats(raw - removed), SquaredError(math.nan, math.nan), ""
        if min(raw.shape[-2:]) < SMALLEST_SIDE or not removed.any():
            return
        filled, share = _filled(self._pixels), float(self._known.mean())
        floor = noise_floor(filled)
        # What was removed also holds some signal. The finest detail is a sample of each pixel's noise that holds none.
        own_noise = held * _filtered(filled, finest_detail(raw.shape[-2:]))
        squares, overlap = own_noise[held].astype(float) ** 2, np.sum(own_noise * removed, dtype=float)
        if overlap <= 0 or floor.variance <= 0:
            return
        # Noise that is concentrated in a few bright pixels is measured less well.
        unevenness = max(math.sqrt(np.mean(squares**2) / 3) / squares.mean(), 1)
        self.noise = SquaredError(floor.variance / share, math.hypot(unevenness * floor.scatter, floor.doubt) / share)
        self.correlated = floor.correlated
        # Correlated noise is also kept through the pixels nearby, so the change there counts by their covariance.
        self._weights = as_floats(_filtered(own_noise, floor.spectrum) / (share * overlap))

    def error(self, result: Array, masked_result: Array) -> SquaredError:
        """The error of a method that gave ``result`` for the raw pixels, and ``masked_result`` for ``masked``."""
        if math.isnan(self.noise.value):
            return self.noise
        residual = np.mean((as_floats(result) - self._pixels) ** 2, where=self._known, dtype=float)
        terms = np.where(self._known, self._weights * (as_floats(result) - masked_result), 0)
        kept, scatter = terms.sum(dtype=float), math.sqrt(np.sum(terms**2, dtype=float))
        uncertainty = math.hypot(self.noise.uncertainty, 2 * scatter, 2 * _KEPT_ACCURACY * kept)
        return SquaredError(float(residual - self.noise.value + 2 * kept), uncertainty)
