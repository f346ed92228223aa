"""What an estimator found in one stack, in a form that pools across stacks."""

from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from fmdscale.kernels.noise.model import WHITE, NoiseModel
from fmdscale.kernels.types import Array

_LEVELS = 32
_FEWEST_SAMPLES = 60
_MOST_CLIPPED = 0.12
_GUESSED_SAMPLES = 160  # the weight of a guessed point: enough for a slope, and little in a pool


@dataclass(frozen=True)
class Evidence:
    """What an estimator measured in one stack.

    ``curve`` has a row for each brightness: the level, its variance, and the number of samples behind that variance.
    """

    estimator: str = "none"
    curve: Array = field(default_factory=lambda: np.empty((0, 3)))
    level_error: float = 0.0  # how far noise alone scatters the levels
    spectrum: Array = field(default_factory=lambda: WHITE)
    motion: float = np.nan
    note: str = ""
    fitted: NoiseModel | None = None  # in place of a curve, from an estimator that gives the model itself
    darkest: float = np.inf  # a tenth of the pixels are under it; infinite if unknown
    pieces: str = ""  # as `Pieces.as_text` gives them; the curve is then the main piece's


def gentle_curve(level: float, variance: float) -> Array:
    """A curve through one point, where the slope is unknown: shot noise with no offset, from at least 100 photons."""
    doubled = level + max(level, 10 * np.sqrt(variance))
    return np.array([[level, variance, _GUESSED_SAMPLES], [doubled, 2 * variance, _GUESSED_SAMPLES]])


def _unclip(level: float, variance: float, clipped: float, side: int) -> tuple[float, float]:
    """The mean and variance that a normal variable had before this share of it was clipped."""
    z = NormalDist().inv_cdf(1 - clipped)
    density = NormalDist().pdf(z)
    lost = density - z * clipped
    variance /= 1 - clipped - z * density + z * z * clipped - lost * lost
    return level + side * lost * np.sqrt(variance), variance


def level_curve(guide: Array, levels: Array, energies: Array, samples: Array | float, low: Array, high: Array) -> Array:
    """Group squared noise into level sets of ``guide``, and undo clipping in each.

    Each energy is a mean of ``samples`` squares. Noise in a guide that is also the level flattens
    the curve, so the guide comes from other pixels where it can.
    ``low`` and ``high`` give each entry's share of pixels clipped at either end.
    """
    if len(guide) == 0:
        return np.empty((0, 3))
    # Even steps in the root are even steps in noise; with even counts, sparse bright levels would vanish.
    root = np.sqrt(guide - guide.min())
    bins = np.minimum(root * (_LEVELS / max(root.max(), 1e-30)), _LEVELS - 1).astype(np.intp)
    sums = np.stack(
        [np.bincount(bins, samples * values, _LEVELS) for values in (np.ones(len(bins)), levels, energies, low, high)],
        axis=1,
    )
    rows, held = [], np.zeros(5)
    for entry in sums:
        held += entry
        if held[0] >= _FEWEST_SAMPLES:
            rows.append([*held[1:] / held[0], held[0]])
            held = np.zeros(5)
    table = np.array(rows).reshape(-1, 5)
    table = table[table[:, 1] > 0]
    # Zeros in photon counts are no clipping: there the variance has already fallen to nothing.
    if len(table) and table[:, 2].max() > 0:
        floor = table[table[:, 2].argmax()]
        clear = table[table[:, 2] < 0.02]
        if len(clear) < 3 or floor[1] < 0.25 * clear[0, 1]:
            table[:, 2] = 0
    usable = table[:, 2:4].max(axis=1, initial=0) <= _MOST_CLIPPED
    if usable.sum() < min(3, len(table)):
        return table[:, [0, 1, 4]]
    for row in table:
        for clipped, side in ((row[2], -1), (row[3], 1)):
            if 0 < clipped <= _MOST_CLIPPED:
                row[:2] = _unclip(row[0], row[1], clipped, side)
    return np.asarray(table[usable][:, [0, 1, 4]])
