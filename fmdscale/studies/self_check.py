"""A denoising run that checks itself, and what the checks say in plain words."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fmdscale.datasets import sources_of
from fmdscale.ops.checking import check_denoised
from fmdscale.ops.denoising import denoise
from fmdscale.schema import SERIES_DIMS, stack_namer

_MOST_SHIFT = 0.005
_LEAST_REMOVED, _MOST_REMOVED = 0.1, 1.3  # of the noise's variance


class Concern(NamedTuple):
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


def _reason(shift: float, ratio: float, note: str) -> str:
    if np.isnan(ratio):
        return f"left as it was: {note or 'its noise model is nil'}"
    if shift > _MOST_SHIFT:
        return f"a frame's mean moved by {shift:.1%}"
    if ratio > _MOST_REMOVED:
        return f"{ratio:.1f} times the noise's variance was removed, so detail may have gone too"
    return f"only {ratio:.0%} of the noise's variance was removed"


def concerns(result: xr.Dataset) -> Iterator[Concern]:
    """The stacks that are worth a look, by their largest ``mean_shift`` and their median ``residual_ratio``."""
    inside = [dim for dim in SERIES_DIMS if dim in result["mean_shift"].dims]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # absent stacks are all NaN
        largest, median = abs(result["mean_shift"]).max(inside), result["residual_ratio"].median(inside)
    shifts, ratios = largest.values, median.transpose(*largest.dims).values
    notes = result.variables.get("note", xr.Variable((), ""))
    notes = notes.isel(dict.fromkeys(inside, 0), missing_dims="ignore").set_dims(largest.sizes)
    name_of, sources = stack_namer(largest, tuple(map(str, largest.dims))), sources_of(result, largest.sizes)
    fine = (shifts <= _MOST_SHIFT) & (ratios >= _LEAST_REMOVED) & (ratios <= _MOST_REMOVED)
    for at in map(tuple, np.argwhere(~fine & ~np.isnan(shifts))):
        yield Concern(name_of(at), sources[at], _reason(shifts[at], ratios[at], notes.values[at]))
