"""The notebooks' cells run in this process, which has the kernels compiled. One also runs in a real Jupyter kernel."""

from pathlib import Path
from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import tifffile
from nbclient import NotebookClient

import fmdscale as fs
from fmdscale.ops.methods import ready_methods

FOLDER = Path(__file__).parents[1] / "notebooks"


def read(number):
    (path,) = FOLDER.glob(f"{number}-*.ipynb")
    return nbformat.read(path, as_version=4)


@pytest.fixture(autouse=True)
def defaults(tmp_path, monkeypatch):
    """Whatever the developer has set, no test goes to their data, bucket or cluster."""
    for name in ("SOURCE", "BUCKET", "SCHEDULER"):
        monkeypatch.delenv(f"FMDSCALE_{name}", raising=False)
    monkeypatch.setenv("FMDSCALE_MINUTES", "0.01")
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    """Gives the notebook's variables."""
    matplotlib.use("agg")
    variables = {}

    def run_cells(number):
        for cell in read(number).cells:
            if cell.cell_type == "code":
                exec(compile(cell.source.replace("%matplotlib inline", ""), f"notebook {number}", "exec"), variables)
        return SimpleNamespace(**variables)

    yield run_cells
    plt.close("all")
    for name in ("client", "cluster"):  # after a failure, they would take over other tests' work
        if name in variables:
            variables[name].close()


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    """Sparse and ragged, as real folders are: the grid's first cell is empty."""
    for name, captures in (("Confocal/b/1", 3), ("Confocal/b/2", 6), ("Widefield/a/1", 4)):
        path = tmp_path / "files" / f"{name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        raw = fs.simulate("nuclei", captures=captures, shape=(64, 64), gain=5, seed=captures, dtype="uint16")["raw"]
        tifffile.imwrite(path, raw.values[0, 0, 0], imagej=True, metadata={"axes": "TYX"})
    monkeypatch.setenv("FMDSCALE_SOURCE", str(tmp_path / "files"))


def test_notebooks_are_valid_and_stored_without_outputs():
    assert len(list(FOLDER.glob("*.ipynb"))) == 5
    for notebook in map(read, range(1, 6)):
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_first_look_finds_the_simulated_bleaching(run):
    notebook = run(1)
    assert list(notebook.table["bleaching"]) == pytest.approx([1 - 0.98**7] * 4, abs=0.03)
    assert "nuclei" in Path("results/report.html").read_text(encoding="utf-8")


def test_the_noise_notebook_shows_what_its_text_says(run):
    notebook = run(2)
    assert notebook.gains["auto"] == pytest.approx(3, rel=0.05)
    assert notebook.gains["foi"] < 2
    assert float(notebook.stabilised.var("capture", ddof=1).mean()) == pytest.approx(1, abs=0.15)
    assert notebook.restored["algebraic"] < 1.85
    assert notebook.restored["exact"] == pytest.approx(2, abs=0.01)


def test_in_jupyter_each_plot_is_shown_once():
    done = NotebookClient(read(2), resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in done.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3


def test_every_denoiser_compared_beats_the_raw_frame(run):
    notebook = run(3)
    psnr, gain = notebook.scores["psnr"], notebook.movie_scores.set_index("method")["least_gain"]
    assert min(gain["bm4d"], gain["fmdnet"]) > gain["average"] > 0
    assert list(psnr.index) == ["raw", *ready_methods()]
    assert (psnr.drop("raw") > psnr["raw"] + 2).all()


def test_training_leaves_weights_that_denoise(run):
    pytest.importorskip("torch")
    scores = run(4).scores
    assert scores["fmdnet, tuned"] > scores["raw"] + 2


def test_the_cluster_writes_what_one_process_computes_and_resumes(run):
    notebook = run(5)
    assert (notebook.first_run.written, notebook.second_run.written, notebook.second_run.kept) == (6, 0, 6)
    np.testing.assert_array_equal(notebook.clean, fs.denoise(fs.open_archive("results/bucket/raw.zarr")["raw"]))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_notebook_works_on_the_users_own_files(run, own_files, number):
    np.testing.assert_array_equal(run(number).stack, tifffile.imread("files/Confocal/b/2.tif"))


def test_the_users_own_files_go_to_the_bucket_that_they_name(run, own_files, tmp_path, monkeypatch):
    monkeypatch.setenv("FMDSCALE_BUCKET", (tmp_path / "bucket").as_uri())
    assert run(5).first_run.written == 3
    assert int(fs.open_archive(tmp_path / "bucket/clean.zarr")["denoised"].count()) == 13 * 64 * 64


def test_training_holds_out_the_last_of_the_users_own_fields(run, own_files):
    pytest.importorskip("torch")
    np.testing.assert_array_equal(run(4).stack, tifffile.imread("files/Confocal/b/2.tif"))
