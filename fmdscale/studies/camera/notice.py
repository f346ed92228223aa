"""Noticing a camera's defects in images that were given no maps."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from fmdscale.datasets import main_images
from fmdscale.errors import FmdscaleError
from fmdscale.kernels.camera.scenes import glaring_defects
from fmdscale.kernels.denoise.tiling import middle
from fmdscale.ops.camera import is_corrected
from fmdscale.studies.camera.reading import spread_frames, stacks_in

_FRAMES = 12
_SIDE = 256
_SMALLEST_SIDE = 32
_FEWEST_DEFECTS = 4


def _notice(images: xr.DataArray) -> str:
    frame = images.sizes["y"], images.sizes["x"]
    if min(frame) < _SMALLEST_SIDE or is_corrected(images) or images.attrs.get("recipe"):
        return ""
    try:
        frames = spread_frames(stacks_in(images), _FRAMES, middle(frame, _SIDE))
    except (FmdscaleError, OSError):  # the command itself names the stacks that cannot be read
        return ""
    if not frames or (defects := glaring_defects(np.array(frames))).sum() < _FEWEST_DEFECTS:
        return ""
    return (
        f"At least {defects.mean():.2%} of the pixels look hot or noisy, as in an sCMOS camera. They are not "
        "corrected, and can pass for spots. Record 200 dark frames, run `fmdscale camera DARKS`, and give "
        "--camera camera.tif. Without darks, `fmdscale camera --no-darks IMAGES` finds them in many fields."
    )


def defect_notice(datasets: Iterable[xr.Dataset]) -> str:
    """What to tell the user if the middle of a few raw frames shows hot or noisy pixels, and else nothing."""
    return next(filter(None, map(_notice, map(main_images, datasets))), "")
