"""A denoising run that checks itself, and what the checks say in plain words."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.io.manifest import StackNames
from fmdscale.ops.checking import check_denoised
from fmdscale.ops.denoising import denoise
from fmdscale.schema import SERIES_DIMS

_MOST_SHIFT = 0.005
_RESIDUAL_RANGE = (0.1, 1.3)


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


def stack_checks(result: xr.Dataset) -> xr.Dataset:
    """Each stack's largest ``mean_shift``, its median ``residual_ratio``, and its note."""
    inside = [dim for dim in SERIES_DIMS if dim in result["mean_shift"].dims]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # absent stacks are all NaN
        checks = xr.Dataset(
            {
                "mean_shift": abs(result["mean_shift"]).max(inside),
                "residual_ratio": result["residual_ratio"].median(inside),
            }
        )
    notes = result["note"].variable if "note" in result else xr.Variable((), "")
    checks["note"] = notes.isel(dict.fromkeys(inside, 0), missing_dims="ignore").set_dims(checks["mean_shift"].sizes)
    return checks


def concerns(result: xr.Dataset) -> Iterator[tuple[str, str]]:
    """The stacks that are worth a look, each with the reason."""
    checks = stack_checks(result)
    dims = tuple(map(str, checks["mean_shift"].dims))
    name_of = StackNames(checks, dims)
    shifts, ratios, notes = (checks[name].transpose(*dims).values for name in ("mean_shift", "residual_ratio", "note"))
    low, high = _RESIDUAL_RANGE
    odd = (shifts > _MOST_SHIFT) | ~((ratios >= low) & (ratios <= high))
    for stack in map(tuple, np.argwhere(odd & ~np.isnan(shifts))):
        shift, ratio = shifts[stack], ratios[stack]
        if np.isnan(ratio):
            reason = f"left as it was: {notes[stack] or 'its noise model is nil'}"
        elif shift > _MOST_SHIFT:
            reason = f"a frame's mean moved by {shift:.1%}"
        elif ratio > high:
            reason = f"{ratio:.1f} times the noise's variance was removed, so detail may have gone too"
        else:
            reason = f"only {ratio:.0%} of the noise's variance was removed"
        yield name_of(stack), reason
