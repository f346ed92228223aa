"""Measuring the stacks that a report covers. Only a limited part of each is read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.kernels.denoise.tiling import middle
from fmdscale.kernels.estimators.stack import MOVING
from fmdscale.kernels.estimators.subset import sampled_planes
from fmdscale.kernels.gain import Gain, measure_gain
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand, blocks_along, map_frames
from fmdscale.ops.checking import check_denoised
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.sampling import bounded_part
from fmdscale.saving.collect import collect
from fmdscale.schema import FRAME_DIMS, describe_stack
from fmdscale.studies.report.stacks import ReportStack, evenly, with_frame_numbers
from fmdscale.studies.self_check import concerns
from fmdscale.studies.survey import COLUMNS, survey
from fmdscale.training.stillness import MOST_DRIFT

MOST_CAPTURES = 64
_MOST_BLOCKS = 16  # a capture costs the reading of its whole block
COMPARED_CAPTURES = 16
COMPARED_SIDE = 1024


@dataclass
class Measured:
    """What was found in one stack."""

    figures: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(COLUMNS, np.nan) | {"note": ""})
    frames: xr.Dataset | None = None  # brightness, clipping and drift of the captures that were read
    gain: Gain = field(default_factory=Gain)
    concern: str = ""  # about its result
    failure: str = ""


def _gathered(stacks: Iterable[ReportStack], places: Sequence[int]) -> xr.DataArray:
    frames = xr.Variable.concat([stack.frames().variable for stack in stacks], "place")
    return with_frame_numbers(xr.DataArray(frames, {"place": list(places)}))


def _at(texts: Mapping[str, str], place: int) -> str:
    return texts.get(describe_stack({"place": place}), "")


def _objection(stack: ReportStack, found: Measured) -> str:
    """Why the mean of this stack's captures cannot serve as a truth. Empty if it can."""
    if stack.shape[1] < 2 or not found.frames:
        return "there is one capture" + " (if its planes are time points, give --axes TYX)" * (stack.shape[0] > 1)
    if not found.figures["motion"] <= MOVING:
        return "the scene moves" if found.figures["motion"] > MOVING else "nothing shows that the scene is still"
    # Under heavy noise, drift hardly shows as motion, yet it makes the result seem better than it is.
    shifts = found.frames["drift"].sel(capture=slice(COMPARED_CAPTURES - 1))
    spans = shifts.reduce(np.fmax.reduce, "capture") - shifts.reduce(np.fmin.reduce, "capture")
    return "the scene drifts" if found.figures["drift"] > MOST_DRIFT or (spans > MOST_DRIFT).any() else ""


def _gain(raw: Array, denoised: Array, objection: str) -> Gain:
    return Gain(withheld=str(objection)) if objection else measure_gain(raw, denoised)


def _compare(
    raw: xr.DataArray, denoised: xr.DataArray, noise: xr.Dataset, objections: Sequence[str]
) -> tuple[xr.Dataset, dict[str, str]]:
    run = {"z": raw.sizes["z"] // 2, "capture": slice(COMPARED_CAPTURES)}
    raw, denoised = raw.isel(run), denoised.isel(run)
    window = dict(zip(FRAME_DIMS, middle((raw.sizes["y"], raw.sizes["x"]), COMPARED_SIDE), strict=True))
    operands = [Operand(images.isel(window), ("capture", *FRAME_DIMS)) for images in (raw, denoised)]
    gains = map_frames("gain", _gain, [*operands, Operand(xr.Variable("place", np.array(objections)))], {}, object)
    lazy = check_denoised(raw, denoised, noise).assign(gain=gains)
    found, failed = collect(lazy, xr.ones_like(raw["place"], bool), "Comparing with the result")
    return found.assign(note=noise["note"]), failed


def _measure_alike(
    stacks: Sequence[ReportStack], results: Mapping[ReportStack, ReportStack]
) -> Iterator[tuple[ReportStack, Measured]]:
    """Measure stacks that have the same shape, together as one array."""
    raw = _gathered(stacks, range(len(stacks)))
    most = MOST_CAPTURES if len(blocks_along(raw, "capture")) <= _MOST_BLOCKS else _MOST_BLOCKS
    captures = evenly(range(raw.sizes["capture"]), most)
    surveyed = survey(raw.isel(z=sampled_planes(raw.sizes["z"]), capture=captures), estimate_noise(bounded_part(raw)))
    frames = surveyed.frames.assign_coords(capture=captures)
    found = {
        place: Measured(figures, frames.isel(place=place, drop=True))
        for place, figures in surveyed.table.set_index("place").to_dict("index").items()
    }
    if paired := [place for place in found if stacks[place] in results]:
        denoised = _gathered((results[stacks[place]] for place in paired), paired)
        objections = [_objection(stacks[place], found[place]) for place in paired]
        compared, failed = _compare(raw.sel(place=paired), denoised, surveyed.noise.sel(place=paired), objections)
        reasons = {concern.stack: concern.reason for concern in concerns(compared)}
        for place, gain in zip(paired, compared["gain"].values, strict=True):
            found[place].concern, found[place].failure = _at(reasons, place), _at(failed, place)
            found[place].gain = gain or Gain(withheld="the result cannot be read")
    for place, stack in enumerate(stacks):
        if place in found or _at(surveyed.failed, place):  # else it holds nothing but NaN
            yield stack, found.get(place) or Measured(failure=_at(surveyed.failed, place))


def measure(stacks: Sequence[ReportStack], results: Mapping[ReportStack, ReportStack]) -> dict[ReportStack, Measured]:
    """In the stacks' order, and without those that turn out to be absent."""
    alike = defaultdict(list)
    for stack in stacks:
        alike[stack.group, stack.shape].append(stack)
    found = dict(entry for members in alike.values() for entry in _measure_alike(members, results))
    return {stack: found[stack] for stack in stacks if stack in found}
