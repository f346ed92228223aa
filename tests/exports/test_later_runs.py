"""Later runs on TIFF files and folders. What holds for every target is in tests/guarantees."""

import numpy as np
import pytest
import tifffile

import fmdscale as fs
from fmdscale.saving.files import single_file
from tests.exports.samples import pixels, read_tczyx, visible_files, write_frames, write_movie


def movie_in(path):
    return read_tczyx(path if path.suffix else path / "image.tif")[:, 0, 0]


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
    monkeypatch.setattr("fmdscale.saving.files.sink.current_worker", object)
    with pytest.raises(fs.ClusterError, match="shared disk"):
        fs.save(pixels(5, 6), tmp_path / "out.tif")


@pytest.mark.parametrize("target", ["out.tif", "out.ome.zarr"])
def test_another_selection_does_not_replace_the_first(tmp_path, cli, target):
    first, _ = (write_movie(tmp_path / f"in/{n}.tif", pixels(2, 5, 6, seed=n)) for n in (1, 2))
    assert cli("export", tmp_path / "in", tmp_path / target, "--select", "fov=1").error is None
    assert "--overwrite" in cli("export", tmp_path / "in", tmp_path / target, "--select", "fov=2").error
    np.testing.assert_array_equal(movie_in(tmp_path / target), first)
