"""A store grows, and a job that runs again computes only what is new."""

import shutil

import numpy as np
import pytest
import xarray as xr

import fmdscale as fs
from fmdscale.lineage import take
from fmdscale.ops.selection import parse_selection, select_groups
from tests.store.samples import NOISE, Camera, assert_holds, contents, frames, plain, shards, versions, write_stack

FIRST = {("B", 1): 4, ("B", 2): 4, ("C", 1): 4}


def test_ingest_again_changes_nothing(lab):
    before, stamps = contents(lab.archive), versions(shards(lab.archive))
    outcome = fs.ingest(lab.files, lab.archive)
    assert (outcome.written, outcome.kept) == (0, 3)
    assert (contents(lab.archive), versions(shards(lab.archive))) == (before, stamps)


def test_new_stacks_are_added_and_old_ones_keep_their_files_and_labels(lab):
    before = versions(shards(lab.archive))
    lab.stacks["A", 7] = write_stack(lab.files, "A", 7, frames(7, captures=12))  # sorts first, and is the longest
    lab.stacks["C", 1] = write_stack(lab.files, "C", 1, frames(8))
    fs.ingest(lab.files, lab.archive)
    assert versions(before) == before
    assert_holds(plain(lab.archive).raw, lab.stacks)
    assert_holds(fs.open_archive(lab.archive).raw, lab.stacks)
    assert plain(lab.archive)["sample"].values.tolist() == ["B", "C", "A"]
    assert fs.open_archive(lab.archive)["sample"].values.tolist() == ["A", "B", "C"]


def test_a_stack_stays_when_its_files_are_gone(lab):
    source = plain(lab.archive).source
    shutil.rmtree(lab.files / "Confocal_B" / "raw" / "2")
    fs.ingest(lab.files, lab.archive, replace=True)
    assert_holds(fs.open_archive(lab.archive).raw, lab.stacks)
    xr.testing.assert_equal(plain(lab.archive).source, source)


def test_a_changed_source_is_reported_and_taken_in_only_with_replace(lab, cli):
    shorter = write_stack(lab.files, "B", 1, frames(7, captures=2))
    lab.stacks["C", 1] = write_stack(lab.files, "C", 1, frames(8))
    error = cli("ingest", lab.files, lab.archive).error
    assert "sample=B, fov=1" in error and "--replace" in error
    assert_holds(plain(lab.archive).raw, lab.stacks)
    assert plain(lab.archive).captures.values.tolist() == [[[5, 3], [3, 4]]]

    assert "wrote 1 block" in cli("ingest", lab.files, lab.archive, "--replace").err
    assert_holds(plain(lab.archive).raw, lab.stacks | {("B", 1): shorter})
    assert plain(lab.archive).captures.values.tolist() == [[[2, 3], [3, 4]]]


def test_a_shorter_replacement_leaves_no_stale_frames_or_scores(tmp_path, two_frame_shards):
    def scored(lengths):
        raw = Camera().images(lengths)
        return fs.average(raw, 1).to_dataset().assign(score=fs.psnr(raw, fs.ground_truth(raw), data_range=255))

    fs.save(scored({("B", 1): 6, ("B", 2): 6}), tmp_path / "a.zarr")
    fs.save(shorter := scored({("B", 1): 2, ("B", 2): 6}), tmp_path / "a.zarr")
    for name in shorter:
        np.testing.assert_array_equal(plain(tmp_path / "a.zarr")[name], shorter[name])


def test_the_denoise_command_computes_only_new_and_replaced_stacks(lab, cli, tmp_path):
    cli("denoise", lab.archive, lab.result)
    write_stack(lab.files, "A", 3, frames(7))
    write_stack(lab.files, "B", 2, frames(8))
    fs.ingest(lab.files, lab.archive, replace=True)
    assert "wrote 2 blocks, and kept 2" in cli("denoise", lab.archive, lab.result).err
    cli("denoise", lab.archive, tmp_path / "clean.zarr")
    xr.testing.assert_equal(fs.open_archive(lab.result), fs.open_archive(tmp_path / "clean.zarr"))


def test_a_chain_reads_only_the_new_stacks(tmp_path):
    def chain(camera, lengths):
        return fs.denoise(fs.average(camera.images(lengths), 2, "bin"))

    fs.save(chain(Camera(), FIRST), tmp_path / "a.zarr")
    fs.save(grown := chain(camera := Camera(), FIRST | {("A", 3): 4}), tmp_path / "a.zarr")
    assert camera.reads == {("A", 3): 1}
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "a.zarr").denoised, grown)


def test_a_new_stack_redoes_its_own_pool_and_no_other(tmp_path):
    def pooled(camera, lengths):
        raw = camera.images(lengths)
        return fs.denoise(raw, noise=fs.estimate_noise(raw, dim=["fov", "capture"]))

    fs.save(pooled(Camera(), FIRST), tmp_path / "a.zarr")
    outcome = fs.save(grown := pooled(camera := Camera(), FIRST | {("C", 3): 4}), tmp_path / "a.zarr")
    assert (outcome.written, outcome.kept) == (2, 2)
    assert set(camera.reads) == {("C", 1), ("C", 3)}
    xr.testing.assert_equal(fs.open_archive(tmp_path / "a.zarr").denoised, grown.compute())


