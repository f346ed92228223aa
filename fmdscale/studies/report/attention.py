"""Which stacks need attention, and why, in plain words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import xarray as xr

from fmdscale.kernels.estimators.stack import MOVING
from fmdscale.schema import describe_stack
from fmdscale.studies.report.measuring import MOST_DRIFT, Measured
from fmdscale.studies.report.stacks import ReportStack, by_configuration
from fmdscale.studies.self_check import concerns

_MOST_CLIPPING = 0.01
_MOST_BLEACHING = 0.1
_MOST_GAIN_RATIO = 1.5
_FEWEST_PEERS = 3


class Kind(IntEnum):
    """The kinds of trouble that a stack can have, the most serious first."""

    UNREADABLE = 0
    RESULT = 1
    CLIPPING = 2
    NOISE = 3
    DRIFT = 4
    BRIGHTNESS = 5
    MISSING = 6


class Reason(NamedTuple):
    """One reason why a stack needs attention."""

    kind: Kind
    text: str


def stored_concerns(
    results: Mapping[str, xr.Dataset], pairs: Mapping[ReportStack, ReportStack]
) -> dict[ReportStack, str]:
    """The stacks that failed the checks stored with their result. Those cover every frame, and need no pixels read."""
    reasons = {
        (group, name): reason
        for group, result in results.items()
        if "mean_shift" in result and result["mean_shift"].chunks is None
        for name, _, reason in concerns(result)
    }
    keys = {
        source: (result.group, describe_stack({dim: result.labels[dim] for dim in result.position}))
        for source, result in pairs.items()
    }
    return {source: reasons[key] for source, key in keys.items() if key in reasons}


def _of_stack(found: Measured, usual_gain: float) -> Iterator[Reason]:
    a, clipping, drift, bleaching, motion, note = (
        found.figures[name] for name in ("a", "clipping", "drift", "bleaching", "motion", "note")
    )
    if found.failure:
        yield Reason(Kind.UNREADABLE, found.failure)
    if found.gain.worth + 3 * found.gain.uncertainty < 0.99:
        text = "The result is further from the scene than the raw frames. Is it of this source, and in its units?"
        yield Reason(Kind.RESULT, text)
    if clipping > _MOST_CLIPPING:
        text = f"{clipping:.1%} of the pixels are at an end of the detector's range, so intensities there are wrong."
        yield Reason(Kind.CLIPPING, text)
    if note and not (motion > MOVING and a > 0):
        yield Reason(Kind.NOISE, f"{'No noise model' if np.isnan(a) else 'Only part of a noise model'}: {note}.")
    if a > 0 and abs(np.log(a / usual_gain)) > np.log(_MOST_GAIN_RATIO):
        text = f"Its gain is {a:.3g}, and its configuration's median {usual_gain:.3g}. Was a setting changed?"
        yield Reason(Kind.NOISE, text)
    if drift > MOST_DRIFT:
        text = f"Captures lie up to {drift:.1f} pixels from their mean position in y or x. That blurs means and traces."
        yield Reason(Kind.DRIFT, text)
    if abs(bleaching) > _MOST_BLEACHING:
        text = f"The signal {'falls' if bleaching > 0 else 'rises'} by {abs(bleaching):.0%} from first capture to last."
        yield Reason(Kind.BRIGHTNESS, text)


def attention(
    measured: Mapping[ReportStack, Measured], stored: Mapping[ReportStack, str], missing: list[ReportStack]
) -> dict[ReportStack, list[Reason]]:
    """The reasons for each stack that needs attention. The stacks with the most serious ones come first."""
    reasons: dict[ReportStack, list[Reason]] = defaultdict(list)
    for members in by_configuration(measured).values():
        gains = [a for stack in members if (a := measured[stack].figures["a"]) > 0]
        usual_gain = float(np.median(gains)) if len(gains) >= _FEWEST_PEERS else np.nan
        for stack in members:
            reasons[stack] += _of_stack(measured[stack], usual_gain)
    for stack, concern in ({stack: found.concern for stack, found in measured.items()} | dict(stored)).items():
        if concern:
            reasons[stack].append(Reason(Kind.RESULT, f"{concern[0].upper()}{concern[1:]}."))
    for stack in missing:
        reasons[stack].append(Reason(Kind.MISSING, "The result has no stack of these labels and this shape."))
    flagged = {stack: sorted(found) for stack, found in reasons.items() if found}
    return dict(sorted(flagged.items(), key=lambda entry: (entry[1][0].kind, -len(entry[1]))))
