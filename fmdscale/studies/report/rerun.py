"""The gain of a result that other captures cannot judge, because the scene moves or the method used them.

The result's method runs again on an excerpt of the stack, and is scored there on held-out pixels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fmdscale.errors import FmdscaleError
from fmdscale.kernels.gain import Gain
from fmdscale.kernels.held_out import HeldOut
from fmdscale.lineage import Step
from fmdscale.ops.denoising import denoise
from fmdscale.ops.methods import METHODS, make_denoiser, options_of
from fmdscale.ops.noise import estimate_noise
from fmdscale.schema import SERIES_DIMS
from fmdscale.studies.movie_scores import distinct_captures, excerpt
from fmdscale.studies.report.stacks import Stack, with_frame_numbers

_MOST_VOXELS = 2**21
_MOST_UNCERTAIN = 0.25  # the standard error, as a share of the figure
_MOST_DIFFERENCE = 0.5  # between the second run and the result, as a share of the squared error
_QUICK = 2**18  # voxels, for methods that take seconds a frame
_SLOW_METHODS = ("ksvd", "epll", "wnnm")


def arguments_of(recipe: Sequence[Step]) -> dict[str, Any] | None:
    """What `denoise` needs to repeat the last step. None for another step, or for a user's own weights or function."""
    step = recipe[-1] if recipe else {}
    if step.get("operation") != "denoise" or step["method"] not in METHODS:
        return None
    options = {name: step[name] for name in options_of(step["method"]) if name in step and name != "weights"}
    try:
        parameters = make_denoiser(step["method"], options).parameters()
    except FmdscaleError:
        return None
    neighbours = None if step.get("neighbours") == "auto" else step.get("neighbours")
    same = all(step.get(name) == value for name, value in parameters.items())
    return {"method": step["method"], "neighbours": neighbours, **options} if same else None


def rerun_gain(source: Stack, result: Stack, arguments: dict[str, Any]) -> Gain:
    frames = with_frame_numbers(source.frames())
    part = excerpt(frames.sizes, _QUICK if arguments["method"] in _SLOW_METHODS else _MOST_VOXELS)
    raw, stored = (images.isel(part).compute() for images in (frames, result.frames()))
    if not (captures := distinct_captures(raw.values)):
        return Gain(withheld="the frames are blank")
    raw, stored = (images.where(np.isfinite(images)).isel(capture=captures) for images in (raw, stored))
    order = sorted(SERIES_DIMS, key=raw.sizes.__getitem__)  # noise is measured along the longer
    raw, stored = raw.transpose(*order, ...), stored.transpose(*order, ...)
    held_out, noise = HeldOut(raw.values), estimate_noise(frames).compute()
    if np.isnan(held_out.noise.value):
        return Gain(withheld="there are too few pixels, or they show no noise")
    masked = raw.copy(data=held_out.masked)
    again, masked_result = (denoise(images, noise=noise, **arguments).values for images in (raw, masked))
    error = held_out.error(again, masked_result)
    if not error.uncertainty <= _MOST_UNCERTAIN * error.value:
        return Gain(withheld="there are too few frames or pixels to measure so small an error")
    if not np.nanmean((again - stored.values) ** 2) <= _MOST_DIFFERENCE * error.value:
        return Gain(withheld="its method, run again with the default noise model, gives another result")
    worth = held_out.noise.value / error.value
    return Gain(worth, worth * error.uncertainty / error.value)
