"""How much nearer the scene a denoised frame is than the raw one, from repeated captures of a still scene.

The mean of all captures holds the frame's own noise, which flatters the raw frame and any light smoothing. So the
truth is the mean of the *other* captures, and the variance that is left in that mean is taken off both errors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.types import Array

_SCORED_FRAMES = 4
_TILE = 8  # wider than noise is correlated, so tiles are nearly independent
_FEWEST_TILES = 16
_MOST_UNCERTAIN = 0.15  # standard error of the result's error, as a share of it
MOST_UNCERTAIN_RERUN = 0.3  # the same where a method is run again, whose errors are far smaller
_DIMMEST = 0.3  # of the mean brightness: a capture under this is a dropped frame
_MOST_CORRELATION = 0.15  # of neighbouring pixels
_SPOT_CORRELATION = 0.5  # two pixels apart, for a spot with a sigma of 1.2
_LEAK = 0.03, 6.0  # the share of another capture's noise in a result, and its standard errors
_COARSE, _LEAST_FOLLOWED = 32, 0.6  # pixels, and a share of the noise in the means of such squares
_NUDGE = 0.1  # of the deviation of the noise in the mean of all captures

MIXES_CAPTURES = "the result mixes captures, so the others are no independent truth"


class Gain(NamedTuple):
    """How much a result improves on the raw frame, or why that could not be measured.

    ``worth`` is the raw frame's squared error over the result's: a mean of that many captures is as good.
    """

    worth: float = np.nan
    uncertainty: float = np.nan  # the standard error of `worth`
    withheld: str = ""  # why there is no figure

    @property
    def decibels(self) -> float:
        return float(10 * np.log10(self.worth))


def _tiles(values: Array, side: int = _TILE) -> Array:
    """Means of whole tiles, along the last axis. One NaN makes its tile NaN."""
    *lead, rows, columns = (*values.shape[:-2], *(size // side for size in values.shape[-2:]))
    tiles = values[..., : rows * side, : columns * side].reshape(*lead, rows, side, columns, side)
    return np.asarray(tiles.mean(axis=(-3, -1))).reshape(*lead, rows * columns)


def _brightness(tiles: Array) -> tuple[Array, Array]:
    """Each capture as ``scale * mean + shift``, since bleaching and flicker are not noise."""
    mean = tiles.mean(axis=0, dtype=np.float64)
    centred = mean - mean.mean()
    scale = tiles @ centred / (centred @ centred) if centred.any() else np.ones(len(tiles))
    shift = tiles.mean(axis=1, dtype=np.float64) - scale * mean.mean()
    return scale.astype(np.float32)[:, None, None], shift.astype(np.float32)[:, None, None]


def _holds_noise_of(result: Array, deviations: Array) -> bool:
    """Whether the result follows another capture's noise. Judged at the finest scale, where drift hardly shows."""
    fine, noise = (np.diff(np.diff(values, axis=-1), axis=-2) for values in (result, deviations))
    products, energies = _tiles(fine * noise), _tiles(noise**2)
    known = np.isfinite(products).all(axis=0)
    products, energies = products[:, known], energies[:, known]
    share, errors = _LEAK
    chance = errors * np.sqrt((products**2).sum(axis=1))
    return bool((products.sum(axis=1) > np.maximum(share * energies.sum(axis=1), chance)).any())


