"""Which arrays are the same stacks, and what the engine makes of that."""

import os
import shutil

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale.lineage import lineage_of
from fmdscale.saving import engine
from tests.store.samples import FRAME, NOISE, Camera, assert_holds, frames, plain, shards, versions, write_stack

LENGTHS = {("B", 1): 4, ("B", 2): 3, ("C", 1): 2, ("C", 3): 4}
REARRANGEMENTS = st.lists(
    st.builds(lambda at: ("isel", {"fov": at}), st.lists(st.integers(-1, 0), min_size=1, max_size=3))
    | st.builds(lambda at: ("isel", {"sample": at}), st.sampled_from([0, -1, slice(None, None, -1), [0]]))
    | st.builds(lambda dim, n: ("chunk", {dim: n}), st.sampled_from(["fov", "capture", "y"]), st.integers(2, 9))
    | st.builds(lambda dim: ("transpose", dim), st.sampled_from(["fov", "capture", "x"])),
    max_size=4,
)


def rearranged(array, steps):
    for method, how in steps:
        if method == "transpose":
            array = array.transpose(how, ...)
        else:
            array = getattr(array, method)({dim: value for dim, value in how.items() if dim in array.dims})
    return array


@given(REARRANGEMENTS)
def test_whole_stacks_keep_their_identity_however_they_are_rearranged(steps):
    raw = Camera().images(LENGTHS)
    lineage = lineage_of(raw)
    result = rearranged(raw.assign_coords(ids=lineage.ids, lengths=lineage.captures), steps)  # xarray tracks these
    found = lineage_of(result)
    assert found.is_tracked and found.origin == "camera"
    np.testing.assert_array_equal(found.ids, result["ids"].transpose(*found.ids.dims))
    np.testing.assert_array_equal(found.captures, result["lengths"].transpose(*found.ids.dims))


@pytest.mark.parametrize(
    "change",
    [
        lambda raw: raw.isel(capture=slice(None, None, -1)),
        lambda raw: raw.isel(capture=[0, 2, 1, 3]),
        lambda raw: raw.chunk(y=4).isel(y=slice(None, None, -1)),
        lambda raw: raw.isel(x=slice(1, None)),
        lambda raw: raw.rename(y="x", x="y"),
        lambda raw: raw.transpose(..., "x", "y").rename(y="x", x="y"),
        lambda raw: raw.copy(data=raw.data.map_blocks(np.negative, name="getitem-mine")),
        lambda raw: raw.roll(capture=1),
    ],
)
def test_any_other_change_loses_it(change):
    assert not lineage_of(change(Camera().images(LENGTHS))).is_tracked


def test_python_and_the_command_add_up_their_selections_as_one_job(lab, cli):
    raw = fs.open_archive(lab.archive).raw
    assert fs.save(fs.denoise(raw.sel(sample=["C"]).chunk(capture=2)), lab.result).written == 1
    assert "wrote 1 block" in cli("denoise", lab.archive, lab.result, "--select", "sample=B,fov=1").err
    outcome = fs.save(fs.denoise(raw), lab.result)
    assert (outcome.written, outcome.kept) == (1, 2)
    xr.testing.assert_equal(fs.open_archive(lab.result).denoised, fs.denoise(raw).compute())


def test_select_takes_a_part_of_each_stack_as_the_command_does(lab, cli):
    cli("export", lab.archive, lab.result, "--select", "sample=B,capture=1-3")
    part = fs.select(fs.open_archive(lab.archive, masked=False), sample="B", capture="1-3")
    assert fs.save(part, lab.result).kept == 2
    assert_holds(fs.open_archive(lab.result).raw, {("B", fov): lab.stacks["B", fov][1:4] for fov in (1, 2)})
    assert fs.select(part.raw, fov=[2]).captures.item() == 2


def test_one_picked_stack_does_not_replace_another(lab):
    raw = fs.open_archive(lab.archive).raw.sel(sample="B")
    fs.save(fs.average(raw.sel(fov=1), 1), lab.result)
    with pytest.raises(fs.StoreError, match="--replace"):
        fs.save(fs.average(raw.sel(fov=2), 1), lab.result)
    np.testing.assert_array_equal(plain(lab.result).average[0], lab.stacks["B", 1])


