"""A selection reads little more than its own frames."""

import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale.io.storage.local import LocalPath

VOLUMES = np.random.default_rng(0).integers(0, 2**16, (30, 4, 2, 128, 128), "u2")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrowing")
    tifffile.imwrite(folder / "a.tif", VOLUMES, imagej=True, metadata={"axes": "TZCYX"})
    fs.ingest(folder / "a.tif", folder / "a.zarr")
    return folder


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.skipif(not LocalPath("/proc/self/io").is_file(), reason="needs Linux's count of the bytes that are read")
@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
@pytest.mark.parametrize(
    "select",
    [
        lambda raw: raw.isel(capture=17),
        lambda raw: raw[0, 0, 0, 1, 1:3, 20:23],
        lambda raw: fs.select(raw, capture=[3, 25], z=1),
    ],
)
def test_a_few_frames_cost_at_most_twice_their_size(sources, name, select):
    raw = fs.open_archive(sources / name, masked=False).raw
    raw[0, 0, 0, 0, 0, 0].load()  # which imports what reading needs
    before = bytes_read()
    frames = select(raw).values
    assert frames.nbytes / 2 < bytes_read() - before < 2 * frames.nbytes


def indices(size):
    position = st.integers(-size, size - 1)
    return position | st.slices(size) | st.lists(position, min_size=1, max_size=3)


@given(st.data())
def test_any_chain_of_selections_gives_what_numpy_does(sources, draw):
    raw = fs.open_archive(sources / "a.tif", masked=False).raw.squeeze()
    expected = xr.DataArray(VOLUMES.transpose(2, 1, 0, 3, 4), dims=raw.dims)
    for _ in range(3):
        selection = {dim: draw.draw(indices(n)) for dim, n in raw.sizes.items() if n and draw.draw(st.booleans())}
        raw, expected = raw.isel(selection), expected.isel(selection)
    np.testing.assert_array_equal(raw, expected)


def test_opened_arrays_mix_with_others(sources):
    raw = fs.open_archive(sources / "a.tif").raw.isel(capture=3)
    both = xr.Dataset({"raw": raw, "more": raw + 1}).compute()
    np.testing.assert_array_equal(both.more - 1, both.raw)


def test_pixels_that_were_assigned_stay(sources):
    raw = fs.open_archive(sources / "a.tif").raw
    raw[..., 5, :, :] = -1
    assert (raw.isel(capture=5) == -1).all()
