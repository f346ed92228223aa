"""Scores against a reference, one for each frame."""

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
    """Peak signal-to-noise ratio in dB, ``10 log10(data_range**2 / mean squared error)``.

    ``data_range`` defaults to each reference frame's own range. Nothing is clipped, and NaN pixels
    are left out.
    """
    return _score(metrics.psnr, images, reference, data_range, axes)


def ssim(images: Images, reference: Any, *, data_range: float | None = None, axes: str | None = None) -> Images:
    """Structural similarity (Wang et al. 2004), with an 11x11 Gaussian window of sigma 1.5.

    ``data_range`` is as for `psnr`. The border counts too, with edge pixels repeated, as in the FMD paper;
    scikit-image leaves it out.
    """
    return _score(metrics.ssim, images, reference, data_range, axes)