def _is_steadier_than_raw(raw: Array, denoised: Array) -> bool:
    """Whether the means of large squares hardly follow their own capture, and have no other noise instead."""
    side = min(max(min(raw.shape[1:]) // 4, _TILE), _COARSE)
    means = np.stack([_tiles(run, side) for run in (raw, denoised)])
    means = means[..., np.isfinite(means).all(axis=(0, 1))]
    flicker = np.linalg.qr(np.stack([means[0].mean(axis=0), np.ones(means.shape[-1])], axis=1))[0]
    before, after = np.diff(means - means @ flicker @ flicker.T, axis=1)
    total, followed, varied = np.sum(before**2), np.sum(before * after), np.sum(after**2)
    return bool(followed < _LEAST_FOLLOWED * total and varied < 2 * followed + _LEAK[0] * total)


def _noise_sample(captures: Array) -> Array:
    """An image of noise alone, with the captures' mean variance and their correlation."""
    signs = (-1.0) ** np.arange(len(captures))
    signs -= signs.mean()
    return np.asarray(np.nan_to_num(np.tensordot(signs / np.linalg.norm(signs), captures, 1)))


def _changing_variance(captures: Array) -> tuple[float, float]:
    """How much the scene differs between captures, as from spots too faint to show as motion, and the standard error.

    Unlike noise, such changes are alike in pixels that are two apart. Strongly correlated noise hides them.
    """
    deviations = np.nan_to_num(captures - captures.mean(axis=0))
    variance = float(np.mean(deviations**2, dtype=float))

    def covariance(lag: int) -> float:
        pairs = (deviations[:, lag:], deviations[:, :-lag]), (deviations[..., lag:], deviations[..., :-lag])
        return min(float(np.mean(one * other, dtype=float)) for one, other in pairs)

    if covariance(1) > _MOST_CORRELATION * variance:
        return 0.0, 0.0
    return covariance(2) / _SPOT_CORRELATION, variance / deviations.size**0.5 / _SPOT_CORRELATION


def _errors(captures: Array, own: int, result: Array) -> Array:
    """Unbiased squared errors of a capture and of its result, by tile."""
    others = np.delete(captures, own, axis=0)
    truth = others.mean(axis=0)
    noise = (others if len(others) > 1 else captures).var(axis=0, ddof=1)
    return _tiles((np.stack([captures[own], result]) - truth) ** 2 - noise / len(others))


def _mixed_errors(captures: Array, own: int, result: Array, kept: Array) -> Array:
    """As `_errors`, for a result that shares noise with the mean of all captures. ``kept`` is their covariance."""
    noise = captures.var(axis=0, ddof=1)
    return _tiles(np.stack([noise, (result - captures.mean(axis=0)) ** 2 - noise / len(captures) + 2 * kept]))


def _usable(raw: Array) -> list[int]:
    """Without repeated, blank and absent captures."""
    first_seen = {frame.tobytes(): at for at, frame in reversed(list(enumerate(raw)))}
    return sorted(at for at in first_seen.values() if np.fmax.reduce(raw[at], None) > np.fmin.reduce(raw[at], None))


def measure_gain(raw: Array, denoised: Array, nudged: Callable[[Array], Array] | None = None) -> Gain:
    """Both are ``(capture, y, x)``, a short run of consecutive captures.

    Args:
        nudged: For a method that mixes captures: its result when the given images are added to ``raw``. How far that
            follows a sample of real noise, added to every capture, shows how much of their mean's noise it keeps
            (Stein 1981).
    """
    kept, count = _usable(raw), len(raw)
    if len(kept) < 2:
        return Gain(withheld="there are fewer than two distinct captures")
    raw, denoised = (np.where(np.isfinite(run[kept]), run[kept], np.nan).astype(np.float32) for run in (raw, denoised))
    tiles = _tiles(raw)
    known = np.isfinite(tiles).all(axis=0)
    if known.sum() < _FEWEST_TILES:
        return Gain(withheld="there are too few pixels")
    scale, shift = _brightness(tiles[:, known])
    if scale.min() < _DIMMEST:
        return Gain(withheld="the captures differ too much in brightness")
    raw, denoised = (raw - shift) / scale, (denoised - shift) / scale
    scored = range(len(raw))[max(len(raw) - _SCORED_FRAMES, 0) // 2 :][:_SCORED_FRAMES]
    others = np.delete(raw, scored[0], axis=0)
    if nudged:
        probe, step = _noise_sample(raw), _NUDGE / len(raw) ** 0.5
        nudges = np.zeros((count, *probe.shape), np.float32)
        nudges[kept] = step * probe * scale
        followed = ((nudged(nudges)[kept] - shift) / scale - denoised) * probe / (step * len(raw))
        each = [_mixed_errors(raw, own, denoised[own], followed[own]) for own in scored]
    elif _is_steadier_than_raw(raw, denoised) or _holds_noise_of(denoised[scored[0]], others - others.mean(axis=0)):
        return Gain(withheld=MIXES_CAPTURES)
    else:
        each = [_errors(raw, own, denoised[own]) for own in scored]
    errors = np.array(each, np.float64).mean(axis=0)
    before, after = errors[:, np.isfinite(errors).all(axis=0)]
    if len(before) < _FEWEST_TILES:
        return Gain(withheld="the result lacks most of these pixels")
    if min(before.sum(), after.sum()) > 0:
        worth = before.sum() / after.sum()
        uncertainty = np.sqrt(((before - worth * after) ** 2).sum()) / after.sum()
        change, doubt = np.array(_changing_variance(raw)) / after.mean()
        limit = MOST_UNCERTAIN_RERUN if nudged else _MOST_UNCERTAIN
        if change - 2 * doubt > limit:
            return Gain(withheld="the scene changes")
        if uncertainty <= limit * worth and doubt <= 2 * limit:
            return Gain(float(worth), float(uncertainty))
    return Gain(withheld="there are too few captures or pixels to measure so small an error")
