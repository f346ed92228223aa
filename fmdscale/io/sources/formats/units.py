"""Lengths in micrometres and times in seconds, from the units that files spell out. NaN where there is none."""

import math
import re
from functools import lru_cache
from typing import Any

_MICROMETRES = {
    **dict.fromkeys(("pm", "picometer"), 1e-6),
    **dict.fromkeys(("å", "angstrom", "ångström"), 1e-4),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("um", "micron", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("in", "inch", "inche"), 25400.0),
    **dict.fromkeys(("m", "meter"), 1e6),
}
_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}
_PLACEHOLDER_FROM = 1e4  # 1 cm, 1 inch or 1 m is what software writes when it does not know
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")  # as ImageJ writes letters outside ASCII


@lru_cache(maxsize=256)
def _spelling(unit: str) -> str:
    """One spelling for micro, for metre and meter, and for singular and plural."""
    text = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), unit).strip().casefold()
    text = text.replace("\u03bc", "u").replace("metre", "meter")
    return text.removesuffix("s") if len(text) > 2 else text


def number(value: Any) -> float:
    """NaN for what is no finite number."""
    try:
        return found if math.isfinite(found := float(value)) else math.nan
    except (TypeError, ValueError):
        return math.nan


def position(value: Any, unit: object = "um") -> float:
    """A coordinate in micrometres, which unlike a length may be zero or negative."""
    return number(value) * _MICROMETRES.get(_spelling(str(unit)), math.nan)


def moment(value: Any, unit: object = "s") -> float:
    """A time stamp in seconds, which unlike a duration may be zero or negative."""
    return number(value) * _SECONDS.get(_spelling(str(unit)), math.nan)


def micrometres(value: Any, unit: object = "um") -> float:
    length = abs(position(value, unit))
    return length if 0 < length < _PLACEHOLDER_FROM else math.nan


def nanometres(value: Any, unit: object = "nm") -> float:
    return round(micrometres(value, unit) * 1e3, 6)


def seconds(value: Any, unit: object = "s") -> float:
    return abs(moment(value, unit)) or math.nan
