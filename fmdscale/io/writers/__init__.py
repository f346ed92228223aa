"""Formats that other programs read. Each module knows one, and nothing of dask or xarray."""
