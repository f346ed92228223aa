"""The Poisson-Gaussian likelihood (Zhang et al. 2019, eq. 3), and its maximum."""

import math

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.threads import parallel_map
from fmdscale.kernels.types import Array

_LOG_FACTORIAL = np.array([math.lgamma(k + 1) for k in range(4096)])
_RUN = 2**16  # pixels that one thread takes at a time
_DARKEST = 1e-9  # photons
_NEGLIGIBLE = 22.0  # terms this far under the largest, in log space
_LEAST_READ_NOISE = 1e-3  # photons; without any, the density is a comb of spikes


@inline
def _log_term(k: float, log_photons: float, counts: float, precision: float) -> float:
    log_factorial = _LOG_FACTORIAL[int(k)] if k < len(_LOG_FACTORIAL) else math.lgamma(k + 1)
    return k * log_photons - log_factorial - 0.5 * precision * (counts - k) ** 2


@inline
def _posterior(photons: float, counts: float, precision: float) -> tuple[float, float, float]:
    """Sum over the photon number, outward from near its mode: the log of the sum, and two moments of it."""
    log_photons = math.log(photons)
    mode = max((1 + precision * counts) / (precision + 1 / photons), 0.5)
    for _ in range(2):
        slope = log_photons - math.log(mode + 0.5) + precision * (counts - mode)
        mode = max(mode + slope / (1 / (mode + 0.5) + precision), 0.0)
    width = (1 / (mode + 0.5) + precision) ** -0.5
    # A wide, smooth bump is summed as exactly from every few terms.
    step = max(np.floor(0.9 * width), 1.0) if mode > 7 * width else 1.0
    start = np.rint(mode)
    peak = _log_term(start, log_photons, counts, precision)
    total, first, second = 1.0, counts - start, (counts - start) ** 2
    for direction in (step, -step):
        k = start + direction
        while k >= 0:
            term = _log_term(k, log_photons, counts, precision) - peak
            if not term > -_NEGLIGIBLE:
                break
            if term > 0:  # the mode was further on
                scale = math.exp(-term)
                total, first, second, peak, term = (
                    total * scale,
                    first * scale,
                    second * scale,
                    peak + term,
                    0.0,
                )
            weight = math.exp(term)
            total, first, second = (
                total + weight,
                first + weight * (counts - k),
                second + weight * (counts - k) ** 2,
            )
            k += direction
    return peak + math.log(total * step) - photons, first / total, second / total


@kernel
def _evaluate(noisy: Array, clean: Array, a: float, deviation: float, offset: float) -> tuple[float, Array, Array]:
    """The log-likelihood, its gradient by log a, log deviation and offset, and Fisher's information."""
    precision = (a / deviation) ** 2
    total, gradient, information, score = 0.0, np.zeros(3), np.zeros((3, 3)), np.empty(3)
    for i in range(len(noisy)):
        photons, counts = max((clean[i] - offset) / a, _DARKEST), (noisy[i] - offset) / a
        log_sum, excess, excess_squared = _posterior(photons, counts, precision)
        total += log_sum
        by_photons = (counts - excess) / photons - 1 if photons > _DARKEST else 0.0
        score[0] = precision * (counts * excess - excess_squared) - by_photons * photons
        score[1] = precision * excess_squared - 1
        score[2] = (precision * excess - by_photons) / a
        for row in range(3):
            gradient[row] += score[row]
            for column in range(3):
                information[row, column] += score[row] * score[column]
    return total - len(noisy) * math.log(deviation * math.sqrt(2 * math.pi)), gradient, information


def known_pairs(frame: Array, reference: Array) -> tuple[Array, Array]:
    frame, reference = np.broadcast_arrays(frame, reference)
    known = np.isfinite(frame) & np.isfinite(reference)
    return frame[known].astype(np.float64), reference[known].astype(np.float64)


def log_likelihood(frame: Array, reference: Array, noise: NoiseModel) -> float:
    """The mean over pixels."""
    noisy, clean = known_pairs(frame, reference)
    if not (noise.is_noisy and len(noisy)):
        return math.nan
    if noise.a == 0:
        return float(-np.mean((noisy - clean) ** 2) / (2 * noise.b) - math.log(2 * math.pi * noise.b) / 2)
    deviation = max(math.sqrt(noise.read_variance), _LEAST_READ_NOISE * noise.a)
    runs = [slice(start, start + _RUN) for start in range(0, len(noisy), _RUN)]
    totals = parallel_map(lambda run: _evaluate(noisy[run], clean[run], noise.a, deviation, noise.offset)[0], runs)
    return float(sum(totals) / len(noisy))


def _climb(noisy: Array, clean: Array, point: Array, free: int) -> tuple[float, Array]:
    """Fisher scoring on the first ``free`` parameters, halving each step until it gains."""

    def at(point: Array) -> tuple[float, Array, Array]:
        return _evaluate(noisy, clean, math.exp(point[0]), math.exp(point[1]), float(point[2]))

    value, gradient, information = at(point)
    for _ in range(40):
        step = np.zeros(3)
        step[:free] = np.linalg.lstsq(information[:free, :free], gradient[:free])[0]
        if step @ gradient < 0.01:  # a tenth of a standard error
            break
        step /= max(np.abs(step[:2]).max() / 0.7, 1)
        for _ in range(8):
            moved = point + step
            moved[1] = max(moved[1], moved[0] + math.log(_LEAST_READ_NOISE))
            if (trial := at(moved))[0] > value:
                break
            step /= 2
        else:
            break
        point, (value, gradient, information) = moved, trial
    return value, point


def maximise_likelihood(noisy: Array, clean: Array, start: NoiseModel, fit_offset: bool) -> NoiseModel:
    """With little read noise the density has a peak for each photon number, and the likelihood many
    maxima. So some pixels first choose between a smooth start and the moments' own."""
    free, stride = 3 if fit_offset else 2, len(noisy) // 8192 + 1
    some = np.ascontiguousarray(noisy[::stride]), np.ascontiguousarray(clean[::stride])
    deviations = {max(math.sqrt(start.read_variance), least * start.a) for least in (0.1, 0.4)}
    trials = [
        _climb(*some, np.array([math.log(start.a), math.log(deviation), start.offset]), free)
        for deviation in sorted(deviations)
    ]
    log_a, log_deviation, offset = _climb(noisy, clean, max(trials, key=lambda trial: trial[0])[1], free)[1]
    a = math.exp(log_a)
    return NoiseModel(a, math.exp(2 * log_deviation) - a * float(offset), float(offset))
