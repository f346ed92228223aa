"""How far a method looks along capture and z, held with a method that is plain averaging."""

from dataclasses import dataclass

import dask
import numpy as np
import pytest
import tifffile
import xarray as xr

import fmdscale as fs
from fmdscale import schema
from fmdscale.kernels.denoise.base import ContextDenoiser, Denoiser
from fmdscale.ops import methods

NOISE = (0, 1e6)  # so large that no guard changes what the method gives, but for the frame's mean


@dataclass(frozen=True)
class _MeanOfAll(ContextDenoiser):
    reach = 0

    def denoise(self, tile, context):
        sums = (context.means * context.counts[:, None]).sum(0).reshape(2, 2, *context.counts.shape[1:])
        counts = context.counts.sum(0).repeat(2, 0).repeat(2, 1)
        return (tile + sums.transpose(2, 0, 3, 1).reshape(tile.shape)) / (1 + counts)


@dataclass(frozen=True)
class Mean(Denoiser):
    reach = 0
    with_context = _MeanOfAll()

    def denoise(self, tile, prepared):
        return tile


@pytest.fixture(autouse=True)
def mean_method(monkeypatch):
    maker_of = methods.maker_of
    monkeypatch.setattr(methods, "maker_of", lambda name: Mean if name == "mean" else maker_of(name))


def frames(*shape, seed=0):
    return np.random.default_rng(seed).integers(1000, 1100, (*shape, 10, 12)).astype(np.uint16)


def plain_mean(stack, reach):
    """Of ``(line, frame, y, x)``: `reach` frames on each side in the line, and one from each line beside it."""
    out = np.empty(stack.shape)
    for line, i in np.ndindex(stack.shape[:2]):
        beside = [stack[other, i] for other in (line - 1, line + 1) if 0 <= other < len(stack)]
        mean = np.mean([*stack[line, max(i - reach, 0) : i + reach + 1], *beside], axis=0)
        out[line, i] = mean - mean.mean() + stack[line, i].mean()
    return out


@pytest.mark.parametrize("neighbours", [None, 0, 1, 5, 1000])
@pytest.mark.parametrize("captures", [1, 2, 70])
def test_each_frame_takes_as_many_neighbours_as_asked_and_as_there_are(neighbours, captures):
    movie = frames(captures)
    expected = plain_mean(movie[None], min(31 if neighbours is None else neighbours, 31))[0]
    np.testing.assert_allclose(fs.denoise(movie, "mean", noise=NOISE, neighbours=neighbours), expected, atol=0.01)


@pytest.mark.parametrize(
    ("planes", "captures", "main"), [(5, 9, "capture"), (9, 3, "z"), (9, 1, "z"), (2, 3, "capture")]
)
def test_volumes_over_time_use_both_axes(planes, captures, main):
    stack = xr.DataArray(frames(planes, captures), dims=("z", "capture", "y", "x"))
    result = fs.denoise(stack.transpose("capture", "x", "z", "y"), "mean", noise=NOISE, neighbours=2)
    order = (..., main, "y", "x")
    np.testing.assert_allclose(result.transpose(*order), plain_mean(stack.transpose(*order).values, 2), atol=0.01)


@pytest.mark.parametrize("shard", [1, 7, 50])
def test_shards_files_and_chunks_change_no_bit(shard, tmp_path, monkeypatch):
    movie = fs.simulate("calcium", shape=(48, 40), captures=90, jitter=1.5, dtype="uint16").raw.values[0, 0, 0]
    options = {"noise": (3, 0), "neighbours": 9}
    whole = fs.denoise(movie, "mean", **options)
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", shard)
    (tmp_path / "files").mkdir()
    for i, part in enumerate(np.split(movie, [20, 21])):
        tifffile.imwrite(tmp_path / f"files/movie_{i}.tif", part, imagej=True, metadata={"axes": "TYX"})
    files = fs.open_archive(tmp_path / "files", pattern="movie_{capture}.tif")
    fs.save(files.raw, tmp_path / "raw.zarr")
    chunked = xr.DataArray(movie, dims=("capture", "y", "x")).chunk(capture=11, x=25)
    for images in (files.raw, fs.open_archive(tmp_path / "raw.zarr").raw, chunked):
        np.testing.assert_array_equal(fs.denoise(images, "mean", **options).squeeze(), whole)


def test_a_stack_stops_at_its_own_end_whatever_else_is_in_the_archive(tmp_path):
    stacks = [frames(captures, 6, seed=captures) for captures in (9, 2, 5)]
    for i, stack in enumerate(stacks):
        tifffile.imwrite(tmp_path / f"cell{i}.tif", stack, imagej=True, metadata={"axes": "TZYX"})
    raw = fs.open_archive(tmp_path).raw
    for images in (raw, raw.compute()):
        together = fs.denoise(images, "mean", noise=NOISE, neighbours=2).squeeze().transpose("fov", "capture", ...)
        for result, stack in zip(together.values, stacks, strict=True):
            alone = fs.denoise(xr.DataArray(stack, dims=("capture", "z", "y", "x")), "mean", noise=NOISE, neighbours=2)
            np.testing.assert_array_equal(result[: len(stack)], alone)
            assert np.isnan(result[len(stack) :]).all()


def test_a_missing_neighbour_is_left_out():
    movie = frames(5).astype(np.float32)
    movie[1] = np.nan
    result = fs.denoise(movie, "mean", noise=NOISE)
    assert np.isnan(result[1]).all()
    np.testing.assert_allclose(result[[0, 2, 3, 4]], plain_mean(movie[None, [0, 2, 3, 4]], 31)[0], atol=0.01)


def test_a_model_for_each_frame_follows_its_frame_into_the_halo(monkeypatch):
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", 3)
    movie = xr.DataArray(frames(20), dims=("capture", "y", "x"))
    noise = xr.Dataset({"a": 0.0, "b": ("capture", np.where(np.arange(20) % 5, 1e6, 0))})
    eager = fs.denoise(movie, "mean", noise=noise, neighbours=1)
    np.testing.assert_array_equal(eager[::5], movie[::5])
    for images, model in ((movie.chunk(capture=4), noise), (movie, noise.chunk())):
        np.testing.assert_array_equal(fs.denoise(images, "mean", noise=model, neighbours=1), eager)


def test_stored_frames_are_read_by_range_in_the_task_that_needs_them(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "_BLOCK_FRAMES", 4)
    fs.save(xr.DataArray(frames(48), dims=("capture", "y", "x"), name="raw"), tmp_path / "raw.zarr")
    raw = fs.open_archive(tmp_path / "raw.zarr").raw
    for result in (fs.denoise(raw, "mean", noise=NOISE, neighbours=2), fs.average(raw, 5, "circular")):
        reads = [key for key in result.data.dask if str(key[0]).startswith("read-")]
        assert len(reads) == result.data.npartitions > 1
        with dask.config.set(scheduler="sync"):
            assert np.isfinite(result).all()


@pytest.mark.parametrize("neighbours", [-1, 2.5, "all"])
def test_neighbours_must_be_a_count(neighbours):
    with pytest.raises(fs.InputError, match="whole number of frames"):
        fs.denoise(frames(3), "mean", neighbours=neighbours)


def test_a_dimension_named_time_holds_neighbours_and_keeps_its_name():
    movie = fs.simulate("calcium", captures=6, shape=(32, 32)).raw.squeeze(drop=True).compute()
    timed = movie.rename(capture="time")
    xr.testing.assert_equal(fs.denoise(timed, "bm4d"), fs.denoise(movie, "bm4d").rename(capture="time"))
