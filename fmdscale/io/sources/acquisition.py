"""The acquisition metadata that a file records: dates, time stamps, stage positions, objective and wavelengths."""

import math
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from fmdscale.kernels.types import Array

Arguments = ParamSpec("Arguments")

_STEADY = 0.2  # how far a step may lie from the typical one


class Acquisition(NamedTuple):
    """An image's acquisition metadata. Each field is one value for the whole image, or an array over its first axes.

    Such an array has length 1 along the axes that it does not depend on. Unknown values are NaN or empty.
    """

    date: Any = ""  # of the start, in ISO 8601
    time: Any = math.nan  # seconds since the start
    stage_x: Any = math.nan  # micrometres
    stage_y: Any = math.nan
    stage_z: Any = math.nan
    exposure: Any = math.nan  # seconds
    objective: Any = ""
    magnification: Any = math.nan
    numerical_aperture: Any = math.nan
    colour: Any = ""  # "#RRGGBB"
    excitation: Any = math.nan  # nanometres
    emission: Any = math.nan

    def with_arrays(self, change: Callable[[Array], Array]) -> "Acquisition":
        """Apply a function to each field that is an array."""
        return Acquisition(*(change(value) if isinstance(value, np.ndarray) else value for value in self))

    def at(self, name: str, indices: Array) -> Array:
        """A field's value for each row of indices into the image."""
        value = getattr(self, name)
        if not isinstance(value, np.ndarray):
            return np.full(len(indices), value, object if isinstance(value, str) else float)
        places = np.where(np.equal(value.shape, 1), 0, indices[:, : value.ndim])
        is_listed = (places < value.shape).all(axis=1)
        found = np.full(len(indices), self._field_defaults[name], value.dtype)
        found[is_listed] = value[*places[is_listed].T]
        return found


def along(axis: int, values: Iterable[Any]) -> Array:
    """Values that vary along one axis of an image, as a field of `Acquisition`."""
    listed = list(values)
    is_text = any(isinstance(value, str) for value in listed)
    return np.array(listed, object if is_text else float).reshape(*[1] * axis, -1)


def stage_at(coordinates: Iterable[Any]) -> dict[str, Any]:
    """The fields of `Acquisition` for x, y and z, or for as many of them as are given."""
    return dict(zip(("stage_x", "stage_y", "stage_z"), coordinates, strict=False))


def best_effort(read: Callable[Arguments, Acquisition]) -> Callable[Arguments, Acquisition]:
    """Decorate a parser of metadata, so that a malformed record does not keep sound pixels from being read."""

    @wraps(read)
    def read_or_nothing(*arguments: Arguments.args, **options: Arguments.kwargs) -> Acquisition:
        try:
            return read(*arguments, **options)
        except (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError):
            return Acquisition()

    return read_or_nothing


def iso_date(value: object) -> str:
    """A date and time in ISO 8601, with its time zone if it has one. Empty if it is no date."""
    try:
        return datetime.fromisoformat(str(value).strip()).isoformat()
    except ValueError:
        return ""


def seconds_between(start: str, end: str) -> float:
    """NaN if either date is unknown, or only one has a time zone."""
    try:
        return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
    except (TypeError, ValueError):
        return math.nan


def hex_colour(channels: Iterable[Any]) -> str:
    """``#RRGGBB`` from red, green and blue between 0 and 255. Further values, such as alpha, are ignored."""
    return "#{:02X}{:02X}{:02X}".format(*map(int, channels))


def typical_step(values: Any) -> float:
    """The median distance between neighbouring times or depths, or NaN unless most distances are close to it."""
    steps = np.abs(np.diff(np.asarray(values, float)))
    steps = steps[np.isfinite(steps)]
    if not len(steps) or not (step := float(np.median(steps))):
        return math.nan
    return step if np.mean(np.abs(steps - step) <= _STEADY * step) > 0.5 else math.nan
