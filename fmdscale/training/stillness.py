"""Which stacks hold still, so that the mean of their captures is a ground truth."""

import numpy as np
import xarray as xr

from fmdscale.datasets import captures_of
from fmdscale.errors import StoreError
from fmdscale.kernels.estimators.stack import MOVING
from fmdscale.messages import failure_lines, list_briefly
from fmdscale.ops.motion import drift
from fmdscale.ops.noise import estimate_noise
from fmdscale.progress import note
from fmdscale.saving.collect import collect
from fmdscale.schema import stack_namer

# Under heavy noise, even this much drift hardly shows as motion.
MOST_DRIFT = 1.0  # pixels


def still_stacks(images: xr.DataArray, others: str = "Left out") -> tuple[xr.DataArray, xr.Dataset]:
    """True for each still stack, and every stack's noise model. A note begins ``others`` and names each other."""
    counts, shifts = captures_of(images), drift(images)
    found, failed = collect(estimate_noise(images).assign(drift=shifts), counts > 1, "Calibrating stacks")
    if failed:
        raise StoreError(list_briefly(failure_lines(failed)))
    found = found.reset_coords(drop=True).transpose(*counts.dims, ...)
    far = (abs(found["drift"]) > MOST_DRIFT).any([dim for dim in shifts.dims if dim not in counts.dims])
    moving = (found["motion"] > MOVING) | far
    still = (found["estimator"] == "stack") & (found["pieces"] == "") & ~moving
    name_of = stack_namer(counts, tuple(map(str, counts.dims)))
    for stack in map(tuple, np.argwhere(((counts > 0) & ~still).values)):
        reason = "it moves" if moving.values[stack] else found["note"].values[stack] or "it lacks two distinct captures"
        note(f"{others} {name_of(stack)}: {reason}, so it has no ground truth.")
    return still, found.drop_vars(["drift", "axis"])
