"""Bounded submission, on this process's threads."""

import gc
import operator
import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale import schema
from fmdscale.cluster import submission
from fmdscale.cluster.dask_internals import TaskSource
from fmdscale.cluster.submission import Call, run_calls
from fmdscale.cluster.units import Failure, cut_units, run_unit
from fmdscale.saving.collect import collect
from tests.store.samples import FRAME, Camera


def results_of(array, function=np.sum):
    results = {}
    calls = ([Call(function, [(array.name, *index)], index)] for index in np.ndindex(array.numblocks))
    run_calls([array], calls, lambda call, result: results.update({call.tag: result}))
    return results


@given(st.integers(0, 9999), st.integers(1, 150))
def test_units_run_each_task_of_any_graph_once_and_give_what_dask_gives(seed, size):
    rng, ran = np.random.default_rng(seed), Counter()

    def add(i, *terms):
        ran[i] += 1
        return i + sum(terms)

    graph = {f"t{i}": (add, i, *(f"t{j}" for j in rng.integers(0, i or 1, i and rng.integers(4)))) for i in range(size)}
    outputs = {f"out{i}": (operator.neg, f"t{at}") for i, at in enumerate(rng.integers(0, size, 5))}
    values = {}
    for unit in cut_units(graph | outputs, list(outputs)):
        values[unit.key] = run_unit(unit, *(values[key] for key in unit.inputs))
    assert set(ran.values()) == {1}
    assert tuple(values[key] for key in outputs) == dask.get(graph | outputs, list(outputs))


def test_a_stack_is_read_calibrated_and_denoised_in_one_unit():
    clean = fs.denoise(Camera().images({("B", 1): 3, ("B", 2): 3})).data
    keys = [(clean.name, *index) for index in np.ndindex(clean.numblocks)]
    assert len(cut_units(TaskSource(clean.dask).take(keys, lambda key: False)[0], keys)) == 2


@pytest.mark.parametrize(("length", "units"), [(10, 2), (10**5, 3)])
def test_a_small_constant_is_copied_into_each_unit_and_a_large_one_is_shared(length, units):
    graph = {"row": np.arange(length), "first": (min, "row"), "last": (max, "row")}
    cut, values = cut_units(graph, ["first", "last"]), {}
    assert len(cut) == units
    for unit in cut:
        values[unit.key] = run_unit(unit, *(values[key] for key in unit.inputs))
    assert (values["first"], values["last"]) == (0, length - 1)


def test_one_block_of_a_huge_array_takes_only_its_own_tasks():
    huge = da.ones((10**5, 10**5), chunks=1) + 1
    tasks, _ = TaskSource(huge.dask).take([(huge.name, 5, 7)], lambda key: False)
    assert [key[1:] for key in tasks] == [(5, 7), (5, 7)]


@pytest.mark.parametrize(
    "change", [lambda a: a.rechunk(3), lambda a: a[[5, 0, 3]], lambda a: a[1:].cumsum(0), lambda a: a - a.mean()]
)
def test_any_graph_runs_in_batches(change, monkeypatch):
    monkeypatch.setattr(submission, "_SMALLEST_BATCH", 2)
    array = change(da.from_array(np.arange(8.0), chunks=2))
    blocks = results_of(array, np.copy)
    np.testing.assert_array_equal(np.concatenate([blocks[index] for index in sorted(blocks)]), array)


def test_calls_are_drawn_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(submission, "_SMALLEST_BATCH", 10)
    drawn, ahead = [], []
    calls = ([Call(int, tag=drawn.append(i))] for i in range(95))
    run_calls([], calls, lambda call, result: ahead.append(len(drawn) - len(ahead)))
    assert (len(ahead), max(ahead)) == (95, 10)


def test_a_failure_stops_no_other_call_and_holds_no_pixels():
    blocks = []

    def sum_of_even(block):
        blocks.append(weakref.ref(block))
        return 1 / 0 if block[0] % 2 else block.sum()

    results = results_of(da.arange(3, chunks=1) + 0, sum_of_even)
    assert [str(results[i,]) for i in range(3)] == ["0", "ZeroDivisionError: division by zero", "2"]
    gc.collect()
    assert [block() for block in blocks] == [None] * 3


def test_a_failure_that_cannot_be_pickled_keeps_its_message():
    class LocalError(Exception):
        pass

    assert str(Failure(LocalError("no light")).portable()) == "LocalError: no light"


def test_a_pool_is_calibrated_once_however_many_batches_use_it(tmp_path, monkeypatch):
    monkeypatch.setattr(submission, "_SMALLEST_BATCH", 2)
    raw = (camera := Camera()).images({("B", fov): 3 for fov in range(6)})
    fs.save(fs.denoise(raw, noise=fs.estimate_noise(raw, dim=["fov", "capture"])), tmp_path / "a.zarr")
    assert set(camera.reads.values()) == {2}


def test_a_long_movie_is_calibrated_once_and_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "_BLOCK_PIXELS", 4 * FRAME[0] * FRAME[1])
    monkeypatch.setattr(submission, "_SMALLEST_BATCH", 4)
    calibrating = Camera()
    fs.estimate_noise(calibrating.images({("B", 1): 160})).compute()
    with dask.config.set(num_workers=2):
        clean = fs.denoise((camera := Camera()).images({("B", 1): 160}), "bm3d")
        assert fs.save(clean, tmp_path / "a.zarr").written == 40
    assert camera.reads["B", 1] == 40 + calibrating.reads["B", 1]
    assert camera.most_alive <= 8


def test_collect_passes_over_unwanted_stacks_and_names_failed_ones():
    camera = Camera(lambda sample, fov: 1 / (fov - 2))
    raw = camera.images({("B", fov): 2 for fov in (1, 2, 3)})
    wanted = xr.DataArray([[[True, True, False]]], raw.isel(capture=0, y=0, x=0).coords)
    values, failed = collect(raw.max(["y", "x"]).to_dataset(), wanted, "Peaks")
    np.testing.assert_array_equal(values.raw[0, 0], [Camera.pixels("B", 1, 2).max((1, 2)), *[[np.nan] * 2] * 2])
    assert failed == {"modality=Confocal, sample=B, fov=2": "ZeroDivisionError: division by zero"}
    assert camera.reads == {("B", 1): 1}


def test_collect_joins_a_stacks_blocks_and_keeps_nothing_of_one_that_fails_in_part():
    def check(block):
        if (block == 7).any():
            raise ValueError("seven")
        return block

    values = da.arange(8.0).reshape(2, 4).rechunk((1, 2)).map_blocks(check, dtype=float)
    results, finished = xr.Dataset({"value": (("fov", "capture"), values)}), []
    wanted = xr.DataArray([True, True], dims="fov")
    found, failed = collect(results, wanted, "Testing", lambda stack, _: finished.append(stack))
    np.testing.assert_array_equal(found.value, [[0, 1, 2, 3], [np.nan] * 4])
    assert (finished, failed) == ([(0,)], {"fov=1": "ValueError: seven"})
