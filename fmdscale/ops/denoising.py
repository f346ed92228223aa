"""Denoising."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.pipeline import denoise_frames
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, same_kind
from fmdscale.ops.methods import make_denoiser
from fmdscale.ops.model_guard import ModelGuard
from fmdscale.ops.noise_input import Noise, NoiseInput, model_of, noise_input
from fmdscale.schema import FRAME_DIMS


def _denoise(
    frames: Sequence[Array], *noise: Sequence[Any], denoiser: Denoiser, guard: ModelGuard, out: Sequence[Array]
) -> None:
    models = list(map(model_of, *noise))
    if not denoiser.blind:
        guard.inspect(frames, models)
    denoise_frames(frames, models, denoiser, out)


def denoise(images: Images, method: Any = "bm3d", *, noise: Noise = "auto", **options: Any) -> Images:
    """Denoise each frame. The result is float32, in the input's units, with its brightness kept.

    NaN pixels stay where they are. A frame whose noise is nil or cannot be estimated comes back as it is, and the
    ``fmdscale`` logger warns of it.

    Args:
        method: ``bm3d``, ``nlm``, ``purelet``, ``ksvd``, ``ksvd-dct``, ``ksvd-global``, ``epll``, ``wnnm``,
            ``fmdnet``; ``dncnn`` or ``n2n`` with ``weights=``; or a function that denoises a frame with
            Gaussian noise of variance 1.
        noise: An estimator's name, a pair ``(a, b)``, or a Dataset from `estimate_noise`.
            ``(0, sigma**2)`` is plain Gaussian noise.
        options: The method's own, such as ``profile="fast"`` for BM3D.
    """
    array = labelled(images)
    denoiser = make_denoiser(method, options)
    denoiser.check_input(np.dtype(array.encoding.get("stored_dtype", array.dtype)))
    model: NoiseInput = noise_input((0, 0) if denoiser.blind and isinstance(noise, str) else noise, array)
    step = {
        "operation": "denoise",
        "method": method if isinstance(method, str) else "callable",
        **denoiser.parameters(),
    }
    values = map_frames(
        "denoise",
        partial(_denoise, denoiser=denoiser, guard=ModelGuard.of(noise, array)),
        [Operand(array, FRAME_DIMS), *model.operands],
        {dim: array.sizes[dim] for dim in FRAME_DIMS},
        np.float32,
        key=(step, denoiser.needs_gpu),
        batch=denoiser.batch_size(array.sizes["y"] * array.sizes["x"]),
        gpu=denoiser.needs_gpu,
    )
    result = finish(values, array, "denoised", step, model.arrays)
    if isinstance(images, xr.DataArray) and not denoiser.blind:
        result = result.assign_coords(model.coords)
    return same_kind(result, images)
