"""The XML files in which CellVoyager and Operetta describe each image of a plate."""

from collections.abc import Callable
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring

from fmdscale.io.sources.acquisition import Acquisition, best_effort, iso_date, stage_at
from fmdscale.io.sources.file import SourceFile, reading
from fmdscale.io.sources.formats.units import micrometres, number, position, seconds
from fmdscale.io.sources.image import Scale

_OPERETTA_INDEXES = ("Index.idx.xml", "Index.xml", "Index.ref.xml", "../Index.xml")


class Record(NamedTuple):
    """What a plate's index says about one image file."""

    channel: str = ""
    scale: Scale = Scale()
    acquisition: Acquisition = Acquisition()


Index = dict[str, Record]  # by the name of the image's file


def _parsed(image: SourceFile, *names: str) -> Element:
    """Parse the first of these XML files that lies beside an image. Without any, the result is an empty element."""
    if (file := next(filter(None, map(image.beside_if_present, names)), None)) is None:
        return Element("none")
    with reading(file):
        return fromstring(file.read())


def _attributes(element: Element) -> dict[str, str]:
    return {name.rpartition("}")[2]: value for name, value in element.items()}


def cellvoyager_index(image: SourceFile) -> Index:
    scales = {
        channel.get("Ch"): Scale(
            *(micrometres(channel.get(f"{way}PixelDimension")) for way in ("Horizontal", "Vertical"))
        )
        for channel in map(_attributes, _parsed(image, "MeasurementDetail.mrf").iterfind("{*}MeasurementChannel"))
    }
    index = {}
    for element in _parsed(image, "MeasurementData.mlf").iterfind("{*}MeasurementRecord"):
        record = _attributes(element)
        acquisition = Acquisition(iso_date(record.get("Time")), 0.0, *(position(record.get(axis)) for axis in "XYZ"))
        index[element.text or ""] = Record("", scales.get(record.get("Ch"), Scale()), acquisition)
    return index


def _children(element: Element) -> dict[str, Element]:
    return {child.tag.rpartition("}")[2]: child for child in element}


def _measured(fields: dict[str, Element], name: str, convert: Callable[..., float], unit: str) -> float:
    return convert(fields[name].text, fields[name].get("Unit", unit)) if name in fields else convert(None)


def _text(fields: dict[str, Element], name: str) -> str:
    return (fields[name].text or "") if name in fields else ""


@best_effort
def _operetta_acquisition(fields: dict[str, Element]) -> Acquisition:
    return Acquisition(
        iso_date(_text(fields, "AbsTime")),
        0.0,
        **stage_at(_measured(fields, f"Position{axis}", position, "m") for axis in "XYZ"),
        exposure=_measured(fields, "ExposureTime", seconds, "s"),
        magnification=number(_text(fields, "ObjectiveMagnification")),
        numerical_aperture=number(_text(fields, "ObjectiveNA")),
        excitation=number(_text(fields, "MainExcitationWavelength")),
        emission=number(_text(fields, "MainEmissionWavelength")),
    )


def operetta_index(image: SourceFile) -> Index:
    root = _parsed(image, *_OPERETTA_INDEXES)
    # Newer versions of Harmony describe each channel once, and not with each of its images.
    channels: dict[str | None, dict[str, Element]] = {}
    for entry in root.iterfind("{*}Maps/{*}Map/{*}Entry"):
        channels.setdefault(entry.get("ChannelID"), {}).update(_children(entry))
    index = {}
    for element in root.iterfind("{*}Images/{*}Image"):
        fields = channels.get(element.findtext("{*}ChannelID"), {}) | _children(element)
        scale = Scale(*(_measured(fields, f"ImageResolution{axis}", micrometres, "m") for axis in "XY"))
        name = _text(fields, "URL").replace("\\", "/").rpartition("/")[2]
        index[name] = Record(_text(fields, "ChannelName"), scale, _operetta_acquisition(fields))
    return index
