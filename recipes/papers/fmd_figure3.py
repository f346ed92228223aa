"""FMD Figure 3: each capture's translation against its stack's mean, on each configuration's last FOV."""

from matplotlib.figure import Figure
from published import keep, parser, raw_stacks

import fmdscale as fs

options = parser(__doc__).parse_args()
shifts = fs.drift(raw_stacks(options.source).raw.isel(fov=-1)).to_series().dropna().unstack("axis")
figure = Figure(figsize=(9, 3.5), layout="constrained")
for axes, axis in zip(figure.subplots(1, 2, sharey=True), "xy", strict=True):
    for labels, stack in shifts.groupby(["modality", "sample"]):
        axes.plot(stack[axis].to_numpy(), label=" ".join(labels))
    axes.axhspan(-0.5, 0.5, color="0.92", zorder=0)
    axes.set(xlabel="capture", ylabel=f"shift along {axis} (pixels)")
axes.legend(fontsize=7)
keep(figure, options, "fmd-figure3")
keep(shifts.abs().groupby(["modality", "sample"]).max(), options, "fmd-figure3")
