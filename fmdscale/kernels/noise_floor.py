"""The noise's variance in a movie, measured where its spectrum holds no signal.

A point-spread function passes next to nothing near the highest frequency of a well-sampled image. Along an axis on
which the noise is independent, its spectrum is flat, so the level found there holds at every frequency.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from fmdscale.kernels.types import Array, Floats, as_floats

# As shares of the highest frequency.
_FINE = 0.75  # across a frame: beyond the optics
_FAST = 0.25  # from frame to frame: leaves out the fine detail and fixed patterns that stand still
_FASTEST = 0.6

_SIGNIFICANT = 3.5  # standard errors
_STRONG = 0.05  # a correlation that fine detail of the scene is unlikely to mimic
_FAR = 3  # pixels: further than interpolation spreads noise, and nearer than a point's image ends
_MOST_SIGNAL = 0.05  # of the variance; past this, it is too uncertain to allow for


class Floor(NamedTuple):
    """The noise that was measured in a movie: its variance, how certain that is, and how it is correlated."""

    variance: float
    scatter: float  # its standard error, as an estimate of the noise in these very pixels
    doubt: float  # how far signal or weak correlation may have moved it
    correlated: str  # the axes along which the noise is, of "t", "y" and "x"
    spectrum: Floats  # the variance of each cosine coefficient; it broadcasts against (frame, y, x)


def _frequencies(size: int) -> Array:
    return np.arange(size) / size


def finest_detail(shape: tuple[int, ...]) -> Array:
    """True for the cosine coefficients of a frame that lie beyond the optics."""
    return np.asarray(np.hypot(_frequencies(shape[0])[:, None], _frequencies(shape[1])) >= _FINE)


def _correlation(profile: Array, count: int) -> float:
    """Of adjacent pixels, from the power along one axis; 0 if ``count`` coefficients could give it by chance."""
    cosines = np.cos(np.pi * _frequencies(len(profile)))
    found = float(profile @ (cosines - cosines.mean()) / max(profile.sum(), 1e-30))
    return found if abs(found) > _SIGNIFICANT / math.sqrt(count) else 0.0


def _is_shared_by_frames(profile: Array, count: int) -> bool:
    """Whether the power of the finest detail falls with the temporal frequency, as after a running mean."""
    speed = _frequencies(len(profile))
    fast, fastest = profile[(speed >= _FAST) & (speed < _FASTEST)], profile[speed >= _FASTEST]
    if min(len(fast), len(fastest)) == 0:
        return False
    chance = _SIGNIFICANT * math.sqrt(2 / count * (1 / len(fast) + 1 / len(fastest)))
    return bool(fast.mean() > fastest.mean() * (1 + max(chance, _STRONG)))


def _signal_among(power: Array) -> float:
    """About how much of this spatial spectrum's variance is signal, which is alike over more pixels than noise is."""
    covariance = fft.idctn(np.pad(power, (0, 1), mode="edge"), type=1)
    lags = np.maximum(*np.indices(covariance.shape))
    signal = 5 * float(abs(covariance[(lags == _FAR) | (lags == _FAR + 1)]).max())
    return signal if signal < _MOST_SIGNAL * covariance[0, 0] else math.inf


def noise_floor(frames: Floats) -> Floor:
    """Measure the noise in frames ``(..., frame, y, x)`` that hold no NaN."""
    centred = frames - frames.mean(dtype=float).astype(np.float32)
    power = np.square(fft.dctn(centred, axes=(-3, -2, -1), norm="ortho")).reshape(-1, *frames.shape[-3:])
    stacks, power = len(power), power.mean(axis=0)
    speed, down, across = map(_frequencies, power.shape)
    fine = finest_detail(power.shape[1:])
    in_time = power.mean(axis=(1, 2), where=fine, dtype=float)
    shared = _is_shared_by_frames(in_time, stacks * int(fine.sum()))
    used = speed >= (speed[1] if shared else min(_FAST, speed[-1]))
    spatial, repeats = power[used].mean(axis=0, dtype=float), stacks * int(used.sum())

    rows, columns = spatial[down >= _FINE], spatial[:, across >= _FINE]
    along_x, along_y = rows.mean(axis=0), columns.mean(axis=1)
    in_x, in_y = _correlation(along_x, repeats * rows.size), _correlation(along_y, repeats * columns.size)
    weaker = min(abs(in_x), abs(in_y))
    doubt = 2 * weaker * along_x.mean()
    if weaker > _STRONG:
        # Only the frames are independent, and whatever changes as fast as the noise counts as noise.
        fastest = speed >= min(_FASTEST, speed[-1])
        correlated, spectrum, count = "yx", power[fastest].mean(axis=0, dtype=float), stacks * fastest.sum() * fine.size
        doubt = math.inf if shared or len(speed) == 1 else _signal_among(spectrum)
        doubt += abs(spatial.mean() - spectrum.mean())  # noise would be as strong at the other speeds
    elif abs(in_x) > weaker:
        correlated, spectrum, count = "x", along_x[None], repeats * rows.size
    elif abs(in_y) > weaker:
        correlated, spectrum, count = "y", along_y[:, None], repeats * columns.size
    else:
        correlated, spectrum, count = "", spatial[fine].mean().reshape(1, 1), repeats * fine.sum()
    if shared:
        in_time[0] = in_time[1]  # the mean frame also holds the scene's fine detail
        correlated, spectrum = "t" + correlated, spectrum * (in_time / in_time[used].mean())[:, None, None]
    variance = float(spectrum.mean())
    if not shared:
        doubt = max(doubt, variance - spatial.mean())  # there cannot be more noise than all that changes fast
    # Strong frequencies outweigh the others, so fewer count.
    scatter = math.sqrt(2 * max(1 / count - 1 / frames.size, 0) * np.mean(spectrum**2))
    return Floor(variance, scatter, float(doubt), correlated, as_floats(spectrum))
