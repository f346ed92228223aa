"""How much nearer the scene a denoised frame is than the raw one, from repeated captures of a still scene.

The mean of all captures holds the frame's own noise, which flatters the raw frame and any light smoothing. So the
truth is the mean of the *other* captures, and the variance that is left in that mean is taken off both errors.
"""

from typing import NamedTuple

import numpy as np

from fmdscale.kernels.types import Array

_SCORED_FRAMES = 4
_TILE = 8  # wider than noise is correlated, so tiles are nearly independent
_FEWEST_TILES = 16
_MOST_UNCERTAIN = 0.15  # standard error of the result's error, as a share of it
_DIMMEST = 0.3  # of the mean brightness: a capture under this is a dropped frame
_MOST_CORRELATION = 0.15  # of neighbouring pixels
_SPOT_CORRELATION = 0.5  # two pixels apart, for a spot with a sigma of 1.2
_LEAK = 0.03, 6.0  # the share of another capture's noise in a result, and its standard errors


class Gain(NamedTuple):
    """``worth`` is the raw frame's squared error over the result's: a mean of that many captures is as good."""

    worth: float = np.nan
    uncertainty: float = np.nan  # the standard error of `worth`
    withheld: str = ""  # why there is no figure

    @property
    def decibels(self) -> float:
        return float(10 * np.log10(self.worth))


def _tiles(values: Array) -> Array:
    """Means of whole tiles, along the last axis. One NaN makes its tile NaN."""
    *lead, rows, columns = (*values.shape[:-2], *(size // _TILE for size in values.shape[-2:]))
    tiles = values[..., : rows * _TILE, : columns * _TILE].reshape(*lead, rows, _TILE, columns, _TILE)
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


def _usable(raw: Array) -> list[int]:
    """Without repeated, blank and absent captures."""
    first_seen = {frame.tobytes(): at for at, frame in reversed(list(enumerate(raw)))}
    return sorted(at for at in first_seen.values() if np.fmax.reduce(raw[at], None) > np.fmin.reduce(raw[at], None))


def measure_gain(raw: Array, denoised: Array) -> Gain:
    """Both are ``(capture, y, x)``, a short run of consecutive captures."""
    kept = _usable(raw)
    if len(kept) < 2:
        return Gain(withheld="there are fewer than two distinct captures")
    raw, denoised = (np.where(np.isfinite(run[kept]), run[kept], np.nan).astype(np.float32) for run in (raw, denoised))
    tiles, shared = _tiles(raw), np.array_equal(denoised[0], denoised[1], equal_nan=True)
    known = np.isfinite(tiles).all(axis=0)
    if known.sum() < _FEWEST_TILES:
        return Gain(withheld="there are too few pixels")
    scale, shift = _brightness(tiles[:, known])
    if scale.min() < _DIMMEST:
        return Gain(withheld="the captures differ too much in brightness")
    raw, denoised = (raw - shift) / scale, (denoised - shift) / scale
    scored = range(len(raw))[max(len(raw) - _SCORED_FRAMES, 0) // 2 :][:_SCORED_FRAMES]
    others = np.delete(raw, scored[0], axis=0)
    if shared or _holds_noise_of(denoised[scored[0]], others - others.mean(axis=0)):
        return Gain(withheld="the result mixes captures, so the others are no independent truth")
    errors = np.array([_errors(raw, own, denoised[own]) for own in scored], np.float64).mean(axis=0)
    before, after = errors[:, np.isfinite(errors).all(axis=0)]
    if len(before) < _FEWEST_TILES:
        return Gain(withheld="the result lacks most of these pixels")
    if min(before.sum(), after.sum()) > 0:
        worth = before.sum() / after.sum()
        uncertainty = np.sqrt(((before - worth * after) ** 2).sum()) / after.sum()
        change, doubt = np.array(_changing_variance(raw)) / after.mean()
        if change - 2 * doubt > _MOST_UNCERTAIN:
            return Gain(withheld="the scene changes")
        if uncertainty <= _MOST_UNCERTAIN * worth and doubt <= 2 * _MOST_UNCERTAIN:
            return Gain(float(worth), float(uncertainty))
    return Gain(withheld="there are too few captures or pixels to measure so small an error")
