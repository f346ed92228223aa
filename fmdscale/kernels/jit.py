"""How kernels are compiled: serial, without the GIL, and cached where that is safe."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Fused multiply-adds are allowed; reordering is not, so tiling cannot change a sum.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_CPU = [os.environ.get(f"NUMBA_CPU_{part}") for part in ("NAME", "FEATURES")]
_CPU += [llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()]
_SHARED_SOURCE = b"".join(
    (Path(__file__).parent / name).read_bytes() for name in ("jit.py", "simd.py", "transforms.py", "methods/patches.py")
)
_BUILD = hashlib.sha256(_SHARED_SOURCE + repr(_CPU).encode()).hexdigest()[:8]


def kernel(function: Function) -> Function:
    """Compile an entry point. Call it with one signature: native, contiguous, writable arrays."""
    # numba names its cache files after the function. With the build in that name, a change to the
    # shared modules is noticed, and unlike CPUs that share a home folder never race for one file.
    function.__qualname__ += f"_{_BUILD}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no writable folder for the cache
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Compile a stage of a kernel into its caller, so that its vectors stay in registers."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))
