"""Operations on labelled, lazy arrays. They check arguments and build dask graphs; the arithmetic is in `kernels`."""
