"""Leica's LIF, through liffile."""

import math
from typing import Any

import liffile
import numpy as np

from fmdscale.io.sources.acquisition import Acquisition, along, best_effort, iso_date, stage_at
from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, number, position, seconds
from fmdscale.io.sources.image import COLOURS, LINE_SCANS, XZ_FRAMES, Contents, Image, Scale, deferred
from fmdscale.kernels.types import Array

# liffile's letters. Any other axis, such as emission or excitation wavelength, is a channel.
_AXES = {"M": "P", "L": "Q"} | {axis: axis for axis in "TZSYX"}
_WAVELENGTHS = "\u03bb\u039b"
_FRAMES = {"YX": "", "ZX": XZ_FRAMES, "TX": LINE_SCANS}
_TABLE_COLOURS = {"red": "#FF0000", "green": "#00FF00", "blue": "#0000FF", "gray": "#FFFFFF"}
_TABLE_COLOURS |= {"cyan": "#00FFFF", "magenta": "#FF00FF", "yellow": "#FFFF00"}


def _frame_axes(image: Any) -> list[str]:
    """The two axes that the microscope scanned for each frame: Y and X, Z and X, or T and X for a line scan."""
    return [axis for axis in image.dims if axis != "S"][-2:]


def _read_frames(file: SourceFile, index: int, indices: Array) -> Array:
    with file.open() as handle, liffile.LifFile(handle) as document:
        image: Any = document.images[index]
        inner, frames = [*_frame_axes(image), "S"], []
        for row in indices.tolist():
            at = dict(zip(image.dims, row, strict=True))
            frame = image.frame(**{axis: step for axis, step in at.items() if axis not in inner})
            frames.append(frame[..., at["S"]] if "S" in at else frame)
        return np.stack(frames)


def _written_shape(file: SourceFile, image: Any) -> tuple[int, ...]:
    """Its shape, with as much of the slowest axis as was acquired before a stop."""
    block = image.memory_block
    if block.size and (block.offset < 0 or block.offset + block.size > file.size):
        raise ValueError(f"it is truncated in the image {image.name}")
    if block.size >= image.nbytes:
        return tuple(image.shape)
    whole = block.size * image.shape[0] // image.nbytes if image.dims[0] not in _frame_axes(image) else 0
    return whole, *image.shape[1:]


@best_effort
def _acquisition(image: Any, axes: str) -> Acquisition:
    settings: Any = next(image.xml_element.iterfind(".//Attachment[@Name='HardwareSetting']/*[@ObjectiveName]"), {})
    outer = [size for axis, size in zip(axes, image.shape, strict=True) if axis not in "YXS"]
    stamps = np.asarray([] if image.timestamps is None else image.timestamps, "M8[ms]")
    times = (stamps - stamps[:1]) / np.timedelta64(1, "s")
    stage: list[Any] = [position(settings.get(key), "m") for key in ("StagePosX", "StagePosY")]
    if "P" in axes and (mosaic := image.tilescan) is not None:
        stage = [along(axes.index("P"), mosaic.tiles[f"pos_{axis}"] * 1e6) for axis in "xy"]
    tables = [channel.get("LUTName", "").lower() for channel in image.xml_element.iterfind("./Data/Image/*/Channels/*")]
    colours = [_TABLE_COLOURS.get(name, "") for name in tables] or [""]
    return Acquisition(
        iso_date(f"{stamps[0]}Z") if len(stamps) else "",
        times.reshape(outer) if outer and len(times) == math.prod(outer) else math.nan,
        **stage_at(stage),
        objective=" ".join(settings.get("ObjectiveName", "").split()),
        magnification=number(settings.get("Magnification")),
        numerical_aperture=number(settings.get("NumericalAperture")),
        colour=along(image.dims.index("C"), colours) if "C" in image.dims else colours[0] * ("S" not in axes),
    )


def _image(file: SourceFile, index: int, image: Any, shape: tuple[int, ...]) -> Image:
    rows = _frame_axes(image)[0]
    roles = {"Y": "Z", rows: "Y"}  # the frames of an xzy scan follow each other along y
    steps = {axis: ticks[1] - ticks[0] for axis, ticks in image.coords.items() if axis in "XYZT" and len(ticks) > 1}
    steps = {roles.get(axis, axis): step for axis, step in steps.items() if not axis == rows == "T"}
    x, y, z = (micrometres(steps.get(axis), "m") for axis in "XYZ")
    spectra = [ticks for axis, ticks in image.coords.items() if axis in _WAVELENGTHS and "C" not in image.dims]
    axes = "".join(roles.get(axis) or _AXES.get(axis, "C") for axis in image.dims)
    return Image(
        deferred(_read_frames, file, index),
        axes,
        shape,
        image.dtype,
        Scale(x, y, z, seconds(steps.get("T"))),
        tuple(f"{metres * 1e9:.4g}nm" for metres in spectra[0]) if len(spectra) == 1 else (),
        COLOURS,
        acquisition=_acquisition(image, axes),
    )


def read(file: SourceFile) -> Contents:
    contents = Contents([])
    with file.open() as handle, liffile.LifFile(handle) as document:
        for index, image in enumerate(document.images):
            if image.is_flim or (frame := "".join(_frame_axes(image))) not in _FRAMES:
                contents.notes.append(f"holds {image.name}, which is not made of frames. It is left out.")
                continue
            if (shape := _written_shape(file, image)) != tuple(image.shape):
                written = f"{shape[0]:,} of its {image.shape[0]:,} steps along {image.dims[0]}"
                contents.notes.append(f"holds {image.name}, which was stopped after {written}.")
            if shape[0]:
                contents.images.append(_image(file, index, image, shape))
                contents.notes += filter(None, [_FRAMES[frame]])
    return contents
