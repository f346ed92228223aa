"""Labelled and lazy: xarray in, xarray out. The arithmetic is in `kernels`."""
