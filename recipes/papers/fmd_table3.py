"""FMD Table 3 and Figure 5: four networks over a sweep of learning rates, as parallel cluster tasks.

Each run is one task on a GPU worker, so as many train at once as there are GPUs. Run again, it resumes.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pandas as pd
from matplotlib.figure import Figure
from published import keep, parser

import fmdscale as fs
from fmdscale.cluster.schedulers import join

MODELS = ("dncnn", "dncnn-direct", "n2n", "n2n-bn")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--scheduler", help="by default, a worker for each of this machine's GPUs")
    arguments.add_argument("--rates", nargs="+", type=float, default=[1e-3, 5e-4, 1e-4, 5e-5, 1e-5])
    arguments.add_argument("--steps", type=int, help="by default, the paper's 400 epochs")
    arguments.add_argument("--batch", type=int)
    options = arguments.parse_args()
    groups = fs.open_groups(options.source)

    def run(model, rate):
        folder = options.output / f"{model}-{rate:g}"
        log = fs.train(
            groups, folder, model, preset="paper", learning_rate=rate, steps=options.steps, batch=options.batch
        )
        if "test_mix" not in groups:
            return log, log["psnr"].iloc[-1]
        method = model.partition("-")[0]
        return log, fs.benchmark(groups, [method], levels=[1], weights={method: folder / "last.safetensors"})[
            "psnr"
        ].mean()

    runs = list(product(MODELS, options.rates))
    with join(options.scheduler) if options.scheduler else fs.gpu_cluster(), ThreadPoolExecutor(len(runs)) as pool:
        results = dict(zip(runs, pool.map(run, *zip(*runs, strict=True)), strict=True))
    table = pd.Series({run: score for run, (_, score) in results.items()}).unstack()
    keep(table, options, "fmd-table3")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for model, rate in table.idxmax(axis=1).items():
        axes.plot(*results[model, rate][0][["step", "psnr"]].iloc[1:].to_numpy().T, label=f"{model}, {rate:g}")
    axes.set(xlabel="step", ylabel="PSNR on the held-out FOV (dB)")
    axes.legend()
    keep(figure, options, "fmd-figure5")


if __name__ == "__main__":
    main()
