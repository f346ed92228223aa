"""The integer types that a result can be rounded to."""

from typing import Any

import numpy as np

from fmdscale.errors import InputError

_TYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32")


def integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in _TYPES:
        raise InputError(f"Cannot round to {name}. Choose from: {', '.join(_TYPES)}; or leave it out to keep the type.")
    native: np.dtype[Any] = np.dtype(name)
    return native
