"""FMD Table 2: PSNR, SSIM and time on the mixed test set, each frame alone. It resumes if it is cut off."""

import pandas as pd
from matplotlib.figure import Figure
from published import TABLE_2, keep, parser, with_methods

import fmdscale as fs
from fmdscale.studies.benchmark import LEVELS, summarise

arguments = with_methods(parser(__doc__))
arguments.add_argument("--levels", nargs="+", type=int, default=LEVELS)
options = arguments.parse_args()
options.output.mkdir(parents=True, exist_ok=True)
settings = {"levels": options.levels, "noise": options.noise, "weights": dict(options.weights)}
means = summarise(fs.benchmark(options.source, options.methods, checkpoint=options.output / "scores.jsonl", **settings))
paper = pd.DataFrame(TABLE_2, LEVELS).T.stack().rename("paper's psnr").rename_axis(["method", "level"])
keep(means.set_index(["method", "level"]).join(paper), options, f"fmd-table2-{options.noise}")

figure = Figure(figsize=(6, 4), layout="constrained")
axes, noisiest = figure.subplots(), means[means["level"] == min(options.levels)].dropna()
axes.scatter(noisiest["seconds"], noisiest["psnr"])
for row in noisiest.itertuples():
    axes.annotate(row.method, (row.seconds, row.psnr), xytext=(4, 4), textcoords="offset points", fontsize=8)
axes.set(xscale="log", xlabel="seconds for a 512x512 frame on one core", ylabel="PSNR (dB)")
axes.margins(0.12)
keep(figure, options, "quality-against-time")
