"""Nothing is lost: what is refused leaves the target as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
from fmdscale.io.storage.location import Location
from fmdscale.saving import guards
from fmdscale.saving.archive.claims import claim_empty
from tests.store.samples import NOISE, Camera, assert_holds, contents, plain, shards

TINY = xr.DataArray(np.ones((2, 3, 3), np.float32), {"fov": [1, 2]}, ("fov", "y", "x"), "tiny")


@pytest.mark.parametrize(
    "result_of",
    [
        lambda store: fs.denoise(fs.open_archive(store).raw, noise=NOISE),
        lambda store: fs.open_archive(store, masked=False),
        lambda store: fs.open_archive(store).raw.isel(fov=0) * 2,
        lambda store: fs.open_archive(store).raw.mean(["y", "x"]),
        lambda store: xr.open_zarr(store).raw + 1,
        lambda store: xr.open_zarr(store, chunks=None).raw,
    ],
    ids=["ours", "copy", "arithmetic", "table", "plain xarray", "plain xarray without dask"],
)
def test_the_source_is_never_overwritten(lab, result_of):
    before = contents(lab.archive)
    (link := lab.archive.with_name("link.zarr")).symlink_to(lab.archive)
    for target in (lab.archive, link, lab.archive / "inside.zarr"):
        with pytest.raises(fs.StoreError, match="Inputs are never written to"):
            fs.save(result_of(lab.archive), target, overwrite=True)
    assert contents(lab.archive) == before


def test_a_store_that_holds_the_source_files_is_not_cleared(lab):
    files = lab.files.rename(lab.archive / "pictures")
    with pytest.raises(fs.StoreError, match="Inputs are never written to"):
        fs.ingest(files, lab.archive, overwrite=True)
    assert files.exists()


@pytest.mark.parametrize("make", [lambda path: path.write_text("notes"), TINY.to_zarr], ids=["file", "other zarr"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_is_not_ours_is_never_overwritten(tmp_path, make):
    make(tmp_path / "a.zarr")
    before = contents(tmp_path)
    with pytest.raises(fs.StoreError, match="not an fmdscale store"):
        fs.save(TINY, tmp_path / "a.zarr", overwrite=True)
    assert contents(tmp_path) == before


def test_another_job_is_refused_unless_it_overwrites(lab, monkeypatch):
    raw = fs.open_archive(lab.archive).raw
    fs.save(first := fs.denoise(raw, noise=NOISE), lab.result)
    before = contents(lab.result)
    for other in (fs.denoise(raw, noise=(2, 2)), fs.denoise(raw, noise=NOISE, profile="best"), raw, first + 1):
        with pytest.raises(fs.StoreError, match=r"another job.*--overwrite"):
            fs.save(other, lab.result)
    monkeypatch.setattr(guards, "__version__", "99")
    with pytest.raises(fs.StoreError, match="another job"):
        fs.save(first, lab.result)
    assert contents(lab.result) == before

    fs.save(TINY, lab.result, overwrite=True)
    assert list(plain(lab.result)) == ["tiny"]
    assert not (lab.result / "denoised").exists()


def test_a_copy_of_another_type_does_not_join_an_archive(lab):
    with pytest.raises(fs.StoreError, match=r"The store's raw is uint8.*not float32"):
        fs.save(fs.open_archive(lab.files), lab.archive)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (TINY.rename("a/b"), "cannot name"),
        (TINY.assign_coords(fov=[1, 1]), "repeat"),
        (TINY.isel(fov=[]), "fov is empty"),
        (TINY.astype(complex), "real numbers"),
        (TINY.assign_coords(notes=("fov", [None, {}])), "notes holds values that are not"),
        (TINY.expand_dims(row=[0]).stack(well=["row", "fov"]), "well holds values that are not"),
        (TINY.rename(fov="axis"), "dimension axis"),
        ({"main": TINY, "../up": TINY}, "cannot name"),
        ({"main": TINY, "tiny": TINY}, "both a group and a variable"),
    ],
)
def test_a_bad_dataset_is_refused_before_anything_is_cleared(lab, bad, message):
    before = contents(lab.archive)
    with pytest.raises(fs.InputError, match=message):
        fs.save(bad, lab.archive, overwrite=True)
    assert contents(lab.archive) == before


def test_an_empty_source_makes_no_archive(tmp_path, cli):
    (tmp_path / "empty").mkdir()
    assert "no images" in cli("ingest", tmp_path / "empty", tmp_path / "a.zarr").error
    assert not (tmp_path / "a.zarr").exists()


def test_an_archive_needs_its_suffix(lab, cli):
    assert "ends in .zarr" in cli("ingest", lab.files, lab.result.with_suffix(".tif")).error


def test_of_two_jobs_that_race_for_a_target_exactly_one_gets_it(tmp_path):
    start = threading.Barrier(2)

    def wins(target, job):
        start.wait()
        try:
            return claim_empty(target, job).job == job
        except fs.StoreError:
            return False

    with ThreadPoolExecutor(2) as pool:
        for race in range(20):
            assert sum(pool.map(wins, [Location.of(tmp_path / f"{race}.zarr")] * 2, "ab")) == 1


def interrupted_by(rival):
    """A camera during whose first read ``rival`` runs to its end."""
    once = threading.Lock()
    ran = []

    def on_read(sample, fov):
        with once:
            if not ran:
                ran.append(rival())

    return Camera(on_read)


def test_two_runs_of_one_job_are_harmless(tmp_path):
    lengths, store = {("B", 1): 3, ("B", 2): 2}, tmp_path / "a.zarr"
    fs.save(interrupted_by(lambda: fs.save(Camera().images(lengths), store)).images(lengths), store)
    assert_holds(plain(store).raw, {key: Camera.pixels(*key, length) for key, length in lengths.items()})
    assert fs.verify(store) == []


def test_two_runs_that_add_different_stacks_never_share_a_place(tmp_path):
    store = tmp_path / "a.zarr"
    camera = interrupted_by(lambda: fs.save(Camera().images({("C", 1): 3}), store))
    with pytest.raises(fs.StoreError, match="Another run has taken over"):
        fs.save(camera.images({("B", 1): 3}), store)
    assert_holds(plain(store).raw, {("C", 1): Camera.pixels("C", 1, 3)})
    fs.save(camera.images({("B", 1): 3}), store)
    assert_holds(plain(store).raw, {(sample, 1): Camera.pixels(sample, 1, 3) for sample in "BC"})


def test_a_run_whose_target_was_overwritten_writes_nothing_more(tmp_path):
    store = tmp_path / "a.zarr"
    with pytest.raises(fs.StoreError, match="Another run has taken over"):
        fs.save(interrupted_by(lambda: fs.save(TINY, store, overwrite=True)).images({("B", 1): 3}), store)
    assert shards(store) == []
    xr.testing.assert_equal(plain(store).tiny, TINY)
