"""The main job from end to end, on simulated data."""

from pathlib import Path

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from fmdscale.io.opening import open_archive
from fmdscale.ops.denoising import denoise
from fmdscale.ops.metrics import psnr, ssim
from fmdscale.progress import note
from fmdscale.saving.save import save
from fmdscale.studies.simulate import simulate


def _draw(rows: dict[str, xr.DataArray], brightest: float, path: Path) -> None:
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    for axes, (title, frames) in zip(
        figure.subplots(len(rows), rows["raw"].sizes["sample"]), rows.items(), strict=True
    ):
        axes[0].set_ylabel(title)
        for axis, frame in zip(axes, frames.isel(modality=0, fov=0, capture=0), strict=True):
            axis.imshow(frame, cmap="magma", vmin=0, vmax=brightest)
            axis.set(xticks=[], yticks=[], title=frame["sample"].item() if title == "raw" else "")
    figure.savefig(path, dpi=130)


def run_demo(folder: Path, method: str) -> pd.DataFrame:
    """Each sample's scores against its true scene, before and after."""
    archive, result, picture = folder / "archive.zarr", folder / f"{method}.zarr", folder / "before-after.png"
    save(simulate(photons=15, gain=8, captures=4), archive)
    source = open_archive(archive)
    save(denoise(source["raw"], method), result)
    images = {"raw": source["raw"], "denoised": open_archive(result)["denoised"]}
    scores = {
        f"{score.__name__}_{name}": score(frames, source["reference"], data_range=255)
        .mean(["modality", "fov", "capture"])
        .reset_coords(drop=True)
        for score in (psnr, ssim)
        for name, frames in images.items()
    }
    _draw(images, 130, picture)
    note(f"Wrote {archive}, {result} and {picture}.")
    return xr.Dataset(scores).to_dataframe().reset_index()
