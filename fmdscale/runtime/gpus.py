"""The GPUs that this process can use."""

import ctypes
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec


@cache
def _gpu_count() -> int:
    """Importing torch takes seconds, so it is asked only on a machine that has NVIDIA's driver."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0
    return int(import_module("fmdscale.nets.devices").gpu_count()) if find_spec("torch") else 0


def visible_gpus() -> list[str]:
    """Those that PyTorch can use, as values for ``CUDA_VISIBLE_DEVICES``. Without PyTorch there are none."""
    count, listed = _gpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(i) for i in range(count)]
