"""Measuring a camera's maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.io.camera_file import as_dataset
from fmdscale.kernels.camera.calibration import dark_maps, gain_map
from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.camera.scenes import fixed_share, maps_from_scenes
from fmdscale.kernels.types import Array
from fmdscale.messages import plural
from fmdscale.schema import FRAME_DIMS
from fmdscale.studies.camera.reading import StackLoader, moments_of, spread_frames, stacks_of

_FEWEST_SCENES, _USUAL_SCENES, _MOST_SCENES = 12, 32, 128
_SCENE_PIXELS = 2**26
_SMALLEST_SIDE = 32
_MORE_SCENES = "Give 30 or more different fields, or a movie in which the scene moves; or record dark frames."


def _with_defects(maps: CameraMaps, hot: Array, noisy: Array, **facts: Any) -> xr.Dataset:
    masks = {"hot": hot, "noisy": noisy, "dead": maps.dead}
    return (
        as_dataset(maps).assign_coords({name: (FRAME_DIMS, mask) for name, mask in masks.items()}).assign_attrs(facts)
    )


def _from_scenes(stacks: Sequence[StackLoader]) -> xr.Dataset:
    if min(stacks[0].frame) < _SMALLEST_SIDE:
        raise InputError(f"Finding defects in images takes frames of {_SMALLEST_SIDE} pixels a side. Record darks.")
    most = min(max(_SCENE_PIXELS // math.prod(stacks[0].frame), _USUAL_SCENES), _MOST_SCENES)
    if len(frames := np.array(spread_frames(stacks, most))) < _FEWEST_SCENES:
        raise InputError(f"{plural(len(frames), 'usable frame')} cannot tell defects from the scene. {_MORE_SCENES}")
    if fixed_share(frames) > 0.5:
        raise InputError(f"The images show one still scene, whose features could pass for defects. {_MORE_SCENES}")
    return _with_defects(*maps_from_scenes(frames), scenes=len(frames))


def calibrate_camera(dark: Any = None, flats: Any = None, *, images: Any = None, axes: str | None = None) -> xr.Dataset:
    """Measure each pixel's offset, read variance and gain, for the ``camera`` argument of `denoise`.

    Frames are read a block at a time, on the cluster if there is one, so there may be any number. Cosmic rays are left
    out. Each map is shrunk toward its mean by its own uncertainty, so a short calibration adds no noise of its own.

    Args:
        dark: 200 or more frames (at least 10) with no light, at the exposure time and in the mode of the images.
            Like the next two, it is a path, an array, a Dataset or a list of those.
        flats: Frames of an empty, evenly lit field, at one or several levels. Without them the gain is 1 everywhere.
        images: In place of dark frames, ordinary images of 30 or more fields, or of a scene that moves. They show the
            hot and noisy pixels and the pattern of the columns. The offset is then relative to a typical pixel's.
        axes: A letter for each axis of an array that does not name them, such as ``"YXT"``.

    Returns:
        A Dataset over ``(y, x)``: the ``offset`` in counts, the read noise's ``variance`` in counts squared, and the
        ``gain``. The coordinates ``hot``, ``noisy`` and ``dead`` mark the defects, for you to look at: only the three
        maps affect a result.

    Example:
        >>> import fmdscale as fs
        >>> sensor = fs.simulate_camera((32, 32), offset=100, read_noise=3)
        >>> darks = fs.simulate("flat", photons=0, captures=200, shape=(32, 32), camera=sensor).raw
        >>> camera = fs.calibrate_camera(darks)  # pass it on as denoise(movie, camera=camera)
        >>> round(float(camera.offset.median())), round(float(camera.variance.median()) ** 0.5)
        (100, 3)
    """
    if (dark is None) == (images is None) or (dark is None and flats is not None):
        raise InputError("Give dark frames, and flat fields if there are any. With no darks, give only images=.")
    if dark is None:
        return _from_scenes(stacks_of(images, "images", axes))
    darks, lit = stacks_of(dark, "dark frames", axes), [] if flats is None else stacks_of(flats, "flat frames", axes)
    if any(stack.images.sizes.get("channel", 1) > 1 for stack in darks):
        raise InputError(
            "The dark frames have several channels, which may come from different cameras or exposure times. "
            "Calibrate each on its own, with --select channel=NAME or .sel(channel=...)."
        )
    if lit and lit[0].frame != darks[0].frame:
        sizes = ["x".join(map(str, stacks[0].frame)) for stacks in (darks, lit)]
        raise InputError(f"The darks are {sizes[0]} and the flats {sizes[1]}. Record both with one region and binning.")
    measured = dark_maps(moments_of(darks, "dark frames"))
    gain = gain_map(moments_of(lit, "flat frames"), measured) if lit else np.ones_like(measured.offset)
    maps = CameraMaps(measured.offset, measured.variance, gain)
    flat_frames = sum(stack.planes * stack.captures for stack in lit)
    return _with_defects(maps, maps.hot, maps.noisy, darks=measured.frames, flats=flat_frames)
