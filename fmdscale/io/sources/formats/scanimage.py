"""ScanImage interleaves channels, planes and frames as plain pages, and says how in its settings."""

import re
from typing import Any

from fmdscale.io.sources.formats.tiff_pages import Page, stack_of
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Contents, Scale


class _Settings:
    """Each version of ScanImage has its own name for a setting."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("true", "1").replace("false", "0")

    def numbers(self, *names: str) -> list[float]:
        for name in names:
            if found := re.search(rf"\.{re.escape(name)} *= *([^\r\n]*)", self.text):
                return [float(number) for number in re.findall(r"[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?", found[1])]
        return []

    def number(self, *names: str, default: float = 0) -> float:
        return next(iter(self.numbers(*names)), default)

    def count(self, *names: str) -> int:
        return max(int(self.number(*names)), 1)


def lay_out(pages: list[Page], first: Any) -> Contents:
    settings = _Settings(f"{first.software}\n{first.description}")
    saved = settings.numbers("hChannels.channelSave", "channelsSave")
    channels = len(saved) or settings.count("numberOfChannelsSave")
    planes = settings.count("actualNumSlices", "hStackManager.numSlices", "stackNumSlices", "numberOfZSlices")
    planes = planes if settings.number("hStackManager.enable", default=1) else 1
    is_fast = planes > 1 and settings.number("hFastZ.enable", "fastZEnable")
    repeats = settings.count("hStackManager.framesPerSlice", "acqNumFrames", "numberOfFrames")
    averaged = settings.count("logAverageFactor", "acqNumAveragedFrames", "numAvgFramesSave")
    repeats = max(repeats // averaged, 1) if planes > 1 else 1
    has_flyback = is_fast and settings.number("discardFlybackFrames", "fastZDiscardFlybackFrames")
    flyback = int(settings.number("numDiscardFlybackFrames", "fastZNumDiscardFrames")) if has_flyback else 0
    kept, written = planes * repeats * channels, (planes * repeats + flyback) * channels
    if len(pages) % written:
        raise ValueError(f"its {len(pages)} pages are not whole volumes of {planes} planes and {channels} channels")
    rate = settings.number("scanVolumeRate") if is_fast else settings.number("scanFrameRate", "frameRate") / averaged
    is_regular = rate and (repeats == 1 if is_fast else planes == 1 or len(pages) == written)
    step = settings.number("actualStackZStepSize", "stackZStepSize", "zStepSize")
    image = stack_of(
        [page for i, page in enumerate(pages) if i % written < kept],
        "TZTC" if repeats > 1 else "TZC",
        (len(pages) // written, planes, *([repeats] if repeats > 1 else []), channels),
        scale=Scale(z=micrometres(step), t=seconds(1 / rate if is_regular else 0)),
        channels=tuple(f"{number:g}" for number in saved),
    )
    return Contents([image], ["has flyback frames, which are left out."] if flyback else [])
