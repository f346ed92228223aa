"""From evidence to a noise model: a robust likelihood fit of variance against level."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.noise.model import WHITE, NoiseModel, assumed_offset
from fmdscale.kernels.types import Array

# No detector is linear to better than this, so a huge dark background cannot outvote the signal.
_MODEL_ERROR = 0.03
_OUTLIER = 2.5  # standard errors
_STARTING_POINTS = 24
_MOST_POINTS = 4096

NO_SLOPE = "too little contrast for a slope: constant variance"


class Line(NamedTuple):
    a: float
    b: float
    has_slope: bool

    def variance(self, levels: Array) -> Array:
        return self.a * levels + self.b


class Calibration(NamedTuple):
    noise: NoiseModel
    estimator: str
    motion: float
    note: str
    pieces: str = ""  # as `Pieces.as_text` gives them, where the gain or offset changes


def _misfit(variance: Array, predicted: Array, error: Array) -> Array:
    return np.asarray((np.log(np.maximum(predicted / variance, 1e-6)) / (_OUTLIER * error)) ** 2)


def _best_chord(level: Array, variance: Array, error: Array) -> Array:
    """Of the lines through two points, the one that most others agree with."""
    picks = np.argsort(level, kind="stable")[np.linspace(0, len(level) - 1, _STARTING_POINTS).astype(int)]
    first, second = (picks[index] for index in np.triu_indices(len(picks)))
    run = level[second] - level[first]
    slope = np.divide(variance[second] - variance[first], run, out=np.zeros_like(run), where=run > 0)
    lines = variance[first, None] + np.maximum(slope, 0)[:, None] * (level - level[first, None])
    step = len(level) // _MOST_POINTS + 1
    loss = np.log1p(_misfit(variance[::step], lines[:, ::step], error[::step])).sum(axis=1)
    return np.asarray(lines[loss.argmin()])


def fit_line(curve: Array, level_error: float = 0.0) -> Line:
    """Reweighted least squares, which is maximum likelihood for variances, with outliers played down."""
    level, variance, samples = curve.T
    error = np.sqrt(2 / samples + _MODEL_ERROR**2)
    predicted = _best_chord(level, variance, error)
    for _ in range(8):
        scale = np.maximum(predicted, variance / 4)
        weight = 1 / (error * scale) ** 2 / (1 + _misfit(variance, predicted, error))
        centre, mean = np.average(level, weights=weight), np.average(variance, weights=weight)
        leverage = (weight * (level - centre) ** 2).sum()
        slope = (weight * (level - centre) * variance).sum() / leverage if leverage > 0 else 0.0
        predicted = mean + slope * (level - centre)
    if slope * np.sqrt(leverage) > 3 and np.ptp(level) > 10 * level_error:
        return Line(float(slope), float(mean - slope * centre), True)
    agreement = samples / (1 + _misfit(variance, predicted, error))
    return Line(0.0, float(np.average(variance, weights=agreement)), False)


def fit_noise(evidence: Sequence[Evidence], offset: float | None = None) -> Calibration:
    """One model for these stacks. It is NaN, with the reason, when none of them shows its noise."""
    if models := [entry for entry in evidence if entry.fitted]:
        a, b, mean_offset = map(float, np.mean([entry.fitted[:3] for entry in models if entry.fitted], axis=0))
        return Calibration(NoiseModel(a, b, mean_offset), models[0].estimator, np.nan, models[0].note)
    found = [entry for entry in evidence if len(entry.curve)]
    if not found:
        reason = next((entry.note for entry in evidence if entry.note), "")
        return Calibration(NoiseModel(np.nan, np.nan, np.nan, WHITE * np.nan), "none", np.nan, reason)
    line = fit_line(np.concatenate([entry.curve for entry in found]), float(np.median([e.level_error for e in found])))
    weights = [entry.curve[:, 2].sum() for entry in found]
    spectrum = np.average([entry.spectrum for entry in found], axis=0, weights=weights)
    motions = [entry.motion for entry in found if not np.isnan(entry.motion)]
    estimators = [entry.estimator for entry in found]
    noise = NoiseModel(line.a, line.b, assumed_offset(line.a, line.b) if offset is None else offset, spectrum)
    note = next((entry.note for entry in found if entry.note), "" if line.has_slope else NO_SLOPE)
    return Calibration(noise, max(sorted(set(estimators)), key=estimators.count), max(motions, default=np.nan), note)
