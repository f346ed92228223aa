"""Checking a denoised result against its input, with no ground truth."""

from operator import itemgetter
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.kernels.denoise.checks import compare_with_model, is_blank
from fmdscale.kernels.denoise.residual import measure_residual
from fmdscale.kernels.types import Array, as_floats
from fmdscale.learned.judge import harm_risk
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.camera import Camera, Origin, corrected
from fmdscale.ops.images import cover, finish, labelled, labelled_like, with_their_names
from fmdscale.ops.noise_input import Noise, model_of, noise_input
from fmdscale.schema import FRAME_DIMS

CHECKS = "mean_shift", "residual_ratio", "harm_risk", "share_removed"


def check_frame(noisy: Array, denoised: Array, *noise: Any) -> tuple[float, ...]:
    """The values of `CHECKS`."""
    noisy, denoised = as_floats(noisy), as_floats(denoised)
    residual = measure_residual(noisy, denoised)
    unchanged = not residual.tiles and not is_blank(noisy) and np.array_equal(noisy, denoised, equal_nan=True)
    removed = 0.0 if unchanged else residual.removed
    return *compare_with_model(noisy, denoised, model_of(*noise)), harm_risk(residual), removed


def check_denoised(
    images: Any,
    denoised: Any,
    noise: Noise = "auto",
    *,
    camera: Camera | None = None,
    origin: Origin = None,
    axes: str | None = None,
) -> xr.Dataset:
    """For each frame, four signs of how denoising went. The last two do not use the noise model.

    Args:
        camera, origin: As they were given to `denoise`.

    Returns:
        ``mean_shift``, as a share of the mean above the offset: it should be under 0.005.
        ``residual_ratio``, the variance of what was removed over the model's: about 0.5 to 1.
        ``harm_risk``, the probability that the result is further from the scene than the raw frame, judged from the
        structure in what was removed. It is NaN for frames under about 48x48 pixels.
        ``share_removed`` of the raw frame's finest grain: near 1 as a rule, and 0 for a frame that was left as it was.
    """
    array = corrected(labelled(images, axes=axes), camera, origin)
    result = cover(labelled_like(denoised, array, "denoised"), array, "The denoised result")
    operands = [Operand(array, FRAME_DIMS), Operand(result, FRAME_DIMS), *noise_input(noise, array).operands]
    figures = Operand(map_frames("check", check_frame, operands, {"figure": len(CHECKS)}, float), ["figure"])
    checks = xr.Dataset(
        {
            name: finish(
                map_frames(name, itemgetter(i), [figures], {}, float), array, name, {"operation": name}, [result]
            )
            for i, name in enumerate(CHECKS)
        }
    )
    return with_their_names(checks, images, axes)
