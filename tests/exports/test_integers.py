import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale.kernels.rounding import count_clipped, round_frame
from tests.exports.samples import DIMS, hyperstack, pixels, read_tczyx, write_movie

TARGETS = ["out.tif", "out.ome.tif", "out.ome.zarr", "out.zarr"]


@given(
    st.lists(st.floats(width=32, allow_nan=False) | st.integers(-600, 600).map(lambda n: n / 2), min_size=1),
    st.sampled_from(["uint8", "int8", "uint16", "int16", "uint32", "int32"]).map(np.dtype),
)
def test_rounding_agrees_with_pythons_own(values, dtype):
    frame, limits = np.array([values], np.float32), np.iinfo(dtype)
    nearest = [value if np.isinf(value) else round(value) for value in values]
    assert round_frame(frame, dtype).tolist() == [[min(max(value, limits.min), limits.max) for value in nearest]]
    assert count_clipped(frame, dtype) == sum(not limits.min <= value <= limits.max for value in nearest)


@pytest.mark.parametrize("target", TARGETS)
def test_pixels_are_rounded_and_the_clipped_ones_counted_also_when_kept(tmp_path, small_blocks, target):
    values, path = np.tile(np.float32([-3, -0.4, 1.6, 2.5, 255.4, 300]), (3, 1, 1)), tmp_path / target
    first, second = (fs.save(values, path, dtype="uint8") for _ in range(2))
    found = xr.open_zarr(path)["image"].values if target == "out.zarr" else read_tczyx(path)
    assert (found.dtype, found.ravel().tolist()) == ("uint8", [0, 0, 2, 2, 255, 255] * 3)
    assert (first.clipped, second.clipped, second.written) == (6, 6, 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("hole", [np.s_[2, 0, 0, 1, 1], np.s_[1], np.s_[2:, :, 1]], ids=["pixel", "frame", "channel"])
def test_nan_never_becomes_a_number(tmp_path, small_blocks, target, hole):
    values = pixels(4, 1, 2, 3, 4, dtype="float32")
    values[hole] = np.nan
    if target == "out.zarr" and hole == np.s_[2:, :, 1]:  # a store holds a shorter channel as such
        fs.save(hyperstack(values), tmp_path / target, dtype="uint16")
        return np.testing.assert_array_equal(fs.open_archive(tmp_path / target).cells.transpose(*DIMS), values)
    with pytest.raises(fs.StoreError, match="NaN"):
        fs.save(hyperstack(values), tmp_path / target, dtype="uint16")
    assert not (tmp_path / target).is_file()
    assert not (tmp_path / target / "zarr.json").exists()


def test_a_ragged_archive_of_integers_still_knows_its_padding(tmp_path):
    for name, captures in (("a/1", 4), ("b/2", 2)):
        write_movie(tmp_path / f"in/{name}.tif", pixels(captures, 5, 6))
    means = fs.average(fs.open_archive(tmp_path / "in").raw, 2)
    fs.save(means, tmp_path / "out.zarr", dtype="uint8")
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "out.zarr")["average"], np.rint(means))
    assert xr.open_zarr(tmp_path / "out.zarr")["average"].dtype == "uint8"


@pytest.mark.parametrize("target", ["faint.tif", "faint.zarr"])
def test_an_image_is_not_rounded_to_nothing_but_a_dark_frame_in_it_may_be(tmp_path, target):
    faint = np.random.default_rng(0).uniform(0, 0.4, (3, 16, 16)).astype("f4")
    with pytest.raises(fs.FmdscaleError, match="as uint8 all would be 0"):
        fs.save(faint, tmp_path / target, dtype="uint8")
    fs.save(faint * [[[100]], [[1]], [[100]]], tmp_path / f"lit-{target}", dtype="uint8")
