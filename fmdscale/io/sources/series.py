"""Interpreting an image's axes as fields of view, channels, planes and captures."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.lazy import Loader
from fmdscale.io.sources.acquisition import typical_step
from fmdscale.io.sources.image import Image, Prepare
from fmdscale.kernels.types import Array
from fmdscale.schema import check_frame_size

_CAPTURE, _PLANE, _CHANNEL, _POSITION = "TQ", "Z", "CS", "P"
_MOST_STACKS = 10**5  # in one image; more is a damaged header
MOST_FRAMES = 2**24  # in one stack of an image
_ON_SCHEDULE = 0.1  # how far time stamps may lie from the interval that was planned
_FIRST = slice(0, 1)


@dataclass(frozen=True)
class Series:
    """The frames of one field of view, as far as one image holds them."""

    image: Image
    axes: str  # the image's, after the user's correction
    position: tuple[int, ...]

    def _along(self, letters: str) -> list[int]:
        return [i for i, axis in enumerate(self.axes) if axis in letters]

    def sizes(self, letters: str) -> list[int]:
        return [self.image.shape[i] for i in self._along(letters)]

    @cached_property
    def frame(self) -> tuple[int, int]:
        return self.sizes("Y")[0], self.sizes("X")[0]

    @cached_property
    def planes(self) -> int:
        return math.prod(self.sizes(_PLANE))

    @cached_property
    def captures(self) -> int:
        return math.prod(self.sizes(_CAPTURE))

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return self.image.dtype if self.image.widened_from is None else self.image.widened_from

    @property
    def folds_unnamed_axes(self) -> bool:
        return max(self.sizes("Q"), default=1) > 1 and max(self.sizes(_CAPTURE)) < self.captures

    @cached_property
    def channels(self) -> dict[str, tuple[int, ...]]:
        """Each channel's indices by its label. A single channel has the empty label."""
        labels, unused = [], self.image.channels
        for i in self._along(_CHANNEL):
            names: tuple[str | None, ...] = self.image.colours if self.axes[i] == "S" else ()
            if self.axes[i] == self.image.axes[i] == "C" and len(unused) == self.image.shape[i]:
                names, unused = unused, ()
            labels.append(_labels(names, self.image.shape[i], self.image.lacks_channels))
        return {
            "-".join(label for _, label in choice if label): tuple(index for index, _ in choice)
            for choice in itertools.product(*labels)
        }

    @cached_property
    def format(self) -> str:
        """Its size, pixel type, channels and planes in words. All files of a stack must agree on it."""
        channels = f", channels {' '.join(self.channels)}" if any(self.channels) else ""
        planes = f", {self.planes} planes" if self.planes > 1 else ""
        return "{}x{} {}{}{}".format(*self.frame, self.stored_dtype.name, channels, planes)

    def _indices(self, channel: str, planes: slice, captures: slice) -> Array:
        indices = np.zeros((planes.stop - planes.start, captures.stop - captures.start, len(self.axes)), np.int64)
        indices[..., self._along(_POSITION)] = self.position
        indices[..., self._along(_CHANNEL)] = self.channels[channel]
        for letters, wanted in ((_PLANE, np.r_[planes][:, None]), (_CAPTURE, np.r_[captures])):
            if along := self._along(letters):
                indices[..., along] = np.stack(np.unravel_index(wanted, self.sizes(letters)), axis=-1)
        return indices.reshape(-1, len(self.axes))

    def loader(self, channel: str, planes: slice, captures: slice) -> Loader:
        """A function that reads those frames, plane after plane."""
        return self.image.prepare(self._indices(channel, planes, captures))

    def recorded(self, name: str, channel: str, planes: slice = _FIRST, captures: slice = _FIRST) -> Array:
        """A field of the image's `Acquisition`, for each of those frames."""
        return self.image.acquisition.at(name, self._indices(channel, planes, captures))

    def first_recorded(self, name: str, channel: str | None = None) -> Any:
        """A field of the image's `Acquisition` for the first frame that has it, or None if it is unknown."""
        value = getattr(self.image.acquisition, name)
        if isinstance(value, np.ndarray):
            own, few = next(iter(self.channels)) if channel is None else channel, slice(0, min(self.captures, 16))
            values = self.recorded(name, own, captures=few).tolist()  # the first frames may have been skipped
            value = next((value for value in values if value == value != ""), "")
        return value if value == value and value != "" else None


