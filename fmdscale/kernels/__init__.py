"""The arithmetic, in numpy and numba, on plain arrays. Nothing here knows of xarray, dask or files."""
