"""Scales and channel names of TIFF files without OME-XML."""

import math
import re
from typing import Any

from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import Scale

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_SCREEN_AND_PRINT_DPI = (72, 96, 100, 120, 144, 150, 200, 300, 600)
_AUTOMATIC_LABEL = re.compile(r"^c:[0-9]+/[0-9]+|\.(tiff?|png)$", re.IGNORECASE)  # these name the file


def _pixel_length(page: Any, tag: str, unit: object) -> float:
    pixels, per = page.tags.valueof(tag, (0, 0))
    length = micrometres(per / pixels if pixels else 0, unit)
    placeholders = _SCREEN_AND_PRINT_DPI if unit in ("inch", "cm") else ()
    return math.nan if any(math.isclose(25400 / length, dpi, rel_tol=2e-3) for dpi in placeholders) else length


def _summary(tiff: Any) -> dict[str, Any]:
    return dict(tiff.micromanager_metadata["Summary"]) if tiff.is_mmstack else {}


def scale_of(tiff: Any) -> Scale:
    if lsm := tiff.lsm_metadata:
        x, y, z = (micrometres(lsm[f"VoxelSize{axis}"], "m") for axis in "XYZ")
        return Scale(x, y, z, seconds(lsm.get("TimeIntervall")))
    page, imagej, summary = tiff.pages.first, tiff.imagej_metadata or {}, _summary(tiff)
    tagged = _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit", 2))
    unit = imagej.get("unit") or tagged
    # Micro-Manager counts pixels per centimetre, and tells ImageJ to show micrometres.
    across = "cm" if tagged == "cm" and unit == "um" else unit
    x, y = _pixel_length(page, "XResolution", across), _pixel_length(page, "YResolution", imagej.get("yunit", across))
    if summary:
        return Scale(x, y, micrometres(summary.get("z-step_um")), seconds(summary.get("Interval_ms"), "ms"))
    z = micrometres(imagej.get("spacing"), imagej.get("zunit", unit))
    return Scale(x, y, z, seconds(imagej.get("finterval"), imagej.get("tunit", "s")))


def channel_names(tiff: Any) -> tuple[str, ...]:
    if lsm := tiff.lsm_metadata:
        return tuple((lsm.get("ChannelColors") or {}).get("ColorNames", ()))
    if summary := _summary(tiff):
        return tuple(summary.get("ChNames", ()))
    imagej = tiff.imagej_metadata or {}
    labels, channels = imagej.get("Labels"), imagej.get("channels", 1)
    # ImageJ labels slices. They name the channels if they repeat with them.
    if isinstance(labels, list) and labels == labels[:channels] * (len(labels) // channels):
        names = tuple(label.partition("\n")[0] for label in labels[:channels])
        return () if any(map(_AUTOMATIC_LABEL.search, names)) else names
    return ()
