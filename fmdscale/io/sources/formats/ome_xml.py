"""The scale and the other metadata of an image in OME-XML."""

import math
from collections.abc import Callable, Mapping
from typing import Any
from xml.etree.ElementTree import Element

from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, iso_date, stage_at
from fmdscale.io.sources.formats.units import micrometres, moment, nanometres, number, position, seconds
from fmdscale.io.sources.image import Scale
from fmdscale.kernels.types import Array

_NONE = Element("none")


def _measured(element: Element, name: str, convert: Callable[[Any, str], float], unit: str) -> float:
    """An attribute in the unit that goes with it. Programs give stage positions in micrometres unless they say so."""
    given = element.get(f"{name}Unit", unit)
    return convert(element.get(name), unit if given == "reference frame" else given)


def _child(element: Element, path: str) -> Element:
    return next(element.iterfind(path), _NONE)


def scale_in(pixels: Element) -> Scale:
    x, y, z = (_measured(pixels, f"PhysicalSize{axis}", micrometres, "um") for axis in "XYZ")
    return Scale(x, y, z, _measured(pixels, "TimeIncrement", seconds, "s"))


def _objective(root: Element, image: Element) -> Element:
    objectives = root.findall("{*}Instrument/{*}Objective")
    used = [one for one in objectives if one.get("ID") == _child(image, "{*}ObjectiveSettings").get("ID")]
    return used[0] if used else objectives[0] if len(objectives) == 1 else _NONE


def _colour(channel: Element) -> str:
    """OME packs red, green, blue and alpha into a signed integer."""
    return f"#{int(packed) >> 8 & 0xFFFFFF:06X}" if (packed := channel.get("Color")) else ""


@best_effort
def acquisition_in(
    root: Element, image: Element, axes: str, indices: Array, date: str, colours: Mapping[str, str]
) -> Acquisition:
    """The metadata of the frames at these indices along ``axes``. ``date`` and ``colours`` (by name) fill its gaps."""
    described = {
        tuple(int(plane.get(f"The{axis}", 0)) for axis in axes): plane for plane in image.iterfind("{*}Pixels/{*}Plane")
    }
    planes = [described.get(tuple(row), _NONE) for row in indices.tolist()] if described else [_NONE]
    channels, label, objective = (
        image.findall("{*}Pixels/{*}Channel"),
        _child(image, "{*}StageLabel"),
        _objective(root, image),
    )

    def by_plane(name: str, convert: Callable[[Any, str], float], unit: str, default: float = math.nan) -> Any:
        if not any(name in plane.attrib for plane in planes):
            return default
        return along(0, (_measured(plane, name, convert, unit) for plane in planes))

    def by_channel(values: list[Any], unknown: Any) -> Any:
        return along(0, [*values, unknown])[indices[:, axes.index("C")].clip(max=len(values))]

    shown = [_colour(channel) or colours.get(channel.get("Name", ""), "") for channel in channels]
    return Acquisition(
        iso_date(image.findtext("{*}AcquisitionDate")) or date,
        by_plane("DeltaT", moment, "s"),
        **stage_at(
            by_plane(f"Position{axis}", position, "um", _measured(label, axis, position, "um")) for axis in "XYZ"
        ),
        exposure=by_plane("ExposureTime", seconds, "s"),
        objective=objective.get("Model", ""),
        magnification=number(objective.get("NominalMagnification")),
        numerical_aperture=number(objective.get("LensNA")),
        colour=by_channel(shown, ""),
        excitation=by_channel([_measured(one, "ExcitationWavelength", nanometres, "nm") for one in channels], math.nan),
        emission=by_channel([_measured(one, "EmissionWavelength", nanometres, "nm") for one in channels], math.nan),
    )
