"""Finding out which stacks hold still, so that the mean of their captures can serve as a ground truth."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from fmdscale.datasets import captures_of, stack_list
from fmdscale.errors import StoreError
from fmdscale.kernels.activity import activity
from fmdscale.kernels.estimators.stack import MOVING
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.messages import failure_lines, list_briefly
from fmdscale.ops.blocks import map_frames
from fmdscale.ops.motion import drift
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.noise_input import model_of
from fmdscale.ops.sampling import sample_stacks
from fmdscale.progress import note
from fmdscale.saving.collect import collect
from fmdscale.schema import stack_namer

# Under heavy noise, even this much drift hardly shows as motion.
MOST_DRIFT = 1.0  # pixels
LONGEST_STILL = 100  # captures; dim activity is too faint to detect, so a longer stack is taken for a time-lapse
_MODEL = ("a", "b", "offset", "spectrum", "pieces")
_MOST_ACTIVITY = 1.25  # real still stacks give under 1


class SurveyedStack(NamedTuple):
    """One stack's noise model, and whether its scene holds still."""

    position: tuple[int, ...]
    name: str
    fov: int
    captures: int
    noise: xr.Dataset
    unstill: str  # why the mean of its captures is no ground truth; empty if it is one

    def model_at(self, z: int, capture: int) -> NoiseModel:
        a, b, offset, spectrum, pieces = (self.noise[name].values[()] for name in _MODEL)
        return model_of(float(a), float(b), float(offset), spectrum, str(pieces), z, capture)


def survey_stacks(images: xr.DataArray) -> Iterator[SurveyedStack]:
    """Calibrate each stack, and find out whether it holds still."""
    counts, measured = captures_of(images), estimate_noise(images)
    if images.sizes.get("capture", 1) > 1:
        changes = map_frames(
            "activity",
            partial(activity, count=images.sizes["capture"]),
            [sample_stacks(images, ["capture"], images.sizes)],
            {},
            float,
        )
        measured = measured.assign(drift=drift(images), activity=changes)
    found, failed = collect(measured, counts > 0, "Calibrating stacks")
    if failed:
        raise StoreError(list_briefly(failure_lines(failed)))
    name_of = stack_namer(counts, tuple(map(str, counts.dims)))
    for position in map(tuple, stack_list(counts)[0].tolist()):
        place = dict(zip(counts.dims, position, strict=True))
        own, count = found.isel(place), counts.isel(place)
        if own["motion"] > MOVING or ("drift" in own and (abs(own["drift"]) > MOST_DRIFT).any()):
            unstill = "it moves"
        elif "activity" in own and (own["activity"] > _MOST_ACTIVITY).any():
            unstill = "its brightness changes from place to place"
        else:
            is_still = own["estimator"] == "stack" and own["pieces"] == ""
            unstill = "" if is_still else own["note"].item() or "it lacks two distinct captures"
        fov = count["fov"].item() if "fov" in count.coords else 0
        yield SurveyedStack(position, name_of(position), fov, int(count), own, unstill)


def only_still(stacks: Iterable[SurveyedStack], others: str = "Left out") -> Iterator[SurveyedStack]:
    """The still stacks. Each of the others gets a message, which begins with the words in ``others``."""
    for stack in stacks:
        if stack.unstill:
            note(f"{others} {stack.name}: {stack.unstill}, so it has no ground truth.")
        else:
            yield stack


def still_stacks(images: xr.DataArray, others: str = "Left out") -> xr.DataArray:
    """`only_still` as a table, which is True for each still stack."""
    counts = captures_of(images)
    still = counts.copy(data=np.zeros(counts.shape, bool))
    for stack in only_still(survey_stacks(images), others):
        still.values[stack.position] = True
    return still
