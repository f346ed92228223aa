"""Scales, channel names and other metadata of TIFF files without OME-XML."""

import html
import math
import re
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from fmdscale.io.sources.acquisition import (
    Acquisition,
    along,
    best_effort,
    hex_colour,
    iso_date,
    seconds_between,
    stage_at,
)
from fmdscale.io.sources.formats.micromanager import summary_of
from fmdscale.io.sources.formats.units import micrometres, nanometres, number, position, seconds
from fmdscale.io.sources.image import Scale
from fmdscale.io.writers.image_info import RECORD_PREFIX

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_SCREEN_AND_PRINT_DPI = (72, 96, 100, 120, 144, 150, 200, 300, 600)
_AUTOMATIC_LABEL = re.compile(r"^c:[0-9]+/[0-9]+|\.(tiff?|png)$", re.IGNORECASE)  # these name the file
_PROPERTY = re.compile(r'<(?:custom-)?prop id="([^"]*)" type="[^"]*" value="([^"]*)"')


def _pixel_length(page: Any, tag: str, unit: object) -> float:
    pixels, per = page.tags.valueof(tag, (0, 0))
    length = micrometres(per / pixels if pixels else 0, unit)
    placeholders = _SCREEN_AND_PRINT_DPI if unit in ("inch", "cm") else ()
    return math.nan if any(math.isclose(25400 / length, dpi, rel_tol=2e-3) for dpi in placeholders) else length


def _metaseries_plane(page: Any) -> dict[str, str]:
    """The properties that MetaMorph and ImageXpress record for a page. Their XML is not always well formed."""
    if not page.description.startswith("<MetaData>"):
        return {}
    return {name: html.unescape(value) for name, value in _PROPERTY.findall(page.description)}


def tagged_scale(page: Any) -> Scale:
    """The pixel size in TIFF's own tags."""
    unit = _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit", 2))
    return Scale(_pixel_length(page, "XResolution", unit), _pixel_length(page, "YResolution", unit))


def _vendor_scale(tiff: Any) -> Scale:
    if lsm := tiff.lsm_metadata:
        x, y, z = (micrometres(lsm[f"VoxelSize{axis}"], "m") for axis in "XYZ")
        return Scale(x, y, z, seconds(lsm.get("TimeIntervall")))
    if (plane := _metaseries_plane(tiff.pages.first)).get("spatial-calibration-state") == "on":
        unit = plane.get("spatial-calibration-units")
        return Scale(*(micrometres(plane.get(f"spatial-calibration-{axis}"), unit) for axis in "xy"))
    if (stk := tiff.stk_metadata) and stk.get("SpatialCalibration"):
        x, y = (micrometres(stk.get(f"{axis}Calibration"), stk.get("CalibrationUnits")) for axis in "XY")
        return Scale(x, y, micrometres(np.ravel(stk.get("ZDistance", 0))[0]))
    if fluoview := tiff.fluoview_metadata:
        steps = {name.upper()[:1]: (step, unit) for name, _, _, step, unit in fluoview.get("Dimensions", ())}
        x, y, z = (micrometres(*steps.get(axis, (0,))) for axis in "XYZ")
        return Scale(x, y, z, seconds(*steps.get("T", (0,))))
    if sis := tiff.sis_metadata:
        return Scale(micrometres(sis.get("pixelsizex"), "m"), micrometres(sis.get("pixelsizey"), "m"))
    return Scale()


def scale_of(tiff: Any) -> Scale:
    return _vendor_scale(tiff).filled_from(_common_scale(tiff))


def _common_scale(tiff: Any) -> Scale:
    """From TIFF's own tags, with what ImageJ and Micro-Manager add to them."""
    page, imagej, summary = tiff.pages.first, tiff.imagej_metadata or {}, summary_of(tiff)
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
    if name := _metaseries_plane(tiff.pages.first).get("_IllumSetting_"):
        return (name,)
    if summary := summary_of(tiff):
        return tuple(summary.get("ChNames", ()))
    imagej = tiff.imagej_metadata or {}
    labels, channels = imagej.get("Labels"), imagej.get("channels", 1)
    if isinstance(labels, str) and str(imagej.get("Info")).startswith(RECORD_PREFIX):
        return (labels,)  # fmdscale labels a lone frame with its channel, and other programs with anything
    # ImageJ labels slices. They name the channels if they repeat with them.
    if isinstance(labels, list) and labels == labels[:channels] * (len(labels) // channels):
        names = tuple(label.partition("\n")[0] for label in labels[:channels])
        return () if any(map(_AUTOMATIC_LABEL.search, names)) else names
    return ()


def _along_letter(axes: str, letter: str, values: Any, unknown: Any = math.nan) -> Any:
    """Values that vary along an axis, which tifffile drops if its length is 1."""
    listed = list(values)
    if letter in axes and listed:
        return along(axes.index(letter), listed)
    return listed[0] if listed else unknown


def _metaseries_acquisition(tiff: Any) -> Acquisition:
    planes = [_metaseries_plane(page.aspage()) for page in tiff.pages]
    first, dates = planes[0], [iso_date(plane.get("acquisition-time-local")) for plane in planes]
    exposure = re.search(r"Exposure: ([0-9.]+) *(\w+)", first.get("Description", ""))
    return Acquisition(
        dates[0],
        along(0, (seconds_between(dates[0], date) for date in dates)),
        position(first.get("stage-position-x")),
        position(first.get("stage-position-y")),
        along(0, (position(plane.get("z-position")) for plane in planes)),
        seconds(*exposure.groups()) if exposure else math.nan,
        first.get("_MagSetting_", ""),
        numerical_aperture=number(first.get("_MagNA_")) or math.nan,
        emission=nanometres(first.get("wavelength")),
    )


def _lsm_acquisition(lsm: dict[str, Any], axes: str) -> Acquisition:
    stamps, scan = np.asarray(lsm.get("TimeStamps", ()), float), lsm.get("ScanInformation", {})
    days = number(scan.get("Sample0time"))
    places = max((np.reshape(lsm.get(key, ()), (-1, 3)) for key in ("Positions", "TilePositions")), key=len)
    places = places if places.any() and axes.count("P") < 2 else places[:0]
    return Acquisition(
        (datetime(1899, 12, 30) + timedelta(seconds=round(days * 86400))).isoformat() if days > 0 else "",
        _along_letter(axes, "T", stamps - stamps[:1]),
        **stage_at(_along_letter(axes, "P", column * 1e6) for column in places.T),
        objective=scan.get("Objective", ""),
        colour=_along_letter(axes, "C", map(hex_colour, (lsm.get("ChannelColors") or {}).get("Colors", ())), ""),
    )


def _stk_acquisition(stk: dict[str, Any]) -> Acquisition:
    dates = [iso_date(date) for date in stk.get("DatetimeCreated", ())] or [""]
    x, y = np.reshape(stk.get("StagePosition", [math.nan] * 2), (-1, 2))[0]
    return Acquisition(dates[0], along(0, (seconds_between(dates[0], date) for date in dates)), float(x), float(y))


@best_effort
def acquisition_of(tiff: Any, axes: str) -> Acquisition:
    if lsm := tiff.lsm_metadata:
        return _lsm_acquisition(lsm, axes)
    if _metaseries_plane(tiff.pages.first):
        return _metaseries_acquisition(tiff)
    if stk := tiff.stk_metadata:
        return _stk_acquisition(stk)
    tables = np.reshape((tiff.imagej_metadata or {}).get("LUTs", ()), (-1, 3, 256))
    return Acquisition(colour=_along_letter(axes, "C", map(hex_colour, tables[..., -1]), ""))
