"""The two papers' ways of writing the noise model. Both scale images to [0, 1].

| convention | variance |
| --- | --- |
| ours | ``a * z + b``, in the image's units |
| ``"fmd"`` | ``a * z + b`` |
| ``"pogain"`` | ``z / a + b**2`` |
"""

from typing import Any

import numpy as np
import xarray as xr

from fmdscale.errors import InputError


def _check(convention: str) -> None:
    if convention not in ("fmd", "pogain"):
        raise InputError(f"Unknown convention {convention!r}. Choose from: fmd, pogain.")


def to_convention(noise: xr.Dataset, convention: str, data_range: float = 255) -> xr.Dataset:
    """``a`` and ``b`` as the paper gives them. PoGaIN has no negative ``b``: it becomes NaN."""
    _check(convention)
    a, b = noise["a"] / data_range, noise["b"] / data_range**2
    return xr.Dataset({"a": a, "b": b} if convention == "fmd" else {"a": 1 / a, "b": np.sqrt(b.where(b >= 0))})


def from_convention(a: Any, b: Any, convention: str, data_range: float = 255) -> xr.Dataset:
    """A paper's ``a`` and ``b`` as a model for ``noise=``."""
    _check(convention)
    a, b = (a, b) if convention == "fmd" else (1 / a, b**2)
    return xr.Dataset({"a": a * data_range, "b": b * data_range**2})
