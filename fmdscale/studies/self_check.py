"""The checks that ``fmdscale denoise`` runs on its own result, and their findings in plain words."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from fmdscale.datasets import sources_of
from fmdscale.messages import plural
from fmdscale.ops.checking import check_denoised
from fmdscale.ops.denoising import denoise
from fmdscale.schema import SERIES_DIMS, stack_namer

_MOST_SHIFT = 0.005
_MOST_REMOVED = 1.6  # of the model's variance
_LEAST_REMOVED = 0.03  # of the raw frame's finest grain
MOST_RISK, _CERTAIN = 0.55, 0.9  # over a run of frames, and in one
_RUN = 4


class Concern(NamedTuple):
    """A stack whose result failed a check, and why."""

    stack: str
    source: str  # its file, if that is known
    reason: str


def checked_result(images: xr.DataArray, method: str, noise: xr.Dataset, **options: Any) -> xr.Dataset:
    """``denoised``, with its whole noise model and each frame's checks. All lazy."""
    denoised = denoise(images, method, noise=noise, **options)
    checks = check_denoised(images, denoised, noise)
    extras = {
        name: array.variable
        for name, array in (*noise.data_vars.items(), *checks.data_vars.items())
        if name not in denoised.coords
    }
    return denoised.to_dataset().assign(extras)


def _worst_run(values: xr.DataArray, inside: Sequence[str]) -> xr.DataArray:
    """The largest mean over a few frames in a row, so that a chance reading in a long movie does not count."""
    if not inside:
        return values
    along = max(inside, key=lambda dim: values.sizes[dim])
    run = min(_RUN, values.sizes[along])
    runs = sliding_window_view(values.transpose(..., along).values, run, axis=-1)
    return xr.DataArray(np.nanmean(runs, axis=-1), dims=values.transpose(..., along).dims).max(inside)


def _by_stack(result: xr.Dataset) -> xr.Dataset:
    """Each stack's figures, from those of its frames."""
    shifts = result["mean_shift"]
    inside = [dim for dim in SERIES_DIMS if dim in shifts.dims]
    # A stored result may hold only the checks that use the noise model.
    risk, removed = (result.get(name, np.nan * shifts) for name in ("harm_risk", "share_removed"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # absent stacks are all NaN
        figures = {
            "frames": (shifts.notnull() | removed.notnull()).sum(inside),
            "shift": abs(shifts).max(inside),
            "ratio": result["residual_ratio"].median(inside),
            "risk": risk.max(inside),
            "lasting_risk": _worst_run(risk, inside),
            "risky": (risk > MOST_RISK).sum(inside),
            "unchanged": (removed == 0).sum(inside),
            "least_removed": -_worst_run(-removed, inside),
        }
    return xr.Dataset(figures).transpose(*figures["frames"].dims)


def _reason(stack: Any, note: str) -> str:
    """Empty if nothing is amiss."""
    cause = note or "its noise model is nil, or puts the dark level above its pixels"
    if np.isnan(stack.ratio) and not stack.least_removed > 0:
        return f"left as it was: {cause}"
    if stack.lasting_risk > MOST_RISK or stack.risk > _CERTAIN:
        frames = f"{stack.risky:,} of {stack.frames:,} frames" if stack.frames > 1 else "the frame"
        return f"structure was removed with the noise, so {frames} may be worse than raw. Check the noise model"
    if stack.unchanged:
        return f"{stack.unchanged:,} of {plural(stack.frames, 'frame')} left as they were: {cause}"
    if stack.shift > _MOST_SHIFT:
        return f"a frame's mean moved by {stack.shift:.1%}"
    if stack.ratio > _MOST_REMOVED:
        return f"{stack.ratio:.1f} times the noise's variance was removed, so detail may have gone too"
    if stack.least_removed < _LEAST_REMOVED:
        return f"only {stack.least_removed:.0%} of the noise's variance was removed, so frames are nearly raw"
    return ""


def concerns(result: xr.Dataset) -> Iterator[Concern]:
    """The stacks that are worth a look, each with its gravest reason. ``result`` holds `check_denoised`'s figures."""
    stacks = _by_stack(result)
    frames = stacks["frames"]
    notes = result.variables.get("note", xr.Variable((), ""))
    notes = notes.isel(dict.fromkeys(SERIES_DIMS, 0), missing_dims="ignore").set_dims(frames.sizes).values
    name_of, sources = stack_namer(frames, tuple(map(str, frames.dims))), sources_of(result, frames.sizes)
    columns = {str(name): column.values for name, column in stacks.data_vars.items()}
    for at in map(tuple, np.argwhere(frames.values > 0)):
        if reason := _reason(SimpleNamespace(**{name: column[at] for name, column in columns.items()}), notes[at]):
            yield Concern(name_of(at), sources[at], reason)


def verdict(results: Iterable[xr.Dataset]) -> str:
    """The closing message when no stack failed a check. It also says how many were too small to be checked fully."""
    untested = sum(int(((stacks["frames"] > 0) & stacks["risk"].isnull()).sum()) for stacks in map(_by_stack, results))
    if untested:
        return f"Every stack kept its mean. Too small to check for lost structure: {plural(untested, 'stack')}."
    return "Every stack kept its mean, and what was removed shows no sign of a frame made worse."
