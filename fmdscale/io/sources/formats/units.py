"""Lengths in micrometres and times in seconds, from the units that files spell out. NaN where there is none."""

import math
from typing import Any

_MICROMETRES = {
    **dict.fromkeys(("å", "angstrom"), 1e-4),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    # With the micro sign, the Greek letter, and ImageJ's escapes of both.
    **dict.fromkeys(("um", "\u00b5m", "\u03bcm", r"\u00b5m", r"\u03bcm", "micron", "microns", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("in", "inch"), 25400.0),
    **dict.fromkeys(("m", "meter"), 1e6),
}
_SECONDS = {
    **dict.fromkeys(("ns", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", "\u00b5s", "\u03bcs", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
}
_PLACEHOLDER_FROM = 1e4  # 1 cm, 1 inch or 1 m is what software writes when it does not know


def _convert(value: Any, unit: object, factors: dict[str, float]) -> float:
    converted = abs(float(value or math.nan)) * factors.get(str(unit).lower(), math.nan)
    return converted if 0 < converted < math.inf else math.nan


def micrometres(value: Any, unit: object = "um") -> float:
    length = _convert(value, unit, _MICROMETRES)
    return length if length < _PLACEHOLDER_FROM else math.nan


def seconds(value: Any, unit: object = "s") -> float:
    return _convert(value, unit, _SECONDS)
