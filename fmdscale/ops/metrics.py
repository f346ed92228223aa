"""Image quality against a reference: PSNR and SSIM for each frame."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fmdscale.errors import InputError
from fmdscale.kernels import metrics
from fmdscale.ops.blocks import Operand, map_frames
from fmdscale.ops.images import Images, finish, labelled, matched_reference, same_kind
from fmdscale.schema import FRAME_DIMS


def _score(
    kernel: Callable[..., float], images: Images, reference: Any, data_range: float | None, axes: str | None
) -> Images:
    array, name = labelled(images, axes=axes), kernel.__name__
    truth = matched_reference(reference, array)
    if data_range is not None and not data_range > 0:
        raise InputError(f"data_range is {data_range}, but must be positive.")
    operands = [Operand(array, FRAME_DIMS), Operand(truth, FRAME_DIMS)]
    scores = map_frames(name, partial(kernel, data_range=data_range), operands, {}, float, key=data_range)
    return same_kind(finish(scores, array, name, {"operation": name, "data_range": data_range}, [truth]), images, axes)


def psnr(images: Images, reference: Any, *, data_range: float | None = None, axes: str | None = None) -> Images:
    """Score each frame against a reference by its peak signal-to-noise ratio.

    That is ``10 log10(data_range**2 / mean squared error)``. Nothing is clipped, and NaN pixels are left out.

    Args:
        images, axes: As for `denoise`.
        reference: The images without noise. It may lack ``capture``, so that one frame serves a whole stack.
        data_range: The peak, in the images' units. By default, each reference frame's maximum minus its minimum.

    Returns:
        The ratio in dB for each frame. Higher is better, and 3 dB more is half the squared error.

    Example:
        >>> import numpy as np
        >>> import fmdscale as fs
        >>> truth = np.zeros((8, 8))
        >>> round(float(fs.psnr(truth + 1, truth, data_range=100)), 1)
        40.0
    """
    return _score(metrics.psnr, images, reference, data_range, axes)


def ssim(images: Images, reference: Any, *, data_range: float | None = None, axes: str | None = None) -> Images:
    """Score each frame against a reference by its structural similarity (Wang et al. 2004).

    The window is an 11x11 Gaussian of sigma 1.5 pixels. The border counts too, with edge pixels repeated, as in the FMD
    paper; scikit-image leaves it out. The arguments are those of `psnr`.

    Returns:
        A number of at most 1 for each frame. Only a frame that equals its reference scores 1.

    Example:
        >>> import fmdscale as fs
        >>> cells = fs.simulate("nuclei", captures=1, shape=(32, 32), photons=5).squeeze()
        >>> round(float(fs.ssim(cells.reference, cells.reference)), 3)
        1.0
        >>> bool(fs.ssim(cells.raw, cells.reference) < 0.7)
        True
    """
    return _score(metrics.ssim, images, reference, data_range, axes)
