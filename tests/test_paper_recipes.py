"""The papers' recipes run as they stand, on a little data."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from skimage import data as photographs
from skimage.io import imsave

import fmdscale as fs

RECIPES = Path(__file__).parents[1] / "recipes/papers"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)

    def run(name, table, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--output", str(tmp_path)])
        runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")
        return pd.read_csv(tmp_path / f"{table}.csv")

    return run


@pytest.fixture(scope="module")
def like_fmd(tmp_path_factory):
    archive = fs.simulate(["filaments", "membranes", "mitochondria", "nuclei"], fovs=2, captures=4, shape=(64, 64))[
        ["raw", "reference"]
    ]
    labels = {"modality": ["Confocal"], "sample": ["BPAE_G", "FISH", "BPAE_R", "BPAE_B"], "fov": [2, 19]}
    fs.save(archive.assign_coords(labels), path := tmp_path_factory.mktemp("fmd") / "fmd.zarr")
    return path


def test_table_1_is_matched_for_the_scanning_microscopes(recipe, data):
    table = recipe("fmd_table1", "fmd-table1", data / "fmd/test_mix").query("modality != 'WideField'")
    assert len(table) == 9 and table.ratio.between(0.8, 1.2).all() and (table.b < 0).all()


def test_the_gain_falls_with_the_captures_averaged(recipe, data):
    table = recipe("fmd_figure4", "fmd-figure4", data / "fmd/Confocal_BPAE_B").query("S <= 16")
    assert len(table) == 5 and table["a * S over a at 1"].between(0.9, 1.1).all()


def test_the_other_tables_and_figures_are_made(recipe, like_fmd, tmp_path):
    table = recipe("fmd_table2", "fmd-table2-auto", like_fmd, "--methods", "raw", "bm3d", "--levels", 1).set_index(
        "method"
    )
    assert table.psnr["bm3d"] > table.psnr["raw"] and table["paper's psnr"].tolist() == [27.22, 32.71]
    assert recipe("fmd_figure3", "fmd-figure3", like_fmd)[["y", "x"]].max().max() < 0.5
    assert recipe("fmd_table4", "fmd-table4", like_fmd, "--methods", "nlm").iloc[1:, 0].tolist() == ["raw", "nlm"]
    assert {"fmd-figure3", "fmd-figure6", "fmd-figure7", "quality-against-time"} == {
        file.stem for file in tmp_path.glob("*.png")
    }


def test_pogains_likelihood_beats_its_cumulants(recipe, tmp_path):
    (tmp_path / "photographs").mkdir()
    imsave(tmp_path / "photographs/cat.png", photographs.chelsea()[60:220, 120:280])
    table = recipe("pogain", "pogain", tmp_path / "photographs", "--grid", 2, 2).set_index("method")
    assert (table.failed == 0).all() and (
        table.loc["likelihood", ["gain", "variance"]] < table.loc["cumulant", ["gain", "variance"]] / 2
    ).all()


def test_the_sweep_trains_four_networks_as_cluster_tasks(recipe, like_fmd, tmp_path):
    pytest.importorskip("torch")
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", resources={"GPU": 1}
    ) as cluster:
        options = "--scheduler", cluster.scheduler_address, "--rates", 1e-4, "--steps", 1, "--batch", 1
        table = recipe("fmd_table3", "fmd-table3", like_fmd, *options)
    assert (
        table.iloc[:, 0].tolist() == ["dncnn", "dncnn-direct", "n2n", "n2n-bn"] and np.isfinite(table.iloc[:, 1]).all()
    )
    assert (tmp_path / "fmd-figure5.png").exists()
