"""How much of faint spots each method keeps, how many can then be found, and crops of each side by side.

    python -m benchmarks.spots docs/images

Spots have a sigma of 1.3 pixels and sit on an sCMOS background of 3 photons, with read noise of 1.5.
The signal is summed within 3 pixels, as in aperture photometry, and averaged over 256 spots.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

import fmdscale as fs
from benchmarks.common import psnr, show
from fmdscale.ops.methods import ready_methods

PHOTONS = (40, 60, 100, 200, 1000)
SIDE, SPOTS, SIGMA = 32, 16, 1.3
FALSE_SPOTS = 16  # that the threshold for finding spots lets through


def peak_heights(frame, near):
    """Of a matched filter's peaks: the highest near each spot, and all that are near none."""
    response = ndimage.gaussian_filter(frame, SIGMA)
    peaks = np.where(response == ndimage.maximum_filter(response, 5), response, -np.inf)
    at_spots = np.where(near, peaks, -np.inf).reshape(SPOTS, SIDE, SPOTS, SIDE).max(axis=(1, 3))
    return at_spots, peaks[~near & np.isfinite(peaks)]


def spots():
    rng = np.random.default_rng(0)
    y, x = np.indices((SPOTS * SIDE,) * 2)
    centres = [np.kron(rng.uniform(12, 20, (SPOTS, SPOTS)), np.ones((SIDE, SIDE))) for _ in "yx"]
    squared = (y % SIDE - centres[0]) ** 2 + (x % SIDE - centres[1]) ** 2
    spot, near = np.exp(-squared / (2 * SIGMA**2)) / (2 * np.pi * SIGMA**2), squared < 9
    frames = {n: 100 + 2 * (rng.poisson(3 + n * spot) + rng.normal(0, 1.5, spot.shape)) for n in (0, *PHOTONS)}
    threshold = 106 + 3 * ndimage.gaussian_filter(frames[0], SIGMA).std()
    rows = []
    for method in ("raw", *ready_methods()):
        results = {n: f if method == "raw" else fs.denoise(f, method, noise=(2, 9 - 200)) for n, f in frames.items()}
        row = {"method": method}
        for n in PHOTONS:
            row[f"light of {n}"] = f"{(results[n] - 106)[near].sum() / (2 * n * spot[near].sum()):.0%}"
        for n in PHOTONS[:2]:
            true, false = peak_heights(results[n], near)
            row[f"found of {n}"] = f"{np.mean(true > np.sort(false)[-FALSE_SPOTS - 1]):.0%}"
        rows.append(row | {"false": int(np.sum(peak_heights(results[0], np.zeros_like(near))[1] > threshold))})
    show("Light that is kept and spots that are found, by a spot's photons, and false spots in a blank field", rows)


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


if __name__ == "__main__":
    spots()
    crops(Path(sys.argv[1], "methods.png"))
