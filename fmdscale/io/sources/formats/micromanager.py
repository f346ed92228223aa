"""The metadata that Micro-Manager keeps beside OME-XML or an NDTiff index: dates, stage positions and colours."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, hex_colour, iso_date, stage_at
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import moment, position, seconds

_DISPLAY_SETTINGS = ("display_settings.txt", "DisplaySettings.json")  # of NDTiff, and of Micro-Manager 2


def summary_of(tiff: Any) -> dict[str, Any]:
    """The settings of the whole acquisition. Empty for a file of any other program."""
    return dict(tiff.micromanager_metadata["Summary"]) if tiff.is_mmstack else {}


def _date(text: object) -> str:
    """From ``2018-10-03 13:54:41.5 -0700``, whose time zone may be cut short."""
    return iso_date(text) or iso_date(str(text)[:19])


def start_of(summary: dict[str, Any]) -> str:
    """The date from which the frames' times are counted."""
    return _date(summary.get("StartTime", summary.get("Time")))


def _colour(value: Any) -> str:
    """From an integer of alpha, red, green and blue, or from a record of red, green and blue between 0 and 1."""
    if isinstance(value, dict):
        return hex_colour(round(255 * share) for share in value["scalar"]["Components"])
    return f"#{value & 0xFFFFFF:06X}" if isinstance(value, int) else ""


def colours_by_name(file: SourceFile, summary: dict[str, Any]) -> dict[str, str]:
    """The colour in which each channel was shown, from the file's summary or the display settings beside it."""
    colours: dict[str, str] = {}
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # as in `best_effort`
        colours |= zip(summary.get("ChNames", ()), map(_colour, summary.get("ChColors") or ()), strict=False)
        if beside := next(filter(None, map(file.beside_if_present, _DISPLAY_SETTINGS)), None):
            settings = json.loads(beside.read())
            if "map" in settings:
                settings = {one["Channel"]["scalar"]: one for one in settings["map"]["ChannelSettings"]["array"]}
            colours |= {name: _colour(one["Color"]) for name, one in settings.items() if "Color" in one}
    return colours


@best_effort
def acquisition_from(frames: Sequence[dict[str, Any]]) -> Acquisition:
    """From the record that goes with each frame. The arrays have one value for each record."""

    def column(convert: Any, unit: str, *keys: str) -> Any:
        return along(0, (convert(next((frame[key] for key in keys if key in frame), None), unit) for frame in frames))

    return Acquisition(
        _date(frames[0].get("ReceivedTime", frames[0].get("Time"))),
        column(moment, "ms", "ElapsedTime-ms"),
        **stage_at(column(position, "um", f"{axis}PositionUm", f"{axis}Position_um_Intended") for axis in "XYZ"),
        exposure=column(seconds, "ms", "Exposure-ms", "Exposure"),
        objective=str(frames[0].get("Objective-Label", "")),
    )
