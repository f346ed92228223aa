"""Nothing is silently wrong: an earlier result is kept only if it is whole, and its inputs and code are the same."""

import importlib
import sys

import dask.array as da
import pytest
import xarray as xr
import zarr

import fmdscale as fs
from tests.guarantees.recordings import LONG_AGO, frames, record
from tests.guarantees.targets import KINDS
from tests.services import web_server

SAVED = [kind for kind in KINDS if kind != "archive"]
DIMS = ("capture", "y", "x")


def assert_refused_or_saved_anew(target, result, numbers):
    try:
        target.save(result.rename("average"))
    except fs.StoreError as refusal:
        assert "overwrite" in str(refusal)
        target.save(result.rename("average"), overwrite=True)
    assert numbers in target.stacks()


@pytest.mark.kinds(*SAVED)
@pytest.mark.parametrize(
    "read",
    [
        lambda path: xr.open_zarr(path, consolidated=False).v,
        lambda path: xr.DataArray(da.from_zarr(str(path / "v")), dims=DIMS),
    ],
    ids=["xarray", "dask"],
)
def test_a_foreign_store_that_was_rewritten_is_read_again(target, tmp_path, read):
    xr.Dataset({"v": (DIMS, frames((1, 2)))}).to_zarr(tmp_path / "own.zarr", consolidated=False)
    target.save(fs.average(read(tmp_path / "own.zarr"), 1))
    zarr.open_array(tmp_path / "own.zarr/v")[:] = frames((3, 4))
    assert_refused_or_saved_anew(target, fs.average(read(tmp_path / "own.zarr"), 1), (3, 4))


@pytest.mark.kinds(*SAVED)
@pytest.mark.parametrize(
    "code",
    [
        "def correct(pixels): return pixels + {}",
        "STEP = {}\ndef shift(pixels): return pixels + STEP\ndef correct(pixels): return shift(pixels)",
    ],
    ids=["itself", "a constant of its helper"],
)
def test_a_function_that_was_edited_is_run_again(target, source, tmp_path, monkeypatch, code):
    def corrected(step):
        (tmp_path / "lab_code.py").write_text(code.format(step * frames([1]).min()))
        importlib.invalidate_caches()
        sys.modules.pop("lab_code", None)
        correct, raw = importlib.import_module("lab_code").correct, fs.open_archive(source).raw
        return xr.apply_ufunc(correct, raw, dask="parallelized", output_dtypes=["float32"]).rename("average")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    record(source / "cells.tif", (1, 2))
    target.save(corrected(1))
    assert_refused_or_saved_anew(target, corrected(2), (3, 4))


@pytest.mark.parametrize("left_out", [(), ("Last-Modified",)], ids=["with a time", "without"])
@pytest.mark.kinds("archive", "result", "ome-tiff", "mirror")
def test_a_web_file_that_has_changed_is_read_again(target, source, left_out):
    pytest.importorskip("aiohttp")
    record(source / "cells.tif", (1, 2))
    with web_server(source) as server:
        server.left_out.update(left_out)
        target.run(url := f"{server.root}/cells.tif")
        record(source / "cells.tif", (3, 4), LONG_AGO + 9)
        try:
            target.run(url)
        except fs.StoreError:
            target.run(url, overwrite=True)
    assert (3, 4) in target.stacks()


def test_a_pixel_file_that_was_deleted_is_written_again(target, source, movies):
    target.run(source)
    target.place.delete(min(target.pixel_files()))
    assert target.run(source).written
    assert target.stacks() == sorted(movies.values())


@pytest.mark.parametrize("share", [0, 0.8])
def test_a_truncated_pixel_file_does_not_count_as_finished(target, source, movies, share):
    target.run(source)
    name, content = min(target.pixel_files().items())
    target.place.put(name, content[: int(share * len(content))])
    try:
        target.run(source)
    except fs.StoreError as refusal:  # it may be the user's edit
        assert "--overwrite" in str(refusal)
        target.run(source, overwrite=True)
    assert target.stacks() == sorted(movies.values())
