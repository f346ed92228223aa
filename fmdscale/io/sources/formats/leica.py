"""Leica's LIF, through liffile."""

from typing import Any

import liffile
import numpy as np

from fmdscale.io.sources.file import SourceFile
from fmdscale.io.sources.formats.units import micrometres, seconds
from fmdscale.io.sources.image import COLOURS, Contents, Image, Scale, deferred
from fmdscale.kernels.types import Array

# liffile's letters. Any other axis, such as emission or excitation wavelength, is a channel.
_AXES = {"M": "P", "L": "Q"} | {axis: axis for axis in "TZSYX"}
_WAVELENGTHS = "\u03bb\u039b"


def _read_frames(file: SourceFile, number: int, indices: Array) -> Array:
    with file.open() as handle, liffile.LifFile(handle) as document:
        image: Any = document.images[number]
        frames = []
        for row in indices.tolist():
            at = dict(zip(image.dims, row, strict=True))
            frame = image.frame(**{axis: index for axis, index in at.items() if axis not in "YXS"})
            frames.append(frame[..., at["S"]] if "S" in at else frame)
        return np.stack(frames)


def _image(file: SourceFile, number: int, image: Any) -> Image:
    block = image.memory_block
    if block.offset < 0 or block.size < image.nbytes or block.offset + block.size > file.size:
        raise ValueError(f"it is truncated in the image {image.name}")
    steps = {axis: ticks[1] - ticks[0] for axis, ticks in image.coords.items() if axis in "XYZT" and len(ticks) > 1}
    x, y, z = (micrometres(steps.get(axis), "m") for axis in "XYZ")
    spectra = [ticks for axis, ticks in image.coords.items() if axis in _WAVELENGTHS and "C" not in image.dims]
    return Image(
        deferred(_read_frames, file, number),
        "".join(_AXES.get(axis, "C") for axis in image.dims),
        image.shape,
        image.dtype,
        Scale(x, y, z, seconds(steps.get("T"))),
        tuple(f"{metres * 1e9:.4g}nm" for metres in spectra[0]) if len(spectra) == 1 else (),
        COLOURS,
    )


def read(file: SourceFile) -> Contents:
    contents = Contents([])
    with file.open() as handle, liffile.LifFile(handle) as document:
        for number, image in enumerate(document.images):
            if not image.is_flim and "".join(image.dims).endswith(("YX", "YXS")):
                contents.images.append(_image(file, number, image))
            else:
                contents.notes.append(f"holds {image.name}, which is not made of YX frames. It is left out.")
    return contents
