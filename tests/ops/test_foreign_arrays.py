"""Other libraries' arrays give what the same pixels give under our names."""

import inspect
from importlib.util import find_spec

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import fmdscale as fs

COUNTS = np.random.default_rng(0).poisson(np.reshape([20, 90], (2, 1, 1, 1)), (3, 2, 2, 32, 32)).astype("u2")
OURS = xr.DataArray(COUNTS, dims=("capture", "channel", "z", "y", "x"))
CALLS = {
    "denoise": lambda images, **axes: fs.denoise(images, "nlm", **axes),
    "with a model": lambda images, **axes: fs.anscombe(images, fs.estimate_noise(images, **axes), **axes),
    "average": lambda images, **axes: fs.average(images, 2, **axes),
    "psnr": lambda images, **axes: fs.psnr(images, fs.ground_truth(images, **axes), **axes),
    "clipping": fs.clipping,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_plain_arrays_and_foreign_names_give_the_same_values_in_the_callers_form(call):
    expected = call(OURS)
    assert_array_equal(call(COUNTS, axes="TCZYX"), expected.values, strict=True)
    for dims in ("TCZYX", "tczyx"):
        result = call(xr.DataArray(COUNTS, dims=list(dims), coords={dims[1]: ["DAPI", "GFP"]}))
        assert result.dims == tuple(dims[: expected.ndim])
        assert result[dims[1]].values.tolist() == ["DAPI", "GFP"]
        assert_array_equal(result, expected)


def test_axes_names_any_order_and_any_dimensions():
    images = xr.DataArray(np.moveaxis(COUNTS[:, :, 0], 1, -1), dims=("time", "row", "column", "wave"))
    result = fs.denoise(images, "nlm", axes="TYXC")
    assert result.dims == images.dims
    assert_array_equal(result.transpose("time", "wave", ...), fs.denoise(OURS.isel(z=0), "nlm"))


def test_a_zarr_array_stays_lazy(tmp_path):
    stored = zarr.create_array(tmp_path / "a.zarr", data=COUNTS, chunks=(1, 1, 2, 32, 32))
    result = fs.ground_truth(stored, axes="tczyx")
    assert isinstance(result, da.Array)
    np.testing.assert_allclose(result, COUNTS.mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axes", "remedy"),
    [
        ((40, 40, 2), None, "axes='YXC'"),
        ((2, 2, 9, 9), None, "axes='CZYX'"),
        ((2, 9, 9), "TCYX", "one letter for each"),
        ((2, 9, 9), "YYX", "once each"),
    ],
)
def test_axes_that_are_unclear_are_refused_with_the_remedy(shape, axes, remedy):
    with pytest.raises(fs.InputError, match=remedy):
        fs.denoise(np.ones(shape), axes=axes)


def test_every_function_that_takes_images_has_axes():
    missing = () if find_spec("torch") else ("train",)
    functions = [getattr(part, name) for part in (fs, fs.plots) for name in part.__all__ if name not in missing]
    parameters = {one.__name__: inspect.signature(one).parameters for one in filter(inspect.isfunction, functions)}
    assert [name for name, own in parameters.items() if "images" in own and "axes" not in own] == []
