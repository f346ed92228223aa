"""Memory and work follow the data that exists: not the grid of labels, and not the number of variables."""

import re
import subprocess
import sys
import tracemalloc

import dask.array as da
import pytest
import xarray as xr
import zarr

import fmdscale as fs
from tests.exports.conftest import _blocks_of
from tests.guarantees.recordings import numbers_of, record


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


COMMANDS = """
from fmdscale.cli import main
for command in ("info exp", "ingest exp raw.zarr", "average raw.zarr mean.zarr -n 1", "export exp mirror"):
    main(command.split())
print(open("/proc/self/status").read())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_memory_does_not_follow_a_grid_of_labels_that_is_mostly_empty(source):
    """One number for each cell of this grid would take 216 MB, and each stack has ten."""
    for i in range(300):
        record(source / f"day{i}/mouse{i}/cell{i + 1}.tif", (i, i + 1))
    ran = subprocess.run([sys.executable, "-c", COMMANDS], cwd=source.parent, capture_output=True, text=True)
    assert ran.returncode == 0 and ran.stderr.count("wrote 300 blocks") == 3, ran.stderr
    assert numbers_of(zarr.open_array(source.parent / "mean.zarr/average")[0, 0, 0]) == (0, 1)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", ran.stdout)[1]) < 500_000


@pytest.mark.places("disk")
@pytest.mark.kinds("result", "tiff", "ome-zarr")
def test_memory_follows_the_block(target):
    movie = xr.DataArray(da.ones((96, 256, 256), chunks=(4, -1, -1), dtype="float32"), dims=("capture", "y", "x"))
    with target.place.restored():
        target.save(movie[:1])  # so that no import is counted
    with _blocks_of(4):
        assert peak_bytes(lambda: target.save(movie + 1)) < movie.nbytes / 3


@pytest.mark.places("disk")
@pytest.mark.kinds("result")
def test_an_image_that_is_derived_from_another_does_not_compute_it_again(target, source, monkeypatch):
    monkeypatch.setattr("fmdscale.cluster.submission._SMALLEST_BATCH", 2)
    for fov in range(6):
        record(source / f"cell{fov}.tif", (fov, fov + 1))
    raw, calls = fs.open_archive(source).raw, []
    first = raw.copy(data=raw.data.map_blocks(lambda block: calls.append(1) or block, meta=raw.data._meta))
    target.save(xr.Dataset({"first": first, "residual": raw - first}))
    assert len(calls) == 6
