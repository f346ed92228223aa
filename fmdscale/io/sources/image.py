"""What a format's reader finds in a file."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fmdscale.io.lazy import Loader
from fmdscale.io.sources.acquisition import Acquisition
from fmdscale.io.sources.file import SourceFile
from fmdscale.kernels.types import Array
from fmdscale.lineage import Step

COLOURS = ("red", "green", "blue")
XZ_FRAMES = "holds vertical sections. The rows of their frames run along z."
LINE_SCANS = "holds line scans. The rows of their frames run along time."

# From rows of indices, one row for each frame and 0 along Y and X, to a small loader of ``(frame, y, x)``.
Prepare = Callable[[Array], Loader]


class Choices(NamedTuple):
    """The user's options for reading files."""

    axes: str | None = None
    dataset: str | None = None  # in an HDF5 file


class Scale(NamedTuple):
    """The pixel size and z step in micrometres, and the frame interval in seconds. NaN where unknown."""

    x: float = math.nan
    y: float = math.nan
    z: float = math.nan
    t: float = math.nan

    def filled_from(self, other: "Scale") -> "Scale":
        """With the other's values where these are unknown."""
        return Scale(*(theirs if math.isnan(own) else own for own, theirs in zip(self, other, strict=True)))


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
    acquisition: Acquisition = field(default_factory=Acquisition)
    part: int = 0  # above 0, it holds more channels of the field of view of the image before it
    lacks_channels: bool = False  # that others of its file have, so even a single one needs its label
    widened_from: np.dtype[Any] | None = None  # the pixel type in the file, if `dtype` was widened to hold NaN
    recipe: tuple[Step, ...] = ()  # the operations that made it, if fmdscale wrote the file

    @property
    def frame(self) -> tuple[int, int]:
        return self.shape[self.axes.index("Y")], self.shape[self.axes.index("X")]


class Fragment(Protocol):
    """One file of a recording that goes on in other files."""

    @property
    def recording(self) -> Hashable:
        """The same for all files of the recording."""

    def join(self, fragments: Sequence[Self]) -> "Contents | None":
        """The recording as far as these files hold it, or None if they do not follow each other."""


@dataclass
class Contents:
    """What a reader found in one file or set: its images, and lines for the user."""

    images: list[Image]
    notes: list[str] = field(default_factory=list)  # for the user; each follows the file's name
    side_files: tuple[SourceFile, ...] = ()  # those that describe its set
    fragment: Fragment | None = None

    def add(self, other: "Contents") -> None:
        self.images += other.images
        self.notes += other.notes


def widened(image: Image) -> Image:
    """The image with the smallest float type that holds each of its values, so that it can also hold NaN."""
    stored = image.dtype if image.widened_from is None else image.widened_from
    return replace(image, dtype=np.promote_types(image.dtype, np.float32), widened_from=stored)


def deferred(read: Callable[..., Array], *arguments: Any) -> Prepare:
    """A `Prepare` whose loaders call ``read(*arguments, indices)``."""
    return partial(partial, read, *arguments)


def _load_then(change: Callable[[Array], Array], load: Loader) -> Array:
    return change(load())


def _prepare_then(change: Callable[[Array], Array], prepare: Prepare, indices: Array) -> Loader:
    return partial(_load_then, change, prepare(indices))


def with_changed_frames(image: Image, change: Callable[[Array], Array], **facts: Any) -> Image:
    """The image with a picklable function applied to each ``(frame, y, x)`` array that is read."""
    return replace(image, prepare=partial(_prepare_then, change, image.prepare), **facts)


def frames_in_box(read: Callable[[tuple[slice, ...]], Any], axes: str, indices: Array) -> Array:
    """Read the frames at ``indices`` by one call of ``read(slices)``, so that a chunk is decoded only once."""
    others = [i for i, axis in enumerate(axes) if axis not in "YX"]
    first, last = indices.min(axis=0).tolist(), indices.max(axis=0).tolist()
    box = tuple(slice(first[i], last[i] + 1) if i in others else slice(None) for i in range(len(axes)))
    pixels = np.asarray(read(box)).transpose(*others, axes.index("Y"), axes.index("X"))[None]
    return np.asarray(pixels[np.zeros(len(indices), int), *(indices - first).T[others]])
