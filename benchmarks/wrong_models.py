"""Is harm named? Denoises the harm benchmark's cases with noise models that are wrong on purpose, and runs the checks.

python -m benchmarks.wrong_models [--methods bm3d fmdnet] [--held-out]
"""

import argparse
import zlib

import numpy as np
import pandas as pd
from scipy import fft

import fmdscale as fs
from benchmarks.common import show
from benchmarks.harm_cases import between, case_names, make_case
from fmdscale.kernels.noise.model import spectrum_of
from fmdscale.studies.self_check import concerns

HARM = 1.0  # dB under the input


def scaled(noise, factor, spectrum=None):
    spectrum = noise.spectrum.values if spectrum is None else spectrum / spectrum.mean()
    return noise.assign(a=noise.a * factor, b=noise.b * factor, spectrum=(noise.spectrum.dims, spectrum))


def _made_up_correlation(rng, noise, counts):
    return scaled(noise, between(rng, 2, 50), spectrum_of(rng.uniform(0.3, 0.7) ** np.arange(4.0) ** 2).clip(0.01))


def block_power(counts):
    """The variance of each 8x8 DCT coefficient. The mean's is taken from its neighbours."""
    rows, columns = (size // 8 for size in counts.shape[-2:])
    blocks = counts[..., : 8 * rows, : 8 * columns].reshape(-1, 8, columns, 8).astype(float)
    power = np.mean(fft.dctn(blocks, axes=(1, 3), norm="ortho") ** 2, axis=(0, 2)) + 1e-6
    power[0, 0] = (power[0, 1] + power[1, 0]) / 2
    return power


def _scene_as_noise(rng, noise, counts):
    """The frame's own spectrum, as an estimator finds it that takes all fine structure for noise."""
    power = block_power(counts) ** rng.uniform(0.7, 1)
    variance = float(noise.a * counts.mean() + noise.b)
    return scaled(noise, max(power.mean() / variance, 1), power)


MODELS = {
    "true": lambda rng, noise, counts: noise,
    "2 to 10 times the variance": lambda rng, noise, counts: scaled(noise, between(rng, 2, 10)),
    "10 to 100 times": lambda rng, noise, counts: scaled(noise, between(rng, 10, 100)),
    "made-up correlation": _made_up_correlation,
    "the scene taken for noise": _scene_as_noise,
}


def score(names, methods):
    """A row for each case, method and model."""
    for case in map(make_case, names):
        rng = np.random.default_rng(zlib.crc32(case.name[::-1].encode()))
        for model, make in MODELS.items():
            noise = make(rng, case.noise, case.counts.values)
            for method in methods:
                result = fs.denoise(case.counts, method, noise=noise)
                named = any(concerns(fs.check_denoised(case.counts, result, noise)))
                yield {"method": method, "model": model, "case": case.name, "gain": case.gain(result), "named": named}


def summary(label, rows):
    harmed, good = rows["named"][rows["gain"] < -HARM], rows["named"][rows["gain"] >= 0]
    return {
        "": label,
        "over 1 dB worse": len(harmed),
        "of them named": f"{harmed.mean():.1%}" if len(harmed) else "",
        "no worse": len(good),
        "named": f"{good.mean():.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["bm3d", "fmdnet"])
    parser.add_argument("--held-out", action="store_true", help="the fifth of the cases that nothing is tuned on")
    options = parser.parse_args()
    table = pd.DataFrame(score(case_names(options.held_out), options.methods))
    parts = [*table.groupby("model", sort=False), *table.groupby("method"), ("all", table)]
    show("Results against their input", [summary(*part) for part in parts])


if __name__ == "__main__":
    main()
