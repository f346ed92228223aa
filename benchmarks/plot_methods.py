"""Draw quality against time from the table in docs/methods.md.

python -m benchmarks.plot_methods
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

figure = Figure(figsize=(6.5, 3.8), layout="constrained")
axes = figure.subplots()
for name, psnr, milliseconds in re.findall(
    r"^\| (.+?) \| (\d\d\.\d\d) \| ([\d,.]+) \|", (DOCS / "methods.md").read_text(), re.M
):
    point = float(milliseconds.replace(",", "")), float(psnr)
    axes.plot(*point, "o", color="tab:blue")
    axes.annotate(name.replace("`", ""), point, xytext=(5, -2), textcoords="offset points", fontsize=8)
axes.set(xscale="log", xlabel="milliseconds for a 512x512 frame on one core", ylabel="PSNR on FMD's raw test set (dB)")
axes.margins(0.14)
figure.savefig(DOCS / "images/quality-against-time.png", dpi=130)
