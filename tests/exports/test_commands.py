import subprocess
import sys

import numpy as np
import pytest
import tifffile
import xarray as xr

import fmdscale as fs
from fmdscale.ops import denoising
from fmdscale.studies.self_check import checked_result
from tests.exports.samples import noisy_movie, pixels, read_record, read_tczyx, visible_files, write_movie


@pytest.mark.parametrize("target", ["out.tif", "out.ome.tif", "out.ome.zarr", "out"])
def test_checks_come_from_the_tasks_that_denoise_and_survive_a_second_run(tmp_path, small_blocks, monkeypatch, target):
    noisy_movie(tmp_path / "in/long.tif", 5)
    if "." not in target:
        noisy_movie(tmp_path / "in/short.tif", 3)
    raw = fs.open_archive(tmp_path / "in").raw
    result = checked_result(raw, "bm3d", fs.estimate_noise(raw))
    expected, denoise_frames, frames = result.compute(), denoising.denoise_frames, []

    def counting(some, *arguments):
        frames.extend(frame for frame in some if not np.isnan(frame).all())
        denoise_frames(some, *arguments)

    monkeypatch.setattr(denoising, "denoise_frames", counting)
    for _ in range(2):
        (tables,) = fs.save(result, tmp_path / target).tables.values()
        xr.testing.assert_equal(tables, expected.drop_vars("denoised"))
    assert len(frames) == raw.captures.sum()


@pytest.mark.parametrize("target", ["out.tif", "out.ome.tif", "out.ome.zarr"])
def test_denoise_records_its_recipe_and_noise_model_also_through_an_archive(tmp_path, cli, target):
    frames = noisy_movie(tmp_path / "in.tif")
    assert "Every stack kept its mean" in cli("denoise", tmp_path / "in.tif", tmp_path / target, "--noise", "3,0").err
    cli("denoise", tmp_path / "in.tif", tmp_path / "clean.zarr", "--noise", "3,0")
    cli("export", tmp_path / "clean.zarr", tmp_path / f"exported-{target}")
    for path in (tmp_path / target, tmp_path / f"exported-{target}"):
        np.testing.assert_array_equal(read_tczyx(path)[:, 0, 0], fs.denoise(frames, noise=(3, 0)), strict=True)
        record = read_record(path)
        assert record["images"][0]["recipe"][-1]["method"] == "fmdnet"
        assert record["blocks"][0]["tables"]["a"]["values"] == 3


def test_average_rounds_on_request_and_counts_what_it_clips(tmp_path, cli):
    frames = write_movie(tmp_path / "in.tif", 4 * pixels(3, 20, 20))
    means = np.rint(frames.mean(axis=0))
    assert (
        f"clipped {(means > 255).sum()} pixels"
        in cli("average", tmp_path / "in.tif", tmp_path / "out.tif", "--dtype", "uint8").err
    )
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), means.clip(0, 255))


def test_export_says_which_images_it_leaves_out(tmp_path, cli):
    raw = xr.DataArray(pixels(3, 5, 6), dims=("capture", "y", "x"))
    fs.save(xr.Dataset({"raw": raw, "reference": raw[1]}), tmp_path / "in.zarr")
    assert "--variable reference" in cli("export", tmp_path / "in.zarr", tmp_path / "raw.tif").err
    cli("export", tmp_path / "in.zarr", tmp_path / "truth.tif", "--variable", "reference")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "raw.tif"), raw.values, strict=True)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "truth.tif"), raw[1])
    assert "It has: raw, reference" in cli("export", tmp_path / "in.zarr", tmp_path / "x.tif", "--variable", "x").error


def test_a_dry_run_counts_what_is_left_and_writes_nothing(tmp_path, cli):
    for n in (1, 2, 3):
        write_movie(tmp_path / f"in/{n}.tif", pixels(2, 5, 6))
    cli("export", tmp_path / "in", tmp_path / "out", "--select", "fov=1")
    to_do, finished, memory = cli("export", tmp_path / "in", tmp_path / "out", "--dry-run").out.splitlines()
    assert (to_do, finished) == ("To do: 2 stacks in 2 tasks, 240 B before compression.", "Finished already: 1 block.")
    assert memory.startswith("Memory for each worker")
    assert visible_files(tmp_path / "out") == ["1.tif"]


def test_ingest_offers_no_rounding(cli):
    assert ["--dtype" in cli(command, "--help").out for command in ("export", "ingest")] == [True, False]


def test_writing_one_tiff_imports_nothing_heavy(tmp_path):
    write_movie(tmp_path / "in.tif", pixels(2, 5, 6))
    script = "import sys; from fmdscale.cli import main; main(['export', 'in.tif', 'out.tif']); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not {"zarr", "distributed", "matplotlib", "torch", "scipy.ndimage"} & set(run.stdout.split())
