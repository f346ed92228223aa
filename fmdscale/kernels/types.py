"""The array types that kernels take and return."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float32]


def as_floats(array: Array) -> Floats:
    """An array as contiguous, writable float32, which kernels are compiled for. It is copied only if need be."""
    if type(array) is np.ndarray and array.dtype == np.float32 and array.flags.carray:
        return array  # `require` takes as long as a small frame's arithmetic
    return np.require(array, np.float32, ["C", "W", "A", "E"])
