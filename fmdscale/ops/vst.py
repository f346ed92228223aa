"""The variance-stabilising transform and its inverses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.noise import vst
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, same_kind
from fmdscale.ops.noise_input import Noise, NoiseInput, model_of, noise_input
from fmdscale.schema import FRAME_DIMS


def _transform(frame: Array, *noise: Any, kernel: Callable[..., Array]) -> Array:
    model = model_of(*noise)
    return kernel(frame, model) if model.is_noisy else np.full(frame.shape, np.nan, np.float32)


def _map(kernel: Callable[..., Array], images: Images, noise: Noise, axes: str | None, **options: str) -> Images:
    array, name = labelled(images, axes=axes), kernel.__name__
    model: NoiseInput = noise_input(noise, array)
    frame = {dim: array.sizes[dim] for dim in FRAME_DIMS}
    operands = [Operand(array, FRAME_DIMS), *model.operands]
    values = map_frames(
        name, partial(_transform, kernel=partial(kernel, **options)), operands, frame, np.float32, key=options
    )
    return same_kind(finish(values, array, name, {"operation": name, **options}, model.arrays), images, axes)


def anscombe(images: Images, noise: Noise, *, axes: str | None = None) -> Images:
    """The generalised Anscombe transform, ``2 / a * sqrt(a * z + 3/8 * a**2 + b)``: noise of variance 1.

    As ``a`` goes to 0 a constant is taken off, which leaves ``z / sqrt(b)``. A model without noise gives NaN.
    """
    return _map(vst.anscombe, images, noise, axes)


def inverse_anscombe(values: Images, noise: Noise, method: str = "exact", *, axes: str | None = None) -> Images:
    """From stabilised values back to image units.

    Args:
        method: ``"exact"`` is unbiased for denoised values (Makitalo and Foi 2013), ``"closed-form"``
            approximates it, and ``"asymptotic"`` holds over about 20 photons. ``"algebraic"`` undoes
            `anscombe` itself, and is biased for denoised values.
    """
    if method not in vst.INVERSES:
        raise InputError(f"Unknown inverse {method!r}. Choose from: {', '.join(vst.INVERSES)}.")
    if isinstance(noise, str):
        raise InputError("The noise cannot be estimated from stabilised values. Pass the model that `anscombe` had.")
    return _map(vst.inverse_anscombe, values, noise, axes, method=method)
