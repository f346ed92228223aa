"""The gain of a result that other captures cannot judge, because the scene moves or the method used them.

The result's method runs again on an excerpt of the stack, and is scored there: by how it follows a sample of noise if
the scene is still, and else on held-out pixels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fmdscale.errors import FmdscaleError
from fmdscale.kernels.gain import MOST_UNCERTAIN_RERUN, Gain, measure_gain
from fmdscale.kernels.held_out import HeldOut
from fmdscale.kernels.types import Array
from fmdscale.lineage import Step
from fmdscale.ops.denoising import denoise
from fmdscale.ops.methods import DEFAULT_METHOD, METHODS, make_denoiser, options_of
from fmdscale.ops.noise import estimate_noise
from fmdscale.studies.movie_scores import distinct_captures, excerpt, prepare_clip
from fmdscale.studies.report.stacks import ReportStack, with_frame_numbers

_MOST_VOXELS = 2**21
_MOST_DIFFERENCE = 0.5  # between the second run and the result, as a share of the squared error
_QUICK = 2**18  # voxels, for methods that take seconds a frame
_SLOW_METHODS = ("ksvd", "epll", "wnnm")


def arguments_of(recipe: Sequence[Step]) -> dict[str, Any] | None:
    """What `denoise` needs to repeat the last step. None for another step, or for a user's own weights or function."""
    if not recipe:
        return {"method": DEFAULT_METHOD}  # a guess, which `rerun_gain` tests
    if (step := recipe[-1])["operation"] != "denoise" or step["method"] not in METHODS:
        return None
    options = {name: step[name] for name in options_of(step["method"]) if name in step and name != "weights"}
    try:
        parameters = make_denoiser(step["method"], options).parameters()
    except FmdscaleError:
        return None
    neighbours = None if step.get("neighbours") == "auto" else step.get("neighbours")
    same = all(step.get(name) == value for name, value in parameters.items())
    return {"method": step["method"], "neighbours": neighbours, **options} if same else None


def _held_out_gain(raw: Array, again: Array, run: Callable[[Array], Array]) -> tuple[Gain, float]:
    """And the raw frames' squared error."""
    held_out = HeldOut(raw)
    if np.isnan(held_out.noise.value):
        return Gain(withheld="there are too few pixels, or they show no noise"), np.nan
    error = held_out.error(again, run(held_out.masked))
    if not error.uncertainty <= MOST_UNCERTAIN_RERUN * error.value:
        return Gain(withheld="there are too few frames or pixels to measure so small an error"), np.nan
    worth = held_out.noise.value / error.value
    return Gain(worth, worth * error.uncertainty / error.value), held_out.noise.value


def _still_gain(raw: Array, again: Array, run: Callable[[Array], Array]) -> tuple[Gain, float]:
    """As `_held_out_gain`, from the middle plane of a still scene. It holds for correlated noise too."""
    plane = len(raw) // 2
    is_plane = (np.arange(len(raw)) == plane).reshape(-1, 1, 1, 1)
    gain = measure_gain(raw[plane], again[plane], lambda nudges: run(raw + is_plane * nudges)[plane])
    return gain, float(np.nanmean(np.diff(raw[plane], axis=0) ** 2) / 2)


def rerun_gain(source: ReportStack, result: ReportStack, arguments: dict[str, Any], is_still: bool) -> Gain:
    frames = with_frame_numbers(source.frames())
    part = excerpt(frames.sizes, _QUICK if arguments["method"] in _SLOW_METHODS else _MOST_VOXELS)
    raw, stored = (images.isel(part).compute() for images in (frames, result.frames()))
    if not (captures := distinct_captures(raw.values)):
        return Gain(withheld="the frames are blank")
    raw, stored = (prepare_clip(images, captures, longer_second=not is_still) for images in (raw, stored))
    noise = estimate_noise(frames).compute()

    def run(pixels: Array) -> Array:
        return denoise(raw.copy(data=pixels), noise=noise, **arguments).values

    again = run(raw.values)
    gain, raw_error = (_still_gain if is_still else _held_out_gain)(raw.values, again, run)
    if np.nanmean((again - stored.values) ** 2) > _MOST_DIFFERENCE * raw_error / gain.worth:
        return Gain(withheld=f"{arguments['method']}, run again with the default noise model, gives another result")
    return gain
