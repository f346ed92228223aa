"""Names for the arrays that kernels exchange."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float32]


def as_floats(array: Array) -> Floats:
    """The one layout that kernels are compiled for. Copies only where it must."""
    if type(array) is np.ndarray and array.dtype == np.float32 and array.flags.carray:
        return array  # `require` takes as long as a small frame's arithmetic
    return np.require(array, np.float32, ["C", "W", "A", "E"])
