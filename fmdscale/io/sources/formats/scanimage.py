"""ScanImage interleaves channels, planes and frames as plain pages, and says how in its settings.

It starts a new file after a number of frames, also within a volume. The number of a file's first frame gives its place.
"""

import json
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, stage_at, typical_step
from fmdscale.io.sources.arranging import arranged
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.tiff_metadata import tagged_scale
from fmdscale.io.sources.formats.tiff_pages import Page, PageTable, stack_of
from fmdscale.io.sources.formats.units import micrometres, moment, seconds
from fmdscale.io.sources.image import Contents, Image, Scale, with_changed_frames
from fmdscale.kernels.types import Array

_NUMBER = re.compile(r"-?(?:[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?|Inf)")
_TIME_STAMP = re.compile(r"(?:frameTimestamps_sec|Frame Timestamp\(s\)) *= *(\S+)")
_TRIGGER_DATE = re.compile(r"triggerTimeString='([^']+)'")  # in version 3
_FILE_COUNTER = re.compile(r"_[0-9]+(?=\.[^./]*$)")


class _Settings:
    """The ``name = value`` lines of a header. Lookups take several names, since each version has its own."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("true", "1").replace("false", "0")

    def numbers(self, *names: str) -> list[float]:
        for name in names:
            if found := re.search(rf"(?:\.|^){re.escape(name)} *= *([^\r\n]*)", self.text, re.MULTILINE):
                return [float(number) for number in _NUMBER.findall(found[1])]
        return []

    def number(self, *names: str, default: float = 0) -> float:
        return next(filter(math.isfinite, self.numbers(*names)), default)

    def count(self, *names: str) -> int:
        return max(int(self.number(*names)), 1)


class _Layout(NamedTuple):
    """The order of the pages: channels, then repeats of a plane, then planes, then flyback frames."""

    channels: tuple[str, ...]
    repeats: int
    planes: int
    flyback: int
    averaged: int  # frames scanned for each that is saved
    is_fast: bool


def _layout(settings: _Settings) -> _Layout:
    saved = settings.numbers("hChannels.channelSave", "channelsSave")
    channels = tuple(f"{number:g}" for number in saved) or ("",) * settings.count("numberOfChannelsSave")
    planes = settings.count("actualNumSlices", "hStackManager.numSlices", "stackNumSlices", "numberOfZSlices")
    planes = planes if settings.number("hStackManager.enable", default=1) else 1
    is_fast = bool(planes > 1 and settings.number("hFastZ.enable", "fastZEnable"))
    repeats = settings.count("hStackManager.framesPerSlice", "acqNumFrames", "numberOfFrames")
    averaged = settings.count("logAverageFactor", "acqNumAveragedFrames", "numAvgFramesSave")
    has_flyback = is_fast and settings.number("discardFlybackFrames", "fastZDiscardFlybackFrames")
    flyback = int(settings.number("numDiscardFlybackFrames", "fastZNumDiscardFrames")) if has_flyback else 0
    return _Layout(channels, max(repeats // averaged, 1) if planes > 1 else 1, planes, flyback, averaged, is_fast)


def _scale(settings: _Settings, layout: _Layout, page: Any) -> Scale:
    """The pixel size, z step and frame interval. Listed depths override the step, which is stale if they were typed."""
    depths = list(dict.fromkeys(settings.numbers("hStackManager.zs")))
    if len(depths) == layout.planes > 1:
        step = typical_step(depths) if np.ptp(np.diff(depths)) < 1e-2 * np.ptp(depths) / layout.planes else math.nan
    else:
        step = micrometres(settings.number("actualStackZStepSize", "stackZStepSize", "zStepSize"))
    listed = settings.numbers("imagingFovUm")
    corners = np.reshape(listed if len(listed) == 8 else [0.0] * 8, (4, 2))
    sides = np.hypot(*(corners[1:3] - corners[:2]).T)
    field = Scale(micrometres(sides[0] / page.imagewidth), micrometres(sides[1] / page.imagelength))
    frame_rate = settings.number("scanFrameRate", "frameRate") / layout.averaged
    rate = settings.number("scanVolumeRate") if layout.is_fast else frame_rate
    return tagged_scale(page).filled_from(field)._replace(z=step, t=seconds(1 / rate if rate else 0))


def _start(settings: _Settings) -> str:
    if len(start := settings.numbers("epoch")) == 6:
        year, month, day, hour, minute = map(int, start[:5])
        return (datetime(year, month, day, hour, minute) + timedelta(seconds=start[5])).isoformat()
    found = _TRIGGER_DATE.search(settings.text)
    return datetime.strptime(found[1], "%m/%d/%Y %H:%M:%S.%f").isoformat() if found else ""


@best_effort
def _acquisition(settings: _Settings) -> Acquisition:
    stage = settings.numbers("hMotors.samplePosition", "hMotors.motorPosition")
    stage = stage or [settings.number(f"motor.abs{axis}Position", default=math.nan) for axis in "XYZ"]
    return Acquisition(_start(settings), **stage_at(stage))


class _Region(NamedTuple):
    """One scanned region of interest: its first row in a page, its size and its pixel size."""

    top: int
    height: int
    width: int
    pixel: Scale


def _regions(settings: _Settings, page: Any) -> list[_Region]:
    """The regions that lie above each other in a page, with the lines between them that the mirrors need to get there.

    Empty unless each is the same at every depth.
    """
    try:
        rois = json.loads(page.tags.valueof("Artist"))["RoiGroups"]["imagingRoiGroup"]["rois"]
        rois = [roi for roi in (rois if isinstance(rois, list) else [rois]) if roi.get("enable", 1)]
        fields = [(*roi["scanfields"]["pixelResolutionXY"], *roi["scanfields"]["sizeXY"]) for roi in rois]
    except (KeyError, TypeError, ValueError):
        return []
    between, left_over = divmod(page.imagelength - sum(field[1] for field in fields), max(len(fields) - 1, 1))
    if between < 0 or left_over or any(roi.get("discretePlaneMode") for roi in rois):
        return []
    regions, top, per_degree = [], 0, settings.number("objectiveResolution")
    for width, height, across, down in fields:
        pixel = Scale(micrometres(across * per_degree / width), micrometres(down * per_degree / height))
        regions.append(_Region(top, height, min(width, page.imagewidth), pixel))
        top += height + between
    return regions


def _cropped(region: _Region, frames: Array) -> Array:
    return frames[:, region.top : region.top + region.height, : region.width]


def _region_of(frames: Image, region: _Region) -> Image:
    shape, scale = (frames.shape[0], region.height, region.width), region.pixel.filled_from(frames.scale)
    return with_changed_frames(frames, partial(_cropped, region), shape=shape, scale=scale)


@dataclass(frozen=True)
class _File:
    """One file of a recording."""

    recording: Hashable
    pages: list[Page]
    times: list[float]  # of each page, in seconds since the recording's start
    first: int  # the number of its first page in the recording, from 0
    layout: _Layout
    scale: Scale
    acquisition: Acquisition
    regions: list[_Region] | None  # None without multiple regions

    def join(self, fragments: Sequence["_File"]) -> Contents | None:
        if any(before.first + len(before.pages) > after.first for before, after in pairwise(fragments)):
            return None
        return self.laid_out(fragments)

    def laid_out(self, fragments: Sequence["_File"]) -> Contents:
        """The pages of some files of this recording, sorted into volumes, planes and channels."""
        pages = [page for file in fragments for page in file.pages]
        times = along(0, (time for file in fragments for time in file.times))
        numbers = np.concatenate([file.first + np.arange(len(file.pages)) for file in fragments])
        channels, repeats, planes, flyback, _, is_fast = self.layout
        frame, channel = np.divmod(numbers, len(channels))
        volume, step = np.divmod(frame, planes * repeats + flyback)
        is_kept, notes = step < planes * repeats, ["has flyback frames, which are left out."] * bool(flyback)
        if step[0] and volume[-1] > volume[0] + 1:
            is_kept &= volume > volume[0]
            notes.append("starts within a volume, which is left out. Open its folder for the whole recording.")
        indices = np.column_stack([volume, step // repeats, *[step % repeats] * (repeats > 1), channel])[is_kept]
        is_regular = repeats == 1 if is_fast else planes == 1 or volume[0] == volume[-1]
        kept = [page for page, keep in zip(pages, is_kept, strict=True) if keep]
        files = tuple(dict.fromkeys(page.file for page in kept))
        frames = stack_of(
            kept,
            "Q",
            (len(kept),),
            scale=self.scale if is_regular else self.scale._replace(t=math.nan),
            channels=channels,
            files=files if len(files) > 1 else (),
            acquisition=self.acquisition._replace(time=times[is_kept]),
        )
        if self.regions == []:
            notes.append("has several regions in each frame, which cannot be told apart. They are read as one.")
        elif self.regions and len(self.regions) > 1:
            notes.append("has several regions in each frame. Each is a field of view; lines between them are left out.")
        contents = Contents([], notes)
        for image in [_region_of(frames, region) for region in self.regions or ()] or [frames]:
            contents.add(arranged(image, "TZTC" if repeats > 1 else "TZC", indices))
        return contents


def read(file: SourceFile, tiff: Any) -> Contents:
    page = tiff.pages.first
    settings = _Settings(f"{page.software}\n{page.description}")
    layout = _layout(settings)
    frame = settings.count("frameNumberAcquisition", "frameNumbers", "Frame Number")
    recording = _FILE_COUNTER.sub("", file.path), layout, settings.number("acquisitionNumbers"), page.shape
    table, pages, times = PageTable(file), [], []
    for each in tiff.pages:
        pages.append(table.page(each))
        times.append(moment(stamp[1]) if (stamp := _TIME_STAMP.search(each.description)) else math.nan)
    own = _File(
        recording,
        pages,
        times,
        (frame - 1) // layout.averaged * len(layout.channels),
        layout,
        _scale(settings, layout, page),
        _acquisition(settings),
        _regions(settings, page) if settings.number("mroiEnable") else None,
    )
    return replace(own.laid_out([own]), fragment=own)
