"""FMD Table 1: Foi's a and b for each configuration, from single raw frames, averaged over FOVs."""

import pandas as pd
from published import TABLE_1, keep, parser, raw_stacks

import fmdscale as fs

options = parser(__doc__).parse_args()
raw = raw_stacks(options.source).raw
# The paper takes one frame from each of 20 FOVs. Where there are few FOVs, four frames steady the mean.
noise = fs.estimate_noise(raw.isel(capture=slice(1 if raw.sizes["fov"] >= 20 else 4)), "foi", dim=())
table = fs.to_convention(noise, "fmd").mean(["fov", "capture"]).reset_coords(drop=True).to_dataframe().dropna()
table = table.join(pd.DataFrame(TABLE_1, ["paper's a", "paper's b"]).T.rename_axis(table.index.names))
keep(table.assign(ratio=table["a"] / table["paper's a"]), options, "fmd-table1")
