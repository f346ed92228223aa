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
from fmdscale.ops.halos import input_of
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
    """Check each denoised frame against its raw frame, for signs that more than noise was removed. It needs no truth.

    Args:
        images: The raw frames.
        denoised: Their result, from `denoise` or from any other program, in the same units.
        noise: The noise model, in any form that `denoise` takes. Only the first two checks use it.
        camera, origin, axes: As they were given to `denoise`.

    Returns:
        A Dataset with four numbers for each frame:

        - ``mean_shift``: the change of the mean, as a share of the mean above the offset. It should be under 0.005.
          In a very dim or small frame it is scaled down, so that 0.005 is three standard errors of the mean.
        - ``residual_ratio``: the variance of what was removed, over the noise model's. About 0.5 to 1 is normal.
        - ``harm_risk``: the probability that the result is further from the true scene than the raw frame is, judged
          from the structure in what was removed. It is NaN for frames under about 48x48 pixels.
        - ``share_removed``: how much of the raw frame's finest grain was removed. It is near 1 as a rule, and 0 for a
          frame that was left as it was.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate("nuclei", captures=1, photons=60, offset=0).raw.values[0, 0, 0, 0]
        >>> checks = fs.check_denoised(raw, 1.1 * raw, noise=(3, 0))  # a "denoiser" that brightens by 10%
        >>> round(float(checks.mean_shift), 2)
        0.1
    """
    array = corrected(labelled(images, axes=axes), camera, origin)
    result = cover(labelled_like(denoised, array, "denoised"), array, "The denoised result")
    operands = [
        Operand(input_of(result, array), FRAME_DIMS),
        Operand(result, FRAME_DIMS),
        *noise_input(noise, array).operands,
    ]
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
