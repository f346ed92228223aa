"""The figures that set the limits in `fmdscale.kernels.estimators.correlation`: what noise alone gives.

python -m recipes.noise_judge.gates

Each limit is a quantile over blank fields, recorded by the harm benchmark's simulated detectors. No real image is used.
"""

import numpy as np
import pandas as pd

from benchmarks.harm_cases import DETECTORS, between, record
from fmdscale.kernels.estimators.correlation import MANY_BLOCKS, band_energies, energy_scatter
from fmdscale.kernels.estimators.dct import RING
from fmdscale.kernels.estimators.field import field_of
from fmdscale.kernels.estimators.judge import judge
from fmdscale.kernels.estimators.single import observe

FIELDS = 1200


def figures(seed):
    rng = np.random.default_rng([4, seed])
    detector = DETECTORS[["sCMOS", "demosaiced", "resampled", "slow PMT"][seed % 4]](rng)
    side = rng.choice([64, 96, 128, 192, 256])
    photons = between(rng, 10, 1000)
    # In counts, the noise goes down to where rounding is much of it, as in 8-bit images and means of captures.
    gain = between(rng, 1.5, 60) / np.sqrt(photons)
    counts, _, true = record(rng, np.full((side, side), photons), detector._replace(gain=gain))
    runs, spectrum = [[counts.astype(np.float32)]], true.spectrum.values.ravel()
    field = field_of(runs, (-np.inf, np.inf))
    signs = observe(field, runs).signs
    low, middle, fine = band_energies(signs.quiet)
    return {
        "white": detector.spread is None,
        "many": signs.blocks >= MANY_BLOCKS,
        "middle over finest": middle / fine,
        "low over middle": low / middle,
        "the same, less the finest": (low - fine) / (middle - fine),
        "skew": abs(signs.skew),
        "scatter": energy_scatter(field, signs),
        "over the judge's": low / band_energies(judge(signs).coloured)[0],
        "true mean over first ring": spectrum[0] / spectrum[RING == 1].mean(),
    }


if __name__ == "__main__":
    table = pd.DataFrame(map(figures, range(FIELDS)))
    white, correlated = table[table.white], table[~table.white]
    for name, rows in {"white": white, "correlated": correlated, "of many blocks": correlated[correlated.many]}.items():
        print(f"\n{name}: {len(rows)} fields\n", rows.iloc[:, 2:].quantile([0.5, 0.95, 0.99]).T.round(2))