def test_selections_add_up_to_the_whole(lab, cli):
    assert "wrote 1 block." in cli("denoise", lab.archive, lab.result, "--select", "sample=C").err
    assert "wrote 1 block." in cli("denoise", lab.archive, lab.result, "--select", "sample=B,fov=1").err
    assert "wrote 1 block, and kept 2" in cli("denoise", lab.archive, lab.result).err
    expected = fs.denoise(fs.open_archive(lab.archive).raw).compute()
    xr.testing.assert_equal(fs.open_archive(lab.result).denoised, expected)


def test_a_selected_stack_of_several_shards_gives_what_the_whole_gives(tmp_path, two_frame_shards):
    raw = Camera().images(FIRST)
    for operation in (fs.denoise, fs.ground_truth):
        fs.save(operation(take(raw, {"fov": [1]})), store := tmp_path / f"{operation.__name__}.zarr")
        whole = operation(raw)
        np.testing.assert_array_equal(plain(store)[whole.name], whole.isel(fov=[1]))


def test_a_pooled_model_cannot_change_under_stacks_that_are_left_out(tmp_path):
    def part(fov, pooled_over_all):
        raw = Camera().images(FIRST)
        chosen = take(raw, {"fov": [fov]})
        return fs.denoise(chosen, noise=fs.estimate_noise(raw if pooled_over_all else chosen, dim=["fov", "capture"]))

    fs.save(part(0, True), tmp_path / "a.zarr")
    assert fs.save(part(1, True), tmp_path / "a.zarr").written == 1
    with pytest.raises(fs.StoreError, match="stacks that this run leaves out"):
        fs.save(part(1, False), tmp_path / "a.zarr")


def test_a_shared_constant_cannot_change_under_other_stacks(tmp_path):
    fs.save(fs.simulate("nuclei", shape=(8, 8), gain=3), tmp_path / "a.zarr")
    with pytest.raises(fs.StoreError, match="The store's a would change"):
        fs.save(fs.simulate("puncta", shape=(8, 8), gain=5), tmp_path / "a.zarr")


def test_a_table_that_is_computed_differently_is_not_taken_from_old_shards(lab):
    raw = fs.open_archive(lab.archive).raw
    for data_range in (255, 1000):
        score = fs.psnr(raw, fs.ground_truth(raw), data_range=data_range)
        fs.save(fs.average(raw, 2).to_dataset().assign(score=score), lab.result)
        np.testing.assert_array_equal(plain(lab.result).score, score)


def test_tables_alone_grow_by_their_labels(tmp_path):
    later = {("A", 3): 4}
    for lengths in (FIRST, later):
        fs.save(fs.estimate_noise(Camera().images(lengths)), tmp_path / "noise.zarr")
    expected = fs.estimate_noise(Camera().images(FIRST | later))
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "noise.zarr").spectrum, expected.spectrum)


def test_captures_picked_in_any_order_are_all_saved(tmp_path):
    picked = take(Camera().images({("B", 1): 4, ("B", 2): 2}), {"capture": [3, 0]})
    fs.save(picked, tmp_path / "a.zarr")
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "a.zarr").raw, picked)


@pytest.mark.parametrize(
    ("text", "message"),
    [("MICE", "Write it like"), ("well=3", "Cannot select by 'well'"), ("fov=9", "no fov=9. It has: 1, 2")],
)
def test_a_bad_selection_says_what_there_is(text, message):
    with pytest.raises(fs.InputError, match=message):
        select_groups({"main": Camera().images(FIRST).to_dataset()}, parse_selection(text))


def test_a_dry_run_counts_what_is_left_and_writes_nothing(lab, cli):
    printed = cli("denoise", lab.archive, lab.result, "--dry-run").out
    assert "3 stacks in 3 tasks, 15.4 kB" in printed  # 12 frames of 320 floats
    assert "Memory for each worker" in printed
    assert not lab.result.exists()

    before = contents(lab.archive)
    write_stack(lab.files, "C", 1, frames(7, captures=8))
    write_stack(lab.files, "B", 2, frames(8))
    printed = cli("ingest", lab.files, lab.archive, "--dry-run").out
    assert "1 stack in 1 task, 2.56 kB" in printed
    assert "Finished already: 2 blocks" in printed
    assert "Changed at the source: modality=Confocal, sample=B, fov=2" in printed
    assert contents(lab.archive) == before


def test_a_result_of_other_operations_resumes_by_its_token(lab):
    for written in (3, 0):
        doubled = 2 * fs.denoise(fs.open_archive(lab.archive).raw, noise=NOISE).sel(sample="B", fov=[1, 2, 1])
        assert fs.save(doubled.assign_coords(fov=[1, 2, 3]), lab.result).written == written
