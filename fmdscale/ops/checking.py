"""Checking a denoised result against its input, with no ground truth."""

from operator import itemgetter
from typing import Any

import xarray as xr

from fmdscale.kernels.denoise.checks import compare_with_model
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import cover, finish, labelled, labelled_like, with_their_names
from fmdscale.ops.noise_input import Noise, model_of, noise_input
from fmdscale.schema import FRAME_DIMS


def _check(noisy: Any, denoised: Any, *noise: Any) -> tuple[float, float]:
    return compare_with_model(noisy, denoised, model_of(*noise))


def check_denoised(images: Any, denoised: Any, noise: Noise = "auto", *, axes: str | None = None) -> xr.Dataset:
    """For each frame, two signs that denoising went well.

    Returns:
        ``mean_shift``, as a share of the mean above the offset: it should be under 0.005.
        ``residual_ratio``, the variance of what was removed over the model's: about 0.5 to 1.
        Over 1, signal went too; far under, the noise was left in.
    """
    array = labelled(images, axes=axes)
    result = cover(labelled_like(denoised, array, "denoised"), array, "The denoised result")
    model = noise_input(noise, array)
    operands = [Operand(array, FRAME_DIMS), Operand(result, FRAME_DIMS), *model.operands]
    both = map_frames("check", _check, operands, {"figure": 2}, float)
    checks = xr.Dataset(
        {
            name: finish(
                map_frames(name, itemgetter(i), [Operand(both, ["figure"])], {}, float),
                array,
                name,
                {"operation": name},
                [result],
            )
            for i, name in enumerate(["mean_shift", "residual_ratio"])
        }
    )
    return with_their_names(checks, images, axes)
