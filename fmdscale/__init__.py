"""Denoise large fluorescence microscopy archives, lazily and on any dask scheduler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that `fmdscale --help` does not wait for dask and numba.
_HOMES = {
    "errors": ["ClusterError", "FmdscaleError", "InputError", "StoreError"],
    "io.opening": ["open_archive", "open_groups"],
    "ops.averaging": ["average", "ground_truth"],
    "ops.checking": ["check_denoised"],
    "ops.conventions": ["from_convention", "to_convention"],
    "ops.exposure": ["clipping"],
    "ops.likelihood": ["log_likelihood"],
    "ops.motion": ["drift"],
    "ops.denoising": ["denoise"],
    "ops.metrics": ["psnr", "ssim"],
    "ops.noise": ["estimate_noise"],
    "ops.vst": ["anscombe", "inverse_anscombe"],
    "jobs.ingest": ["ingest"],
    "jobs.save": ["save"],
    "jobs.verify": ["verify"],
    "studies.benchmark": ["benchmark"],
    "studies.survey": ["survey"],
    "studies.simulate": ["simulate"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fmdscale' has no attribute {name!r}")
    return getattr(import_module(f"fmdscale.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
