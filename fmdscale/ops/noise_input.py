"""The forms that a ``noise=`` argument takes, as operands that kernels can be mapped over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError
from fmdscale.kernels.noise.model import WHITE, NoiseModel, assumed_offset
from fmdscale.kernels.types import Array
from fmdscale.ops.blocks import Operand
from fmdscale.ops.images import cover
from fmdscale.ops.noise import estimate_noise
from fmdscale.schema import SPECTRUM_DIMS

Noise = str | Sequence[float] | xr.Dataset


@dataclass(frozen=True)
class NoiseInput:
    a: xr.DataArray
    b: xr.DataArray
    offset: xr.DataArray
    spectrum: xr.DataArray

    @property
    def arrays(self) -> list[xr.DataArray]:
        return [self.a, self.b, self.offset, self.spectrum]

    @property
    def operands(self) -> list[Operand]:
        return [Operand(self.a), Operand(self.b), Operand(self.offset), Operand(self.spectrum, SPECTRUM_DIMS)]


def model_of(a: float, b: float, offset: float, spectrum: Array) -> NoiseModel:
    noise = NoiseModel(float(a), float(b), float(offset), spectrum)
    if noise.is_noisy and not (math.isfinite(sum(noise[:3])) and spectrum.min() >= 0):
        raise InputError("A noise model is known only in part: a, b, the offset or the spectrum is NaN or negative.")
    return noise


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
    return NoiseInput(*(cover(part, images, "The noise model") for part in (a, b, offset, spectrum)))
