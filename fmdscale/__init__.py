"""Denoise large fluorescence microscopy archives, lazily and on any dask scheduler."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi are imported on first use, so that `fmdscale --help` does not wait for dask and numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
