"""FMD Figure 4: Foi's a and b against the number of captures averaged, S. Both should fall as 1/S."""

import pandas as pd
from matplotlib.figure import Figure
from published import keep, parser, raw_stacks

import fmdscale as fs

arguments = parser(__doc__)
arguments.add_argument("--fovs", nargs="+", type=int, default=[2])
options = arguments.parse_args()
raw = raw_stacks(options.source).raw.sel(fov=options.fovs)


def noise_at(count):
    noise = fs.estimate_noise(fs.average(raw, count, "bin"), "foi")
    return fs.to_convention(noise, "fmd").reset_coords(drop=True).to_dataframe().dropna()


table = pd.concat(
    {count: noise_at(count) for count in (1, 2, 4, 8, 16, 32, 50) if count <= raw.sizes["capture"]}, names=["S"]
)
table = table.reorder_levels([1, 2, 3, 0]).sort_index()
counts, stacks = table.index.get_level_values("S"), ["modality", "sample", "fov"]
table["a * S over a at 1"] = table["a"] * counts / table["a"].groupby(stacks).transform("first")
figure = Figure(figsize=(9, 3.5), layout="constrained")
for axes, name in zip(figure.subplots(1, 2), "ab", strict=True):
    for labels, stack in table.groupby(stacks):
        axes.plot(stack.index.get_level_values("S"), stack[name], marker=".", label=" ".join(map(str, labels)))
    axes.set(xlabel="captures averaged", ylabel=name)
axes.legend(fontsize=7)
keep(figure, options, "fmd-figure4")
keep(table, options, "fmd-figure4")
