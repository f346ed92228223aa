"""How bright frames are, and how much of them the detector clipped."""

import xarray as xr

from fmdscale.kernels.averaging import finite_mean
from fmdscale.kernels.clipping import clipped_share
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, same_kind
from fmdscale.schema import FRAME_DIMS


def clipping(images: Images, *, axes: str | None = None) -> Images:
    """The share of each frame's pixels that pile up at its highest or lowest value."""
    array = labelled(images, axes=axes)
    shares = map_frames("clipping", clipped_share, [Operand(array, FRAME_DIMS)], {}, float)
    return same_kind(finish(shares, array, "clipping", {"operation": "clipping"}), images, axes)


def brightness(images: xr.DataArray) -> xr.DataArray:
    """Each frame's mean."""
    means = map_frames("brightness", finite_mean, [Operand(images, FRAME_DIMS)], {}, float)
    return finish(means, images, "brightness", {"operation": "brightness"})
