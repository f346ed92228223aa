"""A sparse table behaves as numpy's dense one does, and a sparse grid of labels costs only its stacks."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale import grids
from tests.exports.samples import noisy_movie, visible_files

SIZES = {"sample": 5, "fov": 6, "capture": 4}
PICKS = st.fixed_dictionaries(
    {},
    optional={
        dim: st.integers(-size, size - 1) | st.slices(size) | st.lists(st.integers(0, size - 1), min_size=1, max_size=4)
        for dim, size in SIZES.items()
    },
)


@pytest.fixture(scope="module")
def always_sparse():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grids, "_ALWAYS_DENSE", 1)
        patch.setattr(grids, "_MOST_BLANKS_PER_VALUE", 1)
        yield


def tables(seed, dtype):
    rng = np.random.default_rng(seed)
    cells, rows = rng.integers(0, (6, 5), (7, 2)), rng.integers(1, 9, (7, 4)).astype(dtype)
    dense = grids.blank(list(SIZES.values()), dtype)
    for (fov, sample), row in zip(cells, rows, strict=True):
        dense[sample, fov] = row
    return grids.on_grid(SIZES, ["fov", "sample"], cells, rows), xr.Variable(list(SIZES), dense), cells


@given(st.integers(0, 99), st.sampled_from(["i8", "f8", "U1"]), PICKS, st.permutations(list(SIZES)))
def test_indexing_and_transposing_agree_with_numpy(always_sparse, seed, dtype, picks, order):
    sparse, dense, cells = tables(seed, dtype)
    assert grids.is_sparse(sparse)
    np.testing.assert_array_equal(sparse.transpose(*order).isel(picks), dense.transpose(*order).isel(picks))
    np.testing.assert_array_equal(grids.cells_of(sparse, ["fov", "sample"]), np.unique(cells, axis=0))
    for table in (sparse, dense):
        np.testing.assert_array_equal(
            grids.rows_of(table, ["fov", "sample"], cells), dense.values[cells[:, 1], cells[:, 0]]
        )
    larger = dict.fromkeys(SIZES, 7)
    np.testing.assert_array_equal(grids.grown(sparse, larger)[:5, :6, :4], dense)


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: t // 2 * (t >= 4) + 1,
        lambda t: (t + 1).sum(),
        lambda t: (t > 0).astype(int).max("fov"),
        lambda t: t - t.mean("sample"),
        lambda t: xr.Variable((), [t.equals(t.copy()), t.equals(t + 1)].count(True)),
    ],
)
def test_arithmetic_agrees_with_numpy(always_sparse, compute):
    sparse, dense, _ = tables(0, "i8")
    np.testing.assert_array_equal(compute(sparse), compute(dense))


def test_no_command_fills_in_a_sparse_grid(always_sparse, tmp_path, cli, monkeypatch):
    movies = [noisy_movie(tmp_path / f"in/day{i}/mouse{i}/cell{i + 1}.tif", 2, i) for i in range(3)]
    monkeypatch.setattr(grids, "_LARGEST_DENSE", 26)
    monkeypatch.setattr("fmdscale.saving.collect._LARGEST_FILLED_IN", 26)
    monkeypatch.setattr("fmdscale.io.archive.view._LARGEST_SPARSE_TABLE", 27)
    source, archive, result = (tmp_path / name for name in ("in", "raw.zarr", "clean.zarr"))
    assert "3 stacks" in cli("info", source).out
    assert cli("ingest", source, archive).error is None
    assert "wrote 1 block" in cli("denoise", archive, result, "--select", "sample=mouse1").err
    assert "wrote 2 blocks, and kept 1" in cli("denoise", archive, result).err
    assert cli("average", archive, tmp_path / "means").error is None and len(visible_files(tmp_path / "means")) == 3
    assert "in/day2/mouse2/cell3.tif" in cli("noise", archive, "--csv").out

    one = fs.open_archive(result).sel(modality="day2", sample="mouse2", fov=3)
    np.testing.assert_allclose(one.denoised, fs.denoise(movies[2]), atol=1e-3)
    assert one.a.item() == pytest.approx(fs.estimate_noise(movies[2]).a.item())
    plain = xr.open_zarr(archive).sel(modality="day1", sample="mouse1")
    assert plain.captures.values.tolist() == [0, 2, 0] and plain.source.values[1] == "in/day1/mouse1/cell2.tif"
    np.testing.assert_array_equal(plain.raw[1], movies[1])
    with pytest.raises(fs.InputError, match="too large to fill in"):
        fs.open_archive(archive).source.to_numpy()


def test_long_stacks_on_a_vast_empty_grid_are_refused_at_once(always_sparse, tmp_path, cli, monkeypatch):
    for i in range(3):
        noisy_movie(tmp_path / f"in/day{i}/mouse{i}/cell{i + 1}.tif", 4, i)
    monkeypatch.setattr("fmdscale.schema._BLOCK_FRAMES", 2)
    monkeypatch.setattr("fmdscale.ops.rereading._MOST_SPARSE_BLOCKS", 50)
    command = "average", tmp_path / "in", tmp_path / "means.zarr"
    assert "--select" in cli(*command).error
    assert "wrote 1 block" in cli(*command, "--select", "modality=day1").err