def _labels(names: tuple[str | None, ...], size: int, always: bool) -> list[tuple[int, str]]:
    """The indices along one axis that are not alpha, with labels that tell them apart."""
    names = names if len(names) == size else ("",) * size
    kept = {index: name for index, name in enumerate(names) if name is not None}
    if len(kept) == 1:
        return [(index, name if always else "") for index, name in kept.items()]
    if all(kept.values()) and len(set(kept.values())) == len(kept):
        return list(kept.items())
    return [(index, f"{index} {name}".strip()) for index, name in kept.items()]


def _corrected(image: Image, axes: str, file: object) -> str:
    """The image's axes after ``--axes``, which names those longer than one. A single frame is left as it is."""
    shown = [i for i, axis in enumerate(image.axes) if image.shape[i] > 1 or axis in "YX"]
    own = "".join(image.axes[i] for i in shown)
    if len(axes) != len(own) or any(axes.index(axis) != own.index(axis) for axis in "YX"):
        if set(own) <= set("YXS"):
            return image.axes
        sizes = "x".join(str(image.shape[i]) for i in shown)
        raise InputError(
            f"{file} has the axes {own} ({sizes}), which {axes} does not fit. "
            "Give --axes one letter for each, with Y and X in their places."
        )
    letters = dict(zip(shown, axes, strict=True))
    return "".join(letters.get(i, axis) for i, axis in enumerate(image.axes))


def checked_axes(axes: str | None) -> str | None:
    if axes and (set(axes.upper()) - set("TQZCSPYX") or any(axes.upper().count(axis) != 1 for axis in "YX")):
        raise InputError(
            f"--axes {axes} must hold Y and X once, and besides only T (time), Z, C (channel) and P (position)."
        )
    return axes.upper() if axes else None


def _prepare_lines(prepare: Prepare, axis: int, lines: int, indices: Array) -> Loader:
    rows = np.repeat(indices, lines, axis=0)
    rows[:, axis] = np.tile(np.arange(lines), len(indices))
    return partial(_join_lines, prepare(rows), len(indices))


def _join_lines(load: Loader, count: int) -> Array:
    lines = load()
    return lines.reshape(count, -1, lines.shape[-1])


def is_xz_scan(image: Image) -> bool:
    """Whether its frames are single lines at several depths."""
    return image.frame[0] == 1 and image.axes.count("Z") == 1 and image.shape[image.axes.index("Z")] > 1


def as_xz_frames(image: Image) -> Image:
    """The lines of an XZ scan as the rows of frames."""
    axis, scale = image.axes.index("Z"), image.scale
    return replace(
        image,
        prepare=partial(_prepare_lines, image.prepare, axis, image.shape[axis]),
        axes=image.axes.translate(str.maketrans("YZ", "ZY")),
        scale=scale._replace(y=scale.z, z=math.nan),
    )


def _with_recorded_steps(series: Series) -> Series:
    """Take the frame interval from the time stamps, unless they confirm the planned one, and z from the stage."""
    image, channel = series.image, next(iter(series.channels))
    scale = image.scale
    if isinstance(image.acquisition.time, np.ndarray) and series.captures > 1:
        interval = typical_step(series.recorded("time", channel, captures=slice(0, series.captures)))
        if interval > 0 and not math.isclose(interval, scale.t, rel_tol=_ON_SCHEDULE):
            scale = scale._replace(t=interval)
    if isinstance(image.acquisition.stage_z, np.ndarray) and series.planes > 1 and math.isnan(scale.z):
        scale = scale._replace(z=typical_step(series.recorded("stage_z", channel, planes=slice(0, series.planes))))
    return series if scale is image.scale else replace(series, image=replace(image, scale=scale))


def series_of(image: Image, axes: str | None, file: object) -> list[Series]:
    """Split an image into one series for each position, after checking its size and pixel type."""
    whole = Series(image, _corrected(image, axes, file) if axes else image.axes, ())
    check_frame_size(*whole.frame, file)
    if image.dtype.kind not in "uif":
        raise InputError(f"{file} holds {image.dtype} pixels, which are not intensities. Save them as real numbers.")
    if min(image.shape) < 1 or math.prod(whole.sizes(_CHANNEL + _POSITION)) > _MOST_STACKS:
        raise ValueError(f"its header claims the size {'x'.join(map(str, image.shape))}")
    if (frames := whole.captures * whole.planes) > MOST_FRAMES:
        raise InputError(
            f"{file} claims {frames:,} frames in one stack, and the limit is 2^24 ({MOST_FRAMES:,}). "
            "Restore it if its header is damaged, or else split it."
        )
    positions = itertools.product(*map(range, whole.sizes(_POSITION)))
    return [_with_recorded_steps(Series(image, whole.axes, position)) for position in positions]
