"""Small sources, and readers that share no code with fmdscale."""

import json

import imageio.v3 as iio
import ngff_zarr
import numpy as np
import tifffile
import xarray as xr

SCALE = {"pixel_size": 0.25, "pixel_aspect": 2.0, "z_step": 1.5, "frame_interval": 0.04}
DIMS = ("capture", "z", "channel", "y", "x")


def pixels(*shape, dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


def hyperstack(values, channels=None):
    names = channels or [f"dye {i}" for i in range(values.shape[2])]
    return xr.DataArray(values, dims=DIMS, coords={"channel": names, **SCALE}, name="cells")


def screen(samples=("A", "B"), captures=3):
    values = pixels(len(samples), captures, 5, 6, dtype="float32")
    return xr.DataArray(values, dims=("sample", "capture", "y", "x"), coords={"sample": list(samples)}, name="cells")


def write_movie(path, frames, axes="TYX"):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, frames, imagej=True, metadata={"axes": axes})
    return frames


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for i, frame in enumerate(frames):
        iio.imwrite(folder / f"t{i + 8}.png", frame)
    return frames


def noisy_movie(path, captures=6, seed=0):
    scene = 40 + 30 * np.sin(np.arange(32) / 4)[:, None] * np.cos(np.arange(32) / 5)
    return write_movie(path, (3 * np.random.default_rng(seed).poisson(scene, (captures, 32, 32))).astype("uint16"))


def read_tczyx(path):
    """As ``(capture, z, channel, y, x)``, whichever the format."""
    if path.suffix == ".zarr":
        image = ngff_zarr.from_ngff_zarr(path, validate=False).images[0]
        values, axes = np.asarray(image.data), "".join(image.dims).upper()
    else:
        with tifffile.TiffFile(path) as tiff:
            values, axes = tiff.series[0].asarray(), tiff.series[0].axes
    array = xr.DataArray(values, dims=list(axes))
    return array.expand_dims([axis for axis in "TZC" if axis not in axes]).transpose(*"TZCYX").values


def read_record(path):
    if path.suffix == ".zarr":
        return json.loads((path / "zarr.json").read_text())["attributes"]["fmdscale"]
    with tifffile.TiffFile(path) as tiff:
        ome = tiff.is_ome and tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Description"]
        return json.loads((ome or tiff.imagej_metadata["Info"]).removeprefix("fmdscale = "))


def visible_files(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not path.parts[0].startswith(".fmdscale"))
