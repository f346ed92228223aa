"""FMD Table 4 with Figures 6 and 7: one confocal zebrafish frame, and the three BPAE channels as one colour image."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from published import keep, parser, raw_stacks, with_methods

import fmdscale as fs
from fmdscale.ops.methods import ready_methods

options = with_methods(parser(__doc__)).parse_args()
weights = dict(options.weights)
confocal = raw_stacks(options.source, prefer_test_set=True).sel(modality="Confocal", fov=19).isel(capture=0)
scores = {}
for number, name, samples in ((6, "zebrafish", ["FISH"]), (7, "BPAE", ["BPAE_R", "BPAE_G", "BPAE_B"])):
    scene = confocal.sel(sample=samples).compute()
    images = {"raw": scene.raw}
    for method in options.methods or [*ready_methods(), *weights]:
        given = {"weights": weights[method]} if method in weights else {}
        images[method] = fs.denoise(scene.raw, method, noise=options.noise, **given).clip(0, 255)
    for score in (fs.psnr, fs.ssim):
        scores[name, score.__name__] = {
            m: float(score(image, scene.reference, data_range=255).mean()) for m, image in images.items()
        }
    images["ground truth"] = scene.reference
    rows = -(-len(images) // 4)
    figure = Figure(figsize=(12, 3.2 * rows), layout="constrained")
    for place, (method, image) in enumerate(images.items(), 1):
        axes = figure.add_subplot(rows, 4, place, title=method, xticks=[], yticks=[])
        axes.imshow(
            image.transpose("y", "x", "sample").values.round().astype(np.uint8),
            cmap="gray",
            vmin=0,
            vmax=255,
        )
    keep(figure, options, f"fmd-figure{number}")
keep(pd.DataFrame(scores), options, "fmd-table4")
