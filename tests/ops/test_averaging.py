import imagecodecs
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale import schema


def plain_average(frames, n, mode):
    count = len(frames)
    if mode == "bin":
        return frames[: count // n * n].reshape(-1, n, *frames.shape[1:]).mean(axis=1)
    starts = np.arange(count) if mode == "circular" else np.clip(np.arange(count) - n // 2, 0, count - n)
    return np.array([np.roll(frames, -start, axis=0)[:n].mean(axis=0) for start in starts])


@given(
    st.data(),
    st.integers(1, 12),
    st.integers(0, 5),
    st.sampled_from(["centered", "circular", "bin"]),
    st.integers(1, 14),
)
def test_averages_of_ragged_stacks_in_any_blocks_match_numpy(data, count, padding, mode, block):
    n = data.draw(st.integers(1, count))
    frames = np.random.default_rng(count).integers(0, 4096, (count, 3, 5)).astype(float)
    images = xr.DataArray(frames, dims=("capture", "y", "x")).pad(capture=(0, padding))
    expected = plain_average(frames, n, mode).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "_BLOCK_PIXELS", 15 * block)
        for given_images in (images, images.chunk(capture=block)):
            means = fs.average(given_images, n, mode).values
            np.testing.assert_array_equal(means[: len(expected)], expected)
            assert np.isnan(means[len(expected) :]).all()
            if count + padding > 1:
                np.testing.assert_array_equal(fs.ground_truth(given_images), frames.mean(axis=0).astype(np.float32))


def test_binning_lengthens_the_frame_interval():
    images = xr.DataArray(np.ones((6, 2, 2)), {"frame_interval": 0.5}, ("capture", "y", "x"))
    assert [float(fs.average(images, 3, mode).frame_interval) for mode in ("bin", "centered")] == [1.5, 0.5]


def test_a_nan_pixel_stays_in_its_own_frame():
    frames = np.arange(4.0)[:, None, None] * np.ones((4, 2, 2))
    frames[1, 0, 0] = np.nan
    np.testing.assert_array_equal(fs.average(frames, 3)[:, 0, 0], [1, np.nan, 2.5, 2.5])
    assert fs.ground_truth(frames)[0, 0] == pytest.approx(5 / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fs.average(np.ones((3, 4, 4)), 4), "at least 4 captures, but the data has 3"),
        (lambda: fs.average(np.ones((3, 4, 4)), 1.5), "whole number"),
        (lambda: fs.average(np.ones((3, 4, 4)), 2, "rolling"), "centered, circular, bin"),
        (lambda: fs.ground_truth(np.ones((4, 4))), "at least 2 captures"),
        (lambda: fs.drift(xr.DataArray(np.ones((3, 4, 4)), dims=("z", "y", "x"))), "--axes TYX"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(fs.InputError, match=message):
        call()


def test_the_data_sets_own_averages_and_ground_truth_are_matched(data):
    folder = data / "fmd/Confocal_BPAE_B"
    archive = fs.open_archive(folder).squeeze().compute()
    assert abs(fs.ground_truth(archive.raw) - archive.reference).max() <= 0.5
    means, files = fs.average(archive.raw.sel(fov=1), 16, "circular").values, sorted((folder / "avg16/1").iterdir())
    assert [abs(means[int(file.stem[-2:])] - imagecodecs.imread(file)).max() <= 0.5 for file in files] == [True] * 3
