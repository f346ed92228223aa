"""The metadata that the writers of TIFF and OME-Zarr files take for an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]  # how a file was made, as strict JSON

RECORD_KEY = "fmdscale"
RECORD_PREFIX = f"{RECORD_KEY} = "  # before its JSON, in a TIFF
ACQUISITION_KEY = "fmdscale_acquisition"  # in OME-Zarr, which has no place of its own for times or objectives


class Setup(NamedTuple):
    """A field of view's date, stage position and objective, as JSON values."""

    date: str = ""
    stage_x: float | None = None  # micrometres
    stage_y: float | None = None
    stage_z: Sequence[float | None] = ()  # of each plane
    objective: str = ""
    magnification: float | None = None
    numerical_aperture: float | None = None

    def depth_at(self, plane: int) -> float | None:
        return self.stage_z[plane] if plane < len(self.stage_z) else None


class Channel(NamedTuple):
    """A channel's name, colour, wavelengths, exposure and time stamps, as JSON values."""

    name: str = ""
    colour: str = ""  # "#RRGGBB"
    excitation: float | None = None  # nanometres
    emission: float | None = None
    exposure: float | None = None  # seconds
    times: Sequence[Sequence[float | None]] = ()  # seconds since the date, by plane and capture

    def time_at(self, plane: int, capture: int) -> float | None:
        return self.times[plane][capture] if plane < len(self.times) and capture < len(self.times[plane]) else None


@dataclass(frozen=True, eq=False)
class ImageInfo:
    """The shape, scale and metadata of one field of view. Its number of captures is known only once computed."""

    name: str
    axes: str  # those of TCZ that the data has
    channels: tuple[str, ...]  # one empty name where the data gives none
    planes: int
    frame: tuple[int, int]
    dtype: np.dtype[Any]
    pixel_width: float | None  # micrometres
    pixel_height: float | None
    z_step: float | None
    frame_interval: float | None  # seconds
    record: Record
    setup: Setup
    details: tuple[Channel, ...]  # one for each channel

    @property
    def has_frame_facts(self) -> bool:
        """Whether anything is known that OME records for each frame."""
        has_stage = self.setup.stage_x is not None or any(depth is not None for depth in self.setup.stage_z)
        return has_stage or any(channel.exposure or channel.times for channel in self.details)

    def part(self, planes: slice, captures: slice) -> "ImageInfo":
        """Some of its frames, as an image of their own."""
        details = tuple(one._replace(times=[row[captures] for row in one.times[planes]]) for one in self.details)
        setup = self.setup._replace(stage_z=self.setup.stage_z[planes])
        return replace(self, planes=len(range(self.planes)[planes]), setup=setup, details=details)


def without_blanks(entries: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries that are None or empty. What is unknown is left out of a file, and never given a default."""
    return {key: value for key, value in entries.items() if value is not None and value != ""}
