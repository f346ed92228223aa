"""A calibrated camera in words and as a figure."""

import io
from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from fmdscale.errors import StoreError
from fmdscale.io.camera_file import read_maps
from fmdscale.io.storage.location import Location
from fmdscale.kernels.camera.maps import robust_deviation
from fmdscale.kernels.types import Array
from fmdscale.messages import plural

_SIGNATURE = "fmdscale camera maps"
_DEFECTS = {"hot": "#d55e00", "noisy": "#0072b2", "dead": "#000000"}
_MOST_MARKS = 5000


def _scatter(values: Array) -> float:
    return robust_deviation(values[np.isfinite(values)])


def describe_camera(camera: xr.Dataset) -> Iterator[str]:
    """Lines on what `calibrate_camera` found."""
    maps, (height, width) = read_maps(camera), camera["offset"].shape
    noise = np.sqrt(maps.typical_variance)
    if scenes := camera.attrs.get("scenes"):
        yield f"sensor      {height}x{width}, from {plural(scenes, 'image')}"
        yield f"columns     differ by {_scatter(maps.offset):.2f} counts"
        yield f"noise       {noise:.2f} counts in the background. Read noise and gain take darks and flats"
    else:
        flats = camera.attrs["flats"]
        yield f"sensor      {height}x{width}, from {plural(camera.attrs['darks'], 'dark')} and {plural(flats, 'flat')}"
        yield f"offset      {maps.typical_offset:.2f} counts; pixels differ by {_scatter(maps.offset):.2f}"
        electrons = f" ({noise / maps.typical_gain:.2f} electrons)" if flats else ""
        rms = np.sqrt(np.nanmean(maps.variance))
        yield f"read noise  {noise:.2f} counts in the median pixel{electrons}; {rms:.2f} rms"
        spread = _scatter(maps.gain) / maps.typical_gain
        gain = f"{maps.typical_gain:.3f} counts per electron; pixels differ by {spread:.1%}"
        yield f"gain        {gain if flats else 'not measured: that takes flat fields'}"
    for name in _DEFECTS:
        yield f"{name:12}{plural(int(camera[name].sum()), 'pixel')} ({float(camera[name].mean()):.3%})"


def draw_camera(camera: xr.Dataset) -> Figure:
    """Each map above its histogram, and the places of the defects."""
    maps, figure = read_maps(camera), Figure(figsize=(14, 6), layout="constrained")
    panels = figure.subplots(2, 4, height_ratios=(2, 1))
    shown = {"offset (counts)": maps.offset, "noise (counts)": np.sqrt(maps.variance), "gain": maps.gain}
    for (above, below), (title, values) in zip(panels.T, shown.items(), strict=False):
        low, high = np.nanpercentile(values, [0.5, 99.5])
        figure.colorbar(above.imshow(values, vmin=low, vmax=high), ax=above, shrink=0.8)
        above.set(title=title)
        below.hist(values[np.isfinite(values)].astype(float), 100, log=True, color="0.4")
        below.set(xlabel=title, ylabel="pixels")
    for name, colour in _DEFECTS.items():
        rows, columns = np.nonzero(camera[name].values)
        step = len(rows) // _MOST_MARKS + 1
        panels[0, 3].scatter(columns[::step], rows[::step], 4, colour, linewidths=0, label=f"{len(rows):,} {name}")
    height, width = maps.offset.shape
    panels[0, 3].set(title="defects", xlim=(0, width), ylim=(height, 0), aspect="equal")
    panels[1, 3].legend(*panels[0, 3].get_legend_handles_labels(), loc="upper center", markerscale=3, frameon=False)
    panels[1, 3].set_axis_off()
    return figure


def check_figure_target(file: Location) -> None:
    if file.exists() and not (file.is_file() and _SIGNATURE.encode() in file.read(0, 512)):
        raise StoreError(f"{file} exists and is no figure of a camera, so it is not overwritten. Choose another name.")


def save_figure(camera: xr.Dataset, file: Location) -> None:
    check_figure_target(file)
    draw_camera(camera).savefig(content := io.BytesIO(), format="png", dpi=110, metadata={"Software": _SIGNATURE})
    file.write([content.getvalue()])
