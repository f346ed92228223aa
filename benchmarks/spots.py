"""The share of a faint spot's signal that each method keeps, and crops of each side by side.

    python -m benchmarks.spots docs/images

Spots have a sigma of 1.3 pixels and sit on an sCMOS background of 3 photons, with read noise of 1.5.
The signal is summed within 3 pixels, as in aperture photometry, and averaged over 64 spots.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

import fmdscale as fs
from benchmarks.common import psnr, show
from fmdscale.ops.methods import ready_methods

PHOTONS = (30, 60, 100, 200, 400, 1000)
SIDE, SPOTS = 32, 8


def spots():
    rng, kept = np.random.default_rng(0), {method: [] for method in ready_methods()}
    y, x = np.indices((SPOTS * SIDE,) * 2)
    centres = [np.kron(rng.uniform(12, 20, (SPOTS, SPOTS)), np.ones((SIDE, SIDE))) for _ in "yx"]
    squared = (y % SIDE - centres[0]) ** 2 + (x % SIDE - centres[1]) ** 2
    for photons in PHOTONS:
        signal = photons * np.exp(-squared / (2 * 1.3**2)) / (2 * np.pi * 1.3**2)
        noisy = 100 + 2 * (rng.poisson(3 + signal) + rng.normal(0, 1.5, signal.shape))
        for method, shares in kept.items():
            shares.append(
                (fs.denoise(noisy, method, noise=(2, 9 - 200)) - 106)[squared < 9].sum()
                / (2 * signal[squared < 9].sum())
            )
    show(
        "Share of a spot's signal that is kept, by its photons",
        [{"method": m} | {n: f"{s:.0%}" for n, s in zip(PHOTONS, shares, strict=True)} for m, shares in kept.items()],
    )


def crops(path):
    archive = (
        fs.simulate(["filaments", "mitochondria"], captures=1, shape=(256, 256), photons=12, gain=10, seed=3)
        .squeeze()
        .compute()
    )
    images = {
        "raw": archive.raw,
        **{m: fs.denoise(archive.raw, m) for m in ready_methods()},
        "truth": archive.reference,
    }
    figure = Figure(figsize=(12, 2.65), layout="constrained")
    for column, (name, frames) in zip(figure.subplots(2, len(images)).T, images.items(), strict=True):
        for axes, frame, truth in zip(column, frames.values, archive.reference.values, strict=True):
            y, x = np.unravel_index(ndimage.uniform_filter(truth, 96)[48:-48, 48:-48].argmax(), (160, 160))
            axes.imshow(frame[y : y + 96, x : x + 96], cmap="magma", vmin=0, vmax=130)
            axes.set_axis_off()
            axes.set_title(name if name == "truth" else f"{name} {psnr(frame, truth):.1f}", fontsize=8)
    figure.savefig(path, dpi=130)


spots()
crops(Path(sys.argv[1], "methods.png"))
