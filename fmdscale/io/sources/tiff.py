"""TIFF files."""

from functools import partial

import numpy as np
import tifffile

from fmdscale.io.location import Location
from fmdscale.io.sources.series import Series, reading
from fmdscale.kernels.types import Array


def _read(file: Location, axes: str, channel: int, planes: slice, captures: slice) -> Array:
    with reading(file), file.open() as handle, tifffile.TiffFile(handle) as tiff:
        pixels = tiff.series[0].asarray()
        pixels = pixels[tuple(channel if axis == "C" else slice(None) for axis in axes)]
        axes = axes.replace("C", "")
        for axis in "TZ":
            if axis not in axes:
                pixels, axes = pixels[None], axis + axes
        return np.asarray(pixels.transpose([axes.index(axis) for axis in "ZTYX"])[planes, captures])


def read_tiff(file: Location, axes: str | None) -> list[Series]:
    with file.open() as handle, tifffile.TiffFile(handle) as tiff:
        series = tiff.series[0]
        axes = axes or series.axes.translate(str.maketrans("IQS", "TTC"))
        sizes = dict(zip(axes, series.shape, strict=True))
        channels = tuple(map(str, range(sizes["C"]))) if "C" in sizes else ()
        frame = sizes["Y"], sizes["X"]
        return [
            Series(
                partial(_read, file, axes),
                frame,
                series.dtype,
                channels,
                sizes.get("Z", 1),
                sizes.get("T", 1),
            )
        ]
