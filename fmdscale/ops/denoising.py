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
from fmdscale.ops.camera import Camera, Origin, corrected
from fmdscale.ops.halos import mark_input
from fmdscale.ops.images import Images, finish, labelled, same_kind
from fmdscale.ops.methods import DEFAULT_METHOD, make_denoiser
from fmdscale.ops.model_guard import ModelGuard
from fmdscale.ops.neighbours import checked_limit, denoise_with_neighbours
from fmdscale.ops.noise_input import Noise, NoiseInput, model_of, noise_input
from fmdscale.schema import FRAME_DIMS, SERIES_DIMS


def _denoise(
    frames: Sequence[Array], *noise: Sequence[Any], denoiser: Denoiser, guard: ModelGuard, out: Sequence[Array]
) -> None:
    models = list(map(model_of, *noise))
    if not denoiser.blind:
        guard.inspect(frames, models)
    denoise_frames(frames, models, denoiser, out)


def _denoise_each(
    images: xr.DataArray, model: NoiseInput, denoiser: Denoiser, guard: ModelGuard, key: Any
) -> xr.Variable:
    return map_frames(
        "denoise",
        partial(_denoise, denoiser=denoiser, guard=guard),
        [Operand(images, FRAME_DIMS), *model.operands],
        {dim: images.sizes[dim] for dim in FRAME_DIMS},
        np.float32,
        key=key,
        batch=partial(denoiser.batch_size, images.sizes["y"] * images.sizes["x"]),
        gpu=denoiser.needs_gpu,
    )


def denoise(
    images: Images,
    method: Any = DEFAULT_METHOD,
    *,
    noise: Noise = "auto",
    neighbours: int | None = None,
    camera: Camera | None = None,
    origin: Origin = None,
    axes: str | None = None,
    **options: Any,
) -> Images:
    """Remove the shot noise and read noise from fluorescence images, and keep their units and brightness.

    NaN pixels stay where they are. A frame whose noise is nil or cannot be estimated comes back as it is, and the
    ``fmdscale`` logger warns of it.

    Args:
        images: A DataArray with ``y`` and ``x``, or an array ``(y, x)`` or ``(capture, y, x)``, in raw counts.
        method: ``fmdnet``, the bundled network, or ``bm4d``, in which nothing is learned. Both use the neighbouring
            captures and planes. These take each frame alone: ``bm3d``, ``nlm``, ``purelet``, ``ksvd``, ``ksvd-dct``,
            ``ksvd-global``, ``epll``, ``wnnm``; ``dncnn`` or ``n2n`` with ``weights=``; or a function that denoises a
            frame with Gaussian noise of variance 1.
        noise: An estimator's name, a pair ``(a, b)``, or a Dataset from `estimate_noise`.
            ``(0, sigma**2)`` is plain Gaussian noise.
        neighbours: The most frames that are used on each side of a frame, up to 31. With 0, each is taken alone.
        camera, origin: An sCMOS camera's maps, and where the frames lie on them. See `correct_camera`.
        axes: A letter for each axis of an array that does not name them, such as ``"TCZYX"`` or ``"YXC"``.
        options: The method's own, such as ``profile="fast"`` for BM3D.

    Returns:
        float32 in the input's units, of the same shape and kind. If the input is lazy, so is the result.

    Example:
        >>> import fmdscale as fs
        >>> cells = fs.simulate("nuclei", captures=3, shape=(64, 64), photons=5).compute()
        >>> clean = fs.denoise(cells.raw)
        >>> gain = fs.psnr(clean, cells.reference) - fs.psnr(cells.raw, cells.reference)  # in dB
        >>> clean.dtype, bool(gain.min() > 6)
        (dtype('float32'), True)
    """
    array: xr.DataArray = corrected(labelled(images, axes=axes), camera, origin)
    limit, denoiser = checked_limit(neighbours), make_denoiser(method, options)
    time = next((dim for dim in array.dims if str(dim).lower() in ("time", "frame")), None)
    if denoiser.with_context and time and "capture" not in {*array.dims, *array.coords}:
        # Elsewhere a dimension of such a name labels separate stacks, and stored archives rely on that.
        noise = noise.rename({time: "capture"}) if isinstance(noise, xr.Dataset) and time in noise.dims else noise
        result = denoise(array.rename({time: "capture"}), method, noise=noise, neighbours=neighbours, **options)
        return same_kind(result.rename(capture=time), images, axes)
    denoiser.check_input(np.dtype(array.encoding.get("stored_dtype", array.dtype)))
    model: NoiseInput = noise_input((0, 0) if denoiser.blind and isinstance(noise, str) else noise, array)
    step = {
        "operation": "denoise",
        "method": method if isinstance(method, str) else "callable",
        **denoiser.parameters(),
    }
    if denoiser.with_context:
        step["neighbours"] = "auto" if limit is None else limit
    guard, key = ModelGuard.of(noise, array), (step, denoiser.needs_gpu)
    if denoiser.with_context and limit != 0 and any(array.sizes.get(dim, 1) > 1 for dim in SERIES_DIMS):
        values, as_read = denoise_with_neighbours(array, model, denoiser, guard, limit, key)
    else:
        values, as_read = _denoise_each(array, model, denoiser, guard, key), array.variable
    result = finish(values, array, "denoised", step, model.arrays)
    mark_input(result, array, as_read)
    if isinstance(images, xr.DataArray) and not denoiser.blind:
        result = result.assign_coords(model.coords)
    return same_kind(result, images, axes)
