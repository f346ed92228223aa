"""Measuring how bright frames are, and how much of them the detector clipped."""

import xarray as xr

from fmdscale.kernels.averaging import finite_mean
from fmdscale.kernels.clipping import clipped_share
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, same_kind
from fmdscale.schema import FRAME_DIMS


def clipping(images: Images, *, axes: str | None = None) -> Images:
    """Measure the share of each frame's pixels that the detector clipped, at the top or the bottom of its range.

    Clipping shows as a pile of pixels at the frame's highest or lowest value, so the bit depth need not be known.
    ``images`` and ``axes`` are as for `denoise`.

    Returns:
        A number from 0 to 1 for each frame.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> ramp = np.arange(5120).reshape(64, 80)
        >>> round(float(fs.clipping(np.minimum(ramp, 4095))), 2)  # a 12-bit detector saturates
        0.2
    """
    array = labelled(images, axes=axes)
    shares = map_frames("clipping", clipped_share, [Operand(array, FRAME_DIMS)], {}, float)
    return same_kind(finish(shares, array, "clipping", {"operation": "clipping"}), images, axes)


def brightness(images: xr.DataArray) -> xr.DataArray:
    """Each frame's mean."""
    means = map_frames("brightness", finite_mean, [Operand(images, FRAME_DIMS)], {}, float)
    return finish(means, images, "brightness", {"operation": "brightness"})
