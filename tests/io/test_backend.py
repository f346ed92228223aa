"""Opening through xarray."""

import numpy as np
import pytest
import tifffile
import xarray as xr

import fmdscale as fs
from fmdscale.io.backend import Backend


@pytest.fixture
def archive(tmp_path):
    (tmp_path / "raw").mkdir()
    for fov, captures in ((1, 5), (2, 2)):
        tifffile.imwrite(tmp_path / f"raw/cell{fov}.tif", np.full((captures, 8, 9), fov, "u2"))
    fs.ingest(tmp_path / "raw", tmp_path / "a.zarr")
    return tmp_path / "a.zarr"


@pytest.mark.parametrize("chunks", [None, {}])
def test_open_dataset_gives_the_masked_view(archive, chunks):
    dataset = xr.open_dataset(archive, engine=Backend, chunks=chunks)
    np.testing.assert_array_equal(dataset.raw[0, 0, [1, 0], 1:3, 0, 0], [[2, np.nan], [1, 1]])
    assert dataset.raw.chunks == (None if chunks is None else fs.open_archive(archive).raw.chunks)
    xr.testing.assert_equal(dataset, fs.open_archive(archive))
    assert Backend().guess_can_open(archive)


def test_a_lost_shard_is_an_error_when_it_is_read(archive):
    dataset = xr.open_dataset(archive, engine=Backend, masked=False, drop_variables="files")
    assert "files" not in dataset.coords
    next(path for path in (archive / "raw/c").rglob("*") if path.is_file()).unlink()
    with pytest.raises(fs.StoreError, match="missing"):
        dataset.load()


def test_a_label_with_a_comma_can_be_selected(tmp_path, cli):
    names = ["GFP", "GFP, low=1", "low=1"]
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(
        tmp_path / "a.ome.tif",
        frames := np.arange(3 * 64, dtype="u2").reshape(3, 8, 8),
        metadata=metadata,
        photometric="minisblack",
    )
    assert (
        cli("export", tmp_path / "a.ome.tif", tmp_path / "b.tif", "--select", "channel=GFP, low=1,fov=1").error is None
    )
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "b.tif"), frames[1])


def test_xarrays_own_option_gives_the_stored_values(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2, 5, 6), "u2"))
    assert xr.open_dataset(tmp_path / "a.tif", engine="fmdscale", mask_and_scale=False).raw.dtype == "u2"
