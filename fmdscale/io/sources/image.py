"""What a format's reader finds in a file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmdscale.io.lazy import Loader
from fmdscale.io.sources.file import SourceFile
from fmdscale.kernels.types import Array

COLOURS = ("red", "green", "blue")

# From rows of indices, one row for each frame and 0 along Y and X, to a small loader of ``(frame, y, x)``.
Prepare = Callable[[Array], Loader]


class Scale(NamedTuple):
    """Micrometres along x, y and z, and seconds between captures."""

    x: float = math.nan
    y: float = math.nan
    z: float = math.nan
    t: float = math.nan


@dataclass(frozen=True)
class Image:
    """An array as the file lays it out. It is picklable.

    Its axes are T (time), Q (unnamed), Z, P (position), C (channel), S (colour), Y and X. Q, P and C may repeat.
    """

    prepare: Prepare
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: Scale = field(default_factory=Scale)
    channels: tuple[str, ...] = ()  # names along the first C that is as long
    colours: tuple[str | None, ...] = ()  # names along S; None for alpha
    well: str = ""
    name: str = ""  # in its well
    files: tuple[SourceFile, ...] = ()  # those that hold its pixels, unless that is the file that was opened


@dataclass
class Contents:
    images: list[Image]
    notes: list[str] = field(default_factory=list)  # for the user; each follows the file's name
    side_files: tuple[SourceFile, ...] = ()  # those that describe its set


def deferred(read: Callable[..., Array], *arguments: Any) -> Prepare:
    """For a ``read(*arguments, indices)`` that finds its frames by itself."""
    return partial(partial, read, *arguments)
