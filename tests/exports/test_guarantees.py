"""Nothing is lost, nothing unfinished looks complete, and a job resumes wherever it runs."""

import tracemalloc
import uuid

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import tifffile
import xarray as xr

import fmdscale as fs
from fmdscale.saving.files import single_file
from tests.exports.samples import pixels, read_tczyx, screen, visible_files, write_frames, write_movie

TARGETS = ["out.tif", "out.ome.tif", "out.ome.zarr", "out"]


def movie_in(path):
    return read_tczyx(path if path.suffix else path / "image.tif")[:, 0, 0]


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_job_is_kept_and_another_needs_overwrite(tmp_path, target):
    first, second, path = pixels(3, 5, 6), pixels(2, 5, 6, seed=1), tmp_path / target
    fs.save(first, path)
    again = fs.save(first, path)
    assert (again.written, again.kept) == (0, 1)
    for other in ({"result": second}, {"result": first, "dtype": "uint8"}):
        with pytest.raises(fs.StoreError, match="another job"):
            fs.save(target=path, **other)
    np.testing.assert_array_equal(movie_in(path), first)
    fs.save(second, path, overwrite=True)
    np.testing.assert_array_equal(movie_in(path), second)
    assert [found.name for found in tmp_path.iterdir()] == [target]


@pytest.mark.parametrize("target", TARGETS)
def test_a_folder_that_is_not_ours_is_never_overwritten(tmp_path, target):
    (tmp_path / target).mkdir()
    (tmp_path / target / "thesis.txt").write_text("mine")
    with pytest.raises(fs.StoreError, match="never overwritten"):
        fs.save(pixels(5, 6), tmp_path / target, overwrite=True)
    assert [path.name for path in (tmp_path / target).iterdir()] == ["thesis.txt"]


def test_files_that_a_user_adds_to_our_folder_are_left_alone(tmp_path):
    out = tmp_path / "out"
    fs.save(screen(("A", "B")), out)
    (out / "D.tif").write_text("mine")
    fs.save(screen(("A", "C")), out, overwrite=True)
    assert visible_files(out) == ["A.tif", "C.tif", "D.tif"]
    with pytest.raises(fs.StoreError, match=r"D\.tif exists"):
        fs.save(screen(("A", "D")), out, overwrite=True)
    assert (out / "D.tif").read_text() == "mine"


@pytest.mark.parametrize("target", ["in/a.tif", "in", "."])
def test_the_source_is_never_overwritten(tmp_path, target):
    frames = write_movie(tmp_path / "in/a.tif", pixels(2, 5, 6))
    with pytest.raises(fs.StoreError, match="Inputs are never written to"):
        fs.save(fs.open_archive(tmp_path / "in").raw * 2, tmp_path / target, overwrite=True)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "in/a.tif"), frames)


@pytest.mark.parametrize("target", ["out.tif", "out.ome.tif"])
@pytest.mark.parametrize("share", [0, 0.8])
def test_a_truncated_file_does_not_count_as_finished(tmp_path, target, share):
    path = tmp_path / target
    fs.save(pixels(2, 90, 90), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(fs.StoreError, match="overwrite it"):
        fs.save(pixels(2, 90, 90), path)


def test_a_folder_follows_its_source_and_mends_its_files(tmp_path, cli):
    source, out = tmp_path / "in", tmp_path / "out"
    movies = {f"{n}.tif": write_movie(source / f"{n}.tif", pixels(2, 5, 6, seed=n)) for n in range(1, 5)}
    assert cli("export", source, out, "--select", "fov=1").error is None
    assert "wrote 3 blocks, and kept 1" in cli("export", source, out).err
    movies |= {f"{n}.tif": write_movie(source / f"{n}.tif", pixels(2, 5, 6, seed=9)) for n in (2, 5)}
    (out / "3.tif").unlink()
    (out / "4.tif").write_bytes(b"II")
    error = cli("export", source, out).error
    assert "fov=2" in error and "--replace" in error and error.count("fov=") == 1
    np.testing.assert_array_equal(tifffile.imread(out / "2.tif"), pixels(2, 5, 6, seed=2))
    assert "wrote 1 block, and kept 4" in cli("export", source, out, "--replace").err
    for name, frames in movies.items():
        np.testing.assert_array_equal(tifffile.imread(out / name), frames)


def test_a_folder_with_half_a_stack_says_so_until_that_is_finished_or_skipped(tmp_path, small_blocks, cli):
    source, out = tmp_path / "in", tmp_path / "out"
    for sample in ("s0", "s1"):
        write_frames(source / sample / "1", pixels(4, 30, 30, dtype="uint8"))
    content = (source / "s1/1/t10.png").read_bytes()
    (source / "s1/1/t10.png").write_bytes(content[:200] + bytes(50) + content[250:])
    assert "t10.png" in cli("export", source, out).error
    assert cli("export", source, out, "--select", "sample=s0").error is None
    assert {"UNFINISHED.txt", "s1/1/t8.tif"} <= set(visible_files(out))
    assert "lacks the stacks that failed: 1" in cli("export", source, out, "--skip-failed").error
    assert visible_files(out) == sorted(f"s0/1/t{number}.tif" for number in range(8, 12))


def test_a_worker_that_cannot_see_the_target_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(single_file.SingleFile, "claim", lambda *_: True)  # as if the client's disk were another
    with pytest.raises(fs.ClusterError, match="shared disk"):
        fs.save(pixels(5, 6), tmp_path / "out.tif")


@pytest.mark.parametrize("target", ["out.tif", "out.ome.zarr"])
def test_another_selection_does_not_replace_the_first(tmp_path, cli, target):
    first, _ = (write_movie(tmp_path / f"in/{n}.tif", pixels(2, 5, 6, seed=n)) for n in (1, 2))
    assert cli("export", tmp_path / "in", tmp_path / target, "--select", "fov=1").error is None
    assert "--overwrite" in cli("export", tmp_path / "in", tmp_path / target, "--select", "fov=2").error
    np.testing.assert_array_equal(movie_in(tmp_path / target), first)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_may_be_a_url(tmp_path, small_blocks, target):
    values, memory, bucket = pixels(5, 5, 6), fsspec.filesystem("memory"), uuid.uuid4().hex
    assert [fs.save(values, f"memory://{bucket}/{target}").written for _ in range(2)] == [3, 0]
    memory.get(f"/{bucket}/", str(tmp_path), recursive=True)
    memory.rm(f"/{bucket}", recursive=True)
    np.testing.assert_array_equal(movie_in(tmp_path / target), values)


def test_a_cluster_writes_what_threads_do(tmp_path, small_blocks):
    from distributed import Client

    values = pixels(5, 5, 6)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with Client(n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **loopback):
        for target in TARGETS:
            fs.save(values, tmp_path / target)
    for target in TARGETS:
        np.testing.assert_array_equal(movie_in(tmp_path / target), values)


@pytest.mark.parametrize("target", ["out.tif", "out.ome.zarr"])
def test_memory_follows_the_block(tmp_path, blocks_of, target):
    movie = xr.DataArray(da.ones((96, 256, 256), chunks=(4, -1, -1), dtype="float32"), dims=("capture", "y", "x"))
    fs.save(movie[:1], tmp_path / f"first-{target}")  # so that no import is counted
    with blocks_of(4), dask.config.set(num_workers=1):
        tracemalloc.start()
        fs.save(movie.copy(data=movie.data + 1), tmp_path / target)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < movie.nbytes / 3
