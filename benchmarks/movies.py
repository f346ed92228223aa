"""Denoisers on dim simulated movies and volumes, beside the raw frames and the best Gaussian blur.

    python -m benchmarks.movies fmdnet fmdnet:neighbours=0 bm4d [--cases calcium z] [--true-model]
                                [--scale 2] [--held-out] [--bm4d-package] [--vapoursynth PYTHON]

Our methods are given nothing but the counts. The blur and the peers get the true noise model, and the setting that
suits each case best. The `bm4d` package takes ten minutes. PYTHON is a Python 3.12 with numpy, vapoursynth==77 and
vapoursynth-bm3dcpu, for V-BM3D.
"""

import argparse
import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import fmdscale as fs
from benchmarks.common import show
from benchmarks.movies_cases import CASES, best_blur, make_case, measure, snr
from fmdscale.studies.movie_scores import score_movie

CPU = "CPU s a megavoxel"


def timed(denoise):
    """Make ``denoise(case) -> counts`` return its CPU seconds too."""

    def run(case):
        start = time.process_time()
        return np.asarray(denoise(case)), time.process_time() - start

    return run


def method_and_options(text):
    """From text such as ``bm4d:neighbours=4:profile=fast``."""
    method, *settings = text.split(":")
    options = dict(setting.split("=", 1) for setting in settings)
    return method, {name: int(value) if value.isdecimal() else value for name, value in options.items()}


def ours(text, true_model=False):
    method, options = method_and_options(text)

    def denoise(case):
        return fs.denoise(case.counts, method, noise=case.noise if true_model else "auto", **options)

    for name in ("calcium, jitter", "drift, correlated", "nuclei, z"):  # these load and compile every kernel
        denoise(make_case(name))
    return timed(denoise)


def bm4d_package(case):
    import bm4d

    profile = bm4d.BM4DProfile()
    profile.num_threads = 1
    stabilised = fs.anscombe(case.counts.values, case.noise)
    return fs.inverse_anscombe(bm4d.bm4d(stabilised, 1.0, profile), case.noise)


def vbm3d(python, case):
    """The best of several strengths, and the time of that run alone."""
    runs, script = [], Path(__file__).with_name("movies_vapoursynth.py")
    with tempfile.TemporaryDirectory() as folder:
        np.save(noisy := f"{folder}/noisy.npy", fs.anscombe(case.counts.values, case.noise))
        for sigma in (1.3, 1.7, 2.2):
            command = [python, script, noisy, clean := f"{folder}/clean.npy", str(sigma)]
            seconds = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            runs.append((fs.inverse_anscombe(np.load(clean), case.noise), seconds))
    return max(runs, key=lambda run: snr(case, case.in_photons(run[0])))


def score(denoise, cases):
    """A column of figures for ``denoise(case) -> (counts, CPU seconds)``."""
    snrs, others, seconds = {}, {}, 0.0
    for case in cases:
        counts, took = denoise(case)
        figures, seconds = measure(case, counts), seconds + took
        snrs[case.name] = figures.pop("SNR")
        others |= {f"{case.name}: {name}": value for name, value in figures.items()}
    speed = 1e6 * seconds / sum(case.counts.size for case in cases)
    return pd.Series(snrs | {"mean SNR, dB": np.mean(list(snrs.values()))} | others | {CPU: speed})


def held_out_rows(text, cases):
    """How far the score on held-out pixels lies from the true one."""
    method, options = method_and_options(text)
    for case in cases:
        shape = (
            (1, *case.counts.shape) if "capture" in case.counts.dims else (len(case.counts), 1, *case.counts.shape[1:])
        )
        raw, truth = case.counts.values.reshape(shape), case.detector.expected(case.photons).reshape(shape)
        true, found = (score_movie(raw, known, method=method, options=options) for known in (truth, None))
        gains = {"true gain": true.gain, "held-out": found.gain, "difference": found.gain - true.gain}
        yield {"case": case.name, **gains, "stated uncertainty": found.uncertainty, "stated bound": found.least_gain}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", help="each as METHOD or METHOD:OPTION=VALUE")
    parser.add_argument("--cases", nargs="+", default=[""], help="only those whose names hold one of these words")
    parser.add_argument("--true-model", action="store_true", help="give our methods the true noise model")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the frames' sides")
    parser.add_argument("--held-out", action="store_true", help="compare our methods' held-out and true scores instead")
    parser.add_argument("--bm4d-package", action="store_true")
    parser.add_argument("--vapoursynth", metavar="PYTHON")
    options = parser.parse_args()
    cases = [make_case(name, options.scale) for name in CASES if any(word in name for word in options.cases)]
    if options.held_out:
        for text in options.methods:
            show(f"{text}, in dB over the raw frames", list(held_out_rows(text, cases)))
        return
    denoisers = {"raw": lambda case: (case.counts, np.nan), "best blur": lambda case: (best_blur(case), np.nan)}
    if options.bm4d_package:
        denoisers["`bm4d` package"] = timed(bm4d_package)
    if options.vapoursynth:
        denoisers["V-BM3D"] = partial(vbm3d, options.vapoursynth)
    denoisers |= {text: ours(text, options.true_model) for text in options.methods}
    table = pd.DataFrame({name: score(denoise, cases) for name, denoise in denoisers.items()})
    cells = table.map(lambda value: "" if np.isnan(value) else f"{value:z.2f}")
    show("SNR in dB, measurements (1 is true; a leak of 0), and time", cells.reset_index(names="").to_dict("records"))


if __name__ == "__main__":
    main()
