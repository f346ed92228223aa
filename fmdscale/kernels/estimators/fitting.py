"""From evidence to a noise model: a robust likelihood fit of variance against level."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.noise.model import WHITE, NoiseModel, assumed_offset
from fmdscale.kernels.types import Array

# No detector is linear to better than this, so a huge dark background cannot outvote the signal.
_MODEL_ERROR = 0.03
_OUTLIER = 2.5  # standard errors
_CLEAR_SLOPE = 2.0  # standard errors
_UNDER_ZERO = 0.5  # times `a`: how far under the level of zero variance read noise can take a tenth of the pixels
_STARTING_POINTS = 24
_MOST_POINTS = 4096

NO_SLOPE = "too little contrast for a slope: constant variance"


_Levels = TypeVar("_Levels", float, Array)


class Line(NamedTuple):
    """``variance = a * level + b``. Without ``has_slope``, no contrast showed ``a``, which is then 0."""

    a: float
    b: float
    has_slope: bool

    def variance(self, levels: _Levels) -> _Levels:
        return self.a * levels + self.b


class Calibration(NamedTuple):
    """A noise model, with how it was found. Its fields become the variables that `estimate_noise` returns."""

    noise: NoiseModel
    estimator: str
    motion: float
    note: str
    pieces: str = ""  # as `Pieces.as_text` gives them, where the gain or offset changes


@inline
def _misfit(variance: float, predicted: float, error: float) -> float:
    return (math.log(max(predicted / variance, 1e-6)) / (_OUTLIER * error)) ** 2


@kernel
def _best_chord(level: Array, variance: Array, error: Array, picks: Array) -> Array:
    """Of the lines through two of the picked points, the one that most others agree with."""
    least, best = np.inf, variance.copy()
    for rank, first in enumerate(picks):
        for second in picks[rank:]:
            run = level[second] - level[first]
            slope = max((variance[second] - variance[first]) / run, 0.0) if run > 0 else 0.0
            loss = 0.0
            for i in range(0, len(level), len(level) // _MOST_POINTS + 1):
                predicted = variance[first] + slope * (level[i] - level[first])
                loss += math.log1p(_misfit(variance[i], predicted, error[i]))
                if loss >= least:
                    break
            if loss < least:
                least, best = loss, variance[first] + slope * (level - level[first])
    return best


@kernel
def _refine(level: Array, variance: Array, error: Array, predicted: Array) -> tuple[float, float, float, float, Array]:
    """The slope, the mean level and variance, the slope over its standard error, and how well each point agrees."""
    agreement = np.empty(len(level))
    for _ in range(8):
        for i in range(len(level)):
            agreement[i] = 1 / (1 + _misfit(variance[i], predicted[i], error[i]))
        weight = agreement / (error * np.maximum(predicted, variance / 4)) ** 2
        centre, mean = (weight * level).sum() / weight.sum(), (weight * variance).sum() / weight.sum()
        leverage = (weight * (level - centre) ** 2).sum()
        slope = (weight * (level - centre) * variance).sum() / leverage if leverage > 0 else 0.0
        predicted = mean + slope * (level - centre)
    return slope, centre, mean, slope * math.sqrt(leverage), agreement


def steepest_slope(above: Array | float, variance: Array | float) -> Array:
    """The most that ``a`` can be, given the variance at a level this far above the darkest tenth of the pixels.

    A steeper line would give those pixels less than no variance. It is infinite where the level is within the
    noise of them, as in dim images.
    """
    room = np.maximum(above, 0) ** 2 - 4 * _UNDER_ZERO * np.asarray(variance)
    return np.where(room > 0, (above - np.sqrt(np.maximum(room, 0))) / (2 * _UNDER_ZERO), np.inf)


def fit_line(curve: Array, level_error: float = 0.0, darkest: float = np.inf) -> Line:
    """Reweighted least squares, which is maximum likelihood for variances, with outliers played down."""
    level, variance, samples = np.array(curve.T, np.float64, order="C")
    error = np.sqrt(2 / samples + _MODEL_ERROR**2)
    ranks = np.unique(np.linspace(0, len(level) - 1, _STARTING_POINTS).astype(np.intp))
    start = _best_chord(level, variance, error, np.argsort(level, kind="stable")[ranks])
    slope, centre, mean, significance, agreement = _refine(level, variance, error, start)
    if significance > _CLEAR_SLOPE and np.ptp(level) > 10 * level_error:
        slope = min(slope, float(steepest_slope(centre - darkest, mean)))
        return Line(slope, mean - slope * centre, True)
    return Line(0.0, float(np.average(variance, weights=samples * agreement)), False)


def line_of(evidence: Evidence) -> Line:
    """The line through one stack's curve, which must not be empty."""
    return fit_line(evidence.curve, evidence.level_error, evidence.darkest)


def fit_noise(evidence: Sequence[Evidence], offset: float | None = None) -> Calibration:
    """One model for these stacks. It is NaN, with the reason, when none of them shows its noise."""
    if models := [entry for entry in evidence if entry.fitted]:
        a, b, mean_offset = map(float, np.mean([entry.fitted[:3] for entry in models if entry.fitted], axis=0))
        return Calibration(NoiseModel(a, b, mean_offset), models[0].estimator, np.nan, models[0].note)
    found = [entry for entry in evidence if len(entry.curve)]
    if not found:
        reason = next((entry.note for entry in evidence if entry.note), "")
        return Calibration(NoiseModel(np.nan, np.nan, np.nan, WHITE * np.nan), "none", np.nan, reason)
    level_error, darkest = float(np.median([e.level_error for e in found])), max(e.darkest for e in found)
    line = fit_line(np.concatenate([entry.curve for entry in found]), level_error, darkest)
    weights = [entry.curve[:, 2].sum() for entry in found]
    spectrum = np.average([entry.spectrum for entry in found], axis=0, weights=weights)
    motions = [entry.motion for entry in found if not np.isnan(entry.motion)]
    estimators = [entry.estimator for entry in found]
    noise = NoiseModel(line.a, line.b, assumed_offset(line.a, line.b) if offset is None else offset, spectrum)
    note = next((entry.note for entry in found if entry.note), "" if line.has_slope else NO_SLOPE)
    estimator = max(sorted(set(estimators)), key=estimators.count)
    pieces = evidence[0].pieces if len(evidence) == 1 else ""  # a pool is one model, by the user's choice
    return Calibration(noise, estimator, max(motions, default=np.nan), note, pieces)
