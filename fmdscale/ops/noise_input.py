"""Turning a ``noise=`` argument, in any of its forms, into arrays that line up with the images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.kernels.estimators.pieces import read_pieces
from fmdscale.kernels.noise.model import WHITE, NoiseModel, assumed_offset
from fmdscale.kernels.types import Array
from fmdscale.ops.averaging import stack_lengths
from fmdscale.ops.blocks import Operand
from fmdscale.ops.images import cover
from fmdscale.ops.noise import estimate_noise
from fmdscale.ops.sampling import series_labels
from fmdscale.schema import SERIES_DIMS, SPECTRUM_DIMS

Noise = str | Sequence[float] | xr.Dataset


@dataclass(frozen=True)
class NoiseInput:
    """A noise model, aligned with the images that it is for."""

    a: xr.DataArray
    b: xr.DataArray
    offset: xr.DataArray
    spectrum: xr.DataArray
    pieces: xr.DataArray | None = None
    places: tuple[xr.Variable, ...] = ()  # with pieces: each frame's label along z and along capture

    @property
    def arrays(self) -> list[xr.DataArray]:
        return [self.a, self.b, self.offset, self.spectrum, *([] if self.pieces is None else [self.pieces])]

    @property
    def coords(self) -> dict[str, xr.Variable]:
        """What a result keeps of its model."""
        named = {"a": self.a, "b": self.b, "offset": self.offset, "pieces": self.pieces}
        return {name: array.variable for name, array in named.items() if array is not None}

    @property
    def operands(self) -> list[Operand]:
        """Pass one frame's values of them all to `model_of`. Any of them may lie along z or capture."""
        whole = [Operand(self.a), Operand(self.b), Operand(self.offset), Operand(self.spectrum, SPECTRUM_DIMS)]
        return whole if self.pieces is None else [*whole, Operand(self.pieces), *map(Operand, self.places)]


def model_of(
    a: float, b: float, offset: float, spectrum: Array, pieces: str = "", z: float = 0, capture: float = 0
) -> NoiseModel:
    """One frame's model, from its values of `NoiseInput.operands`."""
    if pieces and isinstance(pieces, str):
        found = read_pieces(pieces)
        a, b, offset = found.model_at(z if found.along == "z" else capture) or (a, b, offset)
    noise = NoiseModel(float(a), float(b), float(offset), spectrum)
    if noise.is_noisy and not (math.isfinite(sum(noise[:3])) and spectrum.min() >= 0):
        raise InputError("A noise model is known only in part: a, b, the offset or the spectrum is NaN or negative.")
    return noise


def _refuse_foreign_pieces(texts: Iterable[str], images: xr.DataArray) -> None:
    """Refuse a model whose gain or offset changes along a recording, unless these images are (part of) that one."""
    for pieces in map(read_pieces, texts):
        dim = pieces.along
        if dim in images.coords and not np.array_equal(series_labels(images, dim), range(images.sizes.get(dim, 0))):
            continue
        lengths = stack_lengths(images).values if dim == "capture" and dim in images.dims else images.sizes.get(dim, 1)
        if pieces.length not in np.ravel(lengths):
            raise InputError(
                f"The noise model is in pieces, since the gain or offset changed in a recording of {pieces.length} "
                f"along {dim}, and these images have another length. Calibrate on them, or on one piece of that "
                "recording."
            )


def pair_as_model(pair: Any) -> xr.Dataset:
    try:
        a, b = map(float, pair)
    except (TypeError, ValueError):
        raise InputError(
            f"noise is {pair!r}. Give an estimator's name, a pair (a, b), or a Dataset from estimate_noise."
        ) from None
    if not np.isfinite([a, b]).all():
        raise InputError(f"noise is ({a}, {b}), but both must be finite.")
    return xr.Dataset({"a": a, "b": b})


def noise_input(noise: Noise, images: xr.DataArray) -> NoiseInput:
    if isinstance(noise, str):
        noise = estimate_noise(images, noise)
    elif not isinstance(noise, xr.Dataset):
        noise = pair_as_model(noise)
    if missing := {"a", "b"} - set(noise.variables):
        raise InputError(f"The noise model lacks {' and '.join(sorted(missing))}. Make one with estimate_noise.")
    a, b = noise["a"], noise["b"]
    if a.chunks is None and b.chunks is None and ((a < 0) | ((a == 0) & (b < 0))).any():
        raise InputError("The noise model has a negative variance: a must be at least 0, and b too where a is 0.")
    offset = (
        noise["offset"]
        if "offset" in noise
        else xr.apply_ufunc(assumed_offset, a, b, vectorize=True, dask="parallelized", output_dtypes=[float])
    )
    spectrum = noise["spectrum"] if "spectrum" in noise else xr.DataArray(WHITE, dims=SPECTRUM_DIMS)
    if any(spectrum.sizes.get(dim) != len(WHITE) for dim in SPECTRUM_DIMS):
        raise InputError(f"The noise model's spectrum must be 8x8, along {' and '.join(SPECTRUM_DIMS)}.")
    a, b, offset, spectrum = (cover(part, images, "The noise model") for part in (a, b, offset, spectrum))
    if "pieces" not in noise:
        return NoiseInput(a, b, offset, spectrum)
    pieces = cover(noise["pieces"], images, "The noise model")
    if pieces.chunks is None:
        _refuse_foreign_pieces({text for text in pieces.values.flat if text and isinstance(text, str)}, images)
    return NoiseInput(a, b, offset, spectrum, pieces, tuple(series_labels(images, dim) for dim in SERIES_DIMS))
