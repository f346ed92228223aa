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

from fmdscale.errors import check_choice

_CONVENTIONS = ("fmd", "pogain")


def to_convention(noise: xr.Dataset, convention: str, data_range: float = 255) -> xr.Dataset:
    """Express a noise model as the FMD or the PoGaIN paper does, to compare it with their tables.

    Args:
        noise: A Dataset with ``a`` and ``b`` in counts, as from `estimate_noise`.
        convention: ``"fmd"`` has the variance ``a * z + b``, and ``"pogain"`` has ``z / a + b**2``. Both scale the
            intensity ``z`` to [0, 1].
        data_range: The count that is scaled to 1.

    Returns:
        A Dataset with the paper's ``a`` and ``b``. PoGaIN cannot express a negative ``b``, which becomes NaN.

    Example:
        >>> import fmdscale as fs
        >>> theirs = fs.to_convention(fs.simulate(gain=5), "pogain")
        >>> round(float(theirs.a))  # the photons in a pixel at full scale: 255 / 5
        51
    """
    check_choice("convention", convention, _CONVENTIONS)
    a, b = noise["a"] / data_range, noise["b"] / data_range**2
    return xr.Dataset({"a": a, "b": b} if convention == "fmd" else {"a": 1 / a, "b": np.sqrt(b.where(b >= 0))})


def from_convention(a: Any, b: Any, convention: str, data_range: float = 255) -> xr.Dataset:
    """Turn the ``a`` and ``b`` of the FMD or the PoGaIN paper into a noise model in counts, for ``noise=``.

    It is the inverse of `to_convention`, which explains ``convention`` and ``data_range``.

    Returns:
        A Dataset with ``a`` in counts and ``b`` in counts squared.

    Example:
        >>> import fmdscale as fs
        >>> noise = fs.from_convention(0.02, 0.0001, "fmd")
        >>> round(float(noise.a), 2), round(float(noise.b), 2)
        (5.1, 6.5)
    """
    check_choice("convention", convention, _CONVENTIONS)
    a, b = (a, b) if convention == "fmd" else (1 / a, b**2)
    return xr.Dataset({"a": a * data_range, "b": b * data_range**2})
