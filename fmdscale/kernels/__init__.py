"""Numpy and numba on frames. Nothing here knows of xarray, dask or files."""