@pytest.mark.parametrize("target", ["a.zarr", "a.ome.zarr"])
def test_a_chunk_of_several_blocks_is_one_task_and_resumes_by_block(tmp_path, two_frame_shards, monkeypatch, target):
    tasks, run_writes = [], engine._run_writes
    monkeypatch.setattr(
        engine, "_run_writes", lambda writes, *rest: tasks.append(len(writes)) or run_writes(writes, *rest)
    )
    movie = xr.DataArray(da.from_array(pixels := frames(0, 9), (6, *FRAME)), dims=("capture", "y", "x"), name="raw")
    assert fs.save(movie, tmp_path / target).written == 5 and sorted(tasks) == [2, 3]
    name = "raw" if target == "a.zarr" else "0"
    shards(tmp_path / target, name)[1].unlink()
    assert fs.save(movie, tmp_path / target).written == 1
    np.testing.assert_array_equal(fs.open_archive(tmp_path / target).raw.squeeze(), pixels)


def test_a_second_image_is_written_by_the_task_of_the_first(tmp_path):
    raw = (camera := Camera()).images({("B", fov): 1 for fov in range(300)})
    result = xr.Dataset({"mean": (mean := fs.average(raw, 1)), "stabilised": fs.anscombe(mean, NOISE)})
    assert fs.save(result, tmp_path / "a.zarr").written == 600
    assert list(camera.reads.values()) == [1] * 300


def test_a_touched_source_is_compared_once_and_nothing_is_written(lab, monkeypatch):
    before = versions(shards(lab.archive))
    for file in lab.files.rglob("*.png"):
        os.utime(file, (1e9, 1e9))
    assert fs.ingest(lab.files, lab.archive).kept == 3
    monkeypatch.setattr("fmdscale.saving.archive.matching._is_stored", None)
    assert fs.ingest(lab.files, lab.archive).kept == 3
    assert versions(before) == before


@pytest.mark.parametrize("target", ["result.zarr", "result.ome.zarr"])
def test_a_stack_that_gains_files_is_followed_and_one_that_loses_any_is_kept(lab, tmp_path, target):
    def run():
        fs.save(fs.average(fs.open_archive(lab.files).raw, 1), tmp_path / target)

    def stored():
        return sorted(
            np.count_nonzero(v.notnull().any(["y", "x"]))
            for v in next(iter(fs.open_archive(tmp_path / target).values()))[0]
            .stack(s=["sample", "fov"])
            .transpose("s", ...)
        )

    run()
    folder = lab.files / "Confocal_B/raw/2"
    shutil.copy(folder / "frame0000.png", folder / "frame0003.png")
    run()
    assert stored()[-3:] == [4, 4, 5]
    (folder / "frame0000.png").unlink()
    with pytest.raises(fs.StoreError, match=r"sample=B, fov=2.*\n.*--replace"):
        run()
    assert stored()[-3:] == [4, 4, 5]


def test_a_foreign_zarr_source_resumes_while_it_is_unchanged_and_a_users_function_never(lab, tmp_path):
    def saved(make, name):
        return [fs.save(make(), tmp_path / name).written for _ in range(2)]

    assert saved(lambda: fs.average(xr.open_zarr(lab.archive).raw.reset_coords(drop=True), 2), "a.ome.zarr") == [4, 0]
    calls, raw = [], fs.open_archive(lab.archive).raw[0, 0, 0]
    own = raw.copy(data=raw.data.map_blocks(lambda block: calls.append(1) or block, meta=raw.data._meta))
    assert saved(lambda: own, "b.zarr") == [1, 0] and len(calls) == 2


def test_a_replaced_stack_loses_the_tables_of_the_old_one(lab, cli):
    cli("denoise", lab.archive, lab.result)
    write_stack(lab.files, "B", 2, frames(7))
    fs.ingest(lab.files, lab.archive, replace=True)
    fs.save(fs.denoise(fs.open_archive(lab.archive).raw), lab.result)
    assert plain(lab.result).mean_shift.notnull().any("capture").values.tolist() == [[[True, False], [False, True]]]
