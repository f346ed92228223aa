"""The demo: simulate a dim movie and a small archive, denoise both, and draw them before and after."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure, SubFigure

from fmdscale.io.opening import open_archive
from fmdscale.ops.denoising import denoise
from fmdscale.ops.metrics import psnr, ssim
from fmdscale.progress import note
from fmdscale.saving.save import save
from fmdscale.studies.simulate import simulate

_COLOURS = {"raw": "#c3c8cd", "denoised": "#d9730d", "truth": "#20262c"}

Versions = Mapping[str, xr.DataArray]  # raw, denoised and truth


def _draw_movie(figure: SubFigure, versions: Versions) -> None:
    """The moment at which the most active place is brightest, and one pixel of that place over time."""
    movies = {name: images.squeeze().values for name, images in versions.items()}
    truth = movies["truth"]
    y, x = np.unravel_index(truth[:, 8:-8, 8:-8].std(axis=0).argmax(), truth[0, 8:-8, 8:-8].shape) + np.array(8)
    *pictures, trace = figure.subplots(1, 4, width_ratios=[1, 1, 1, 2])
    for axes, (name, movie) in zip(pictures, movies.items(), strict=True):
        axes.imshow(movie[truth[:, y, x].argmax()], cmap="magma", vmin=truth.min(), vmax=np.quantile(truth, 0.999))
        axes.set(xticks=[], yticks=[], title=name)
        trace.plot(movie[:, y, x], color=_COLOURS[name], linewidth=0.8 if name == "truth" else 1.4, label=name)
    pictures[0].set_ylabel("calcium movie")
    pictures[-1].plot(x, y, "o", color="cyan", markerfacecolor="none")
    trace.set(title="the circled pixel over time", xticks=[], yticks=[])
    trace.legend(frameon=False, fontsize=8, ncols=3, loc="upper right")


def _draw_samples(figure: SubFigure, versions: Versions) -> None:
    for row, name in zip(figure.subplots(2, versions["raw"].sizes["sample"]), ("raw", "denoised"), strict=True):
        row[0].set_ylabel(name)
        for axes, frame in zip(row, versions[name].isel(modality=0, fov=0, capture=0), strict=True):
            axes.imshow(frame, cmap="magma", vmin=0, vmax=130)
            axes.set(xticks=[], yticks=[], title=frame["sample"].item() if name == "raw" else "")


def _denoised(simulated: xr.Dataset, source: Path, result: Path, method: str) -> Versions:
    save(simulated, source)
    stored = open_archive(source)
    save(denoise(stored["raw"], method), result)
    return {"raw": stored["raw"], "denoised": open_archive(result)["denoised"], "truth": stored["reference"]}


def _scores(versions: Versions) -> pd.DataFrame:
    scores = {
        f"{score.__name__}_{name}": score(versions[name], versions["truth"], data_range=255)
        .mean(["modality", "fov", "capture"])
        .reset_coords(drop=True)
        for score in (psnr, ssim)
        for name in ("raw", "denoised")
    }
    return xr.Dataset(scores).to_dataframe().reset_index()


def run_demo(folder: Path, method: str) -> pd.DataFrame:
    """Write the data, the results and the picture to ``folder``. Gives each sample's scores, before and after."""
    # The movie has about two photons a pixel, through a photomultiplier.
    dim = simulate("calcium", captures=160, shape=(128, 128), photons=6, gain=8, excess_noise=1.3)
    movie = _denoised(dim, folder / "movie.zarr", folder / f"movie-{method}.zarr", method)
    samples = _denoised(
        simulate(photons=15, gain=8, captures=4), folder / "archive.zarr", folder / f"{method}.zarr", method
    )
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    rows = figure.add_gridspec(2, height_ratios=[2.2, 4.3])
    _draw_movie(figure.add_subfigure(rows[0]), movie)
    _draw_samples(figure.add_subfigure(rows[1]), samples)
    figure.savefig(folder / "before-after.png", dpi=130)
    note(f"Wrote movie.zarr, archive.zarr, their results and before-after.png in {folder}.")
    return pd.concat([_scores(movie), _scores(samples)], ignore_index=True)
