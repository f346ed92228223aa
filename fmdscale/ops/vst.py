"""The variance-stabilising transform and its inverses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fmdscale.errors import InputError, check_choice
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
    """Transform images so that their noise has variance 1 at every brightness: the generalised Anscombe transform.

    A pixel ``z`` becomes ``2 / a * sqrt(a * z + 3/8 * a**2 + b)``. As ``a`` goes to 0 a constant is subtracted, which
    leaves ``z / sqrt(b)``. A model without noise gives NaN. The arguments are those of `denoise`.

    Returns:
        float32, in units of the noise's standard deviation.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> counts = 3 * np.random.default_rng(0).poisson([[[10]], [[1000]]], (2, 100, 100))  # a dim and a bright frame
        >>> fs.anscombe(counts, noise=(3, 0)).std(axis=(1, 2)).round(1).tolist()
        [1.0, 1.0]
    """
    return _map(vst.anscombe, images, noise, axes)


def inverse_anscombe(values: Images, noise: Noise, method: str = "exact", *, axes: str | None = None) -> Images:
    """Turn the values that `anscombe` gave, usually after denoising them, back into the images' units.

    Args:
        values: The transformed images.
        noise: The model that `anscombe` was given: a pair ``(a, b)`` or a Dataset.
        method: ``"exact"`` is unbiased for denoised values (Makitalo and Foi 2013), ``"closed-form"``
            approximates it, and ``"asymptotic"`` holds above about 20 photons. ``"algebraic"`` undoes
            `anscombe` itself, and is biased for denoised values.
        axes: As for `denoise`.

    Returns:
        float32 in the original images' units.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> photons = np.random.default_rng(0).poisson(2.0, (200, 200))
        >>> denoised = fs.anscombe(photons, (1, 0)).mean(keepdims=True)  # the best denoiser for a flat scene
        >>> [round(fs.inverse_anscombe(denoised, (1, 0), how).item(), 1) for how in ("exact", "algebraic")]
        [2.0, 1.8]
    """
    check_choice("inverse", method, vst.INVERSES)
    if isinstance(noise, str):
        raise InputError("The noise cannot be estimated from stabilised values. Pass the model that `anscombe` had.")
    return _map(vst.inverse_anscombe, values, noise, axes, method=method)
