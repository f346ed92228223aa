"""PoGaIN's error table and plots. The source is a folder of BSDS300 photographs.

The paper's grid is 25 x 25 with ten seeds; the default here is 6 x 4 with one. The error is nearly
all at the smallest a, so the thinned values crowd there, and their errors are interpolated over all 25.
"""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from published import POGAIN, keep, parser
from skimage.io import imread

import fmdscale as fs
from fmdscale.cluster.schedulers import own_cores

arguments = parser(__doc__)
arguments.add_argument("--grid", nargs=2, type=int, default=[6, 4], metavar=("A", "B"))
arguments.add_argument("--seeds", type=int, default=1)
arguments.add_argument("--methods", nargs="+")
options = arguments.parse_args()
images = [imread(path).mean(axis=-1) / 255 for path in sorted(Path(options.source).iterdir())]
methods = options.methods or ["foi", *(["cnn"] if find_spec("torch") else []), "variance", "cumulant", "likelihood"]


def errors(number, case):
    clean, a, b, _ = case
    truth, rng = fs.from_convention(a, b, "pogain", data_range=1), np.random.default_rng(number)
    noisy = rng.poisson(a * clean) / a + rng.normal(0, b, clean.shape)
    for method in methods:
        noise = fs.estimate_noise(noisy, method, offset=0, reference=None if method in ("foi", "cnn") else clean)
        yield {
            "method": method,
            "a": a,
            "b": b,
            "gain": float(noise.a - truth.a) ** 2,
            "variance": float(noise.b - truth.b) ** 2,
        }


every_a, places = np.linspace(1, 100, 25), np.arange(options.grid[0])
some_a = every_a[np.maximum(np.rint(np.geomspace(1, 25, len(places))).astype(int) - 1, places)]
cases = list(product(images, some_a, np.linspace(0.01, 0.15, options.grid[1]), range(options.seeds)))
with ThreadPoolExecutor(own_cores()) as pool:
    found = pd.DataFrame([row for rows in pool.map(lambda case: list(errors(*case)), enumerate(cases)) for row in rows])
by_method = found.groupby("method", sort=False)
by_a = found.groupby(["method", "a"], sort=False)[["gain", "variance"]].mean()
table = by_a.groupby("method", sort=False).agg(lambda errors: np.interp(every_a, some_a, errors).mean())
table = table.join(pd.DataFrame(POGAIN, ["paper's gain", "paper's variance"]).T)
keep(table.assign(failed=by_method.size() - by_method["gain"].count()), options, "pogain")

figure = Figure(figsize=(9, 6), layout="constrained")
for axes, (error, parameter) in zip(figure.subplots(2, 2).flat, product(["gain", "variance"], "ab"), strict=True):
    for method, rows in by_method:
        axes.semilogy(rows.groupby(parameter)[error].mean(), marker=".", label=method)
    axes.set(xlabel=f"PoGaIN's {parameter}", ylabel=f"mean squared error of the {error}")
axes.legend()
keep(figure, options, "pogain")
