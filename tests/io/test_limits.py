"""A header that claims more than any recording holds is refused before anything is built from it."""

import json
import time

import numpy as np
import pytest
import tifffile
import zarr

import fmdscale as fs


def ome_zarr(path, shape):
    multiscales = [{"axes": list("tzyx"), "datasets": [{"path": "0"}]}]
    group = zarr.open_group(path, mode="w", attributes={"multiscales": multiscales})
    group.create_array("0", shape=shape, chunks=(1, 1, *shape[2:]), dtype="uint16")
    return path


@pytest.mark.parametrize("shape", [(2**24 + 1, 1, 8, 8), (10**13, 1, 4096, 4096), (10**5, 10**5, 8, 8)])
def test_an_absurd_number_of_frames_is_refused_with_the_limit(tmp_path, cli, shape):
    began = time.process_time()
    error = cli("info", ome_zarr(tmp_path / "a.zarr", shape)).error
    assert f"a.zarr claims {shape[0] * shape[1]:,} frames in one stack, and the limit is 2^24" in error
    assert time.process_time() - began < 5


def test_a_stack_at_the_limit_opens(tmp_path):
    assert fs.open_archive(ome_zarr(tmp_path / "a.zarr", (2**24, 1, 8, 8))).sizes["capture"] == 2**24


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    "description",
    [f"ImageJ=1.53\nimages={10**13}\nframes={10**13}\n", json.dumps({"shape": [10**13, 8, 8]})],
    ids=["imagej", "tifffile"],
)
def test_a_tiff_cannot_claim_more_frames_than_it_holds(tmp_path, description, compression):
    options = {"description": description, "metadata": None, "photometric": "minisblack", "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", np.ones((3, 8, 8), "uint16"), **options)
    with pytest.raises(fs.InputError, match=r"a\.tif cannot be read"):
        fs.open_archive(tmp_path / "a.tif")
