"""Nothing is lost: not an input, not pixels that cannot be made again, and not a file that someone else has changed."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import tifffile

import fmdscale as fs
from tests.guarantees.recordings import LONG_AGO, flip_bit, record
from tests.guarantees.targets import KINDS

GROWING = [kind for kind in KINDS if KINDS[kind].grows]
FOLDERS = [kind for kind in KINDS if not KINDS[kind].name.endswith(".tif")]


def succeeds(target, source, **options):
    """Whether the run finishes. If it is refused instead, it must have changed no pixels."""
    before = target.pixel_files()
    try:
        return not target.run(source, **options).failed
    except fs.StoreError:
        assert target.pixel_files().items() >= before.items()
        return False


def test_a_result_stays_when_its_raw_file_is_removed(target, source, movies):
    movies["wash.tif"] = record(source / "wash.tif", (6, 7))
    target.run(source)
    before = target.named_stacks()
    (source / "ctrl.tif").unlink()
    assert succeeds(target, source) or not target.details.grows
    assert target.named_stacks() == before


@pytest.mark.kinds(*GROWING)
def test_a_new_file_that_sorts_first_renames_and_redoes_no_other(target, source, movies):
    target.run(source)
    before, added = target.pixel_files(), record(source / "added.tif", (6, 7))
    (source / "drug.tif").unlink()
    target.run(source)
    assert target.stacks() == sorted([*movies.values(), added])
    assert target.pixel_files().items() > before.items()


def test_single_frames_that_have_moved_on_keep_their_results(target, source):
    for number in (1, 2, 3):
        record(source / f"img{number}.tif", [number])
    target.run(source)
    before = target.frames()
    for number in (1, 2, 3):
        (source / f"img{number}.tif").unlink()
        record(source / f"img{number + 3}.tif", [number + 3])
    assert not succeeds(target, source) or 4 in target.frames()
    assert target.frames() >= before


def test_a_name_that_is_used_again_does_not_cost_the_first_result(target, source, movies):
    target.run(source)
    second = record(source / "ctrl.tif", (6, 7, 8), LONG_AGO + 9)
    assert not succeeds(target, source) or second in target.stacks()
    assert movies["ctrl.tif"] in target.stacks()


@pytest.mark.parametrize("given", ["", "exp", "exp/cells.tif"])
def test_files_of_one_name_size_and_time_in_two_folders_are_two_stacks(target, tmp_path, given):
    first, second = (record(tmp_path / f"mouse{i}/exp/cells.tif", (i, i + 2)) for i in (1, 2))
    target.run(tmp_path / "mouse1" / given)
    for options in ({}, {"replace": True}):
        if succeeds(target, tmp_path / "mouse2" / given, **options):
            assert target.stacks() == [first, second]
        else:
            assert target.stacks() == [first] and target.kind != "archive"


@pytest.mark.kinds("archive")
@pytest.mark.parametrize(
    ("move", "to"),
    [
        (shutil.move, "disk2/exp"),
        (shutil.move, "renamed"),
        (shutil.copytree, "backup/exp"),
        (lambda old, new: shutil.copytree(old, new, copy_function=shutil.copy), "new times/exp"),
    ],
)
def test_a_folder_that_was_moved_or_copied_is_not_ingested_twice(target, source, movies, tmp_path, move, to):
    target.run(source)
    (tmp_path / to).parent.mkdir(exist_ok=True)
    move(source, tmp_path / to)
    added = record(tmp_path / to / "wash.tif", (6, 7))
    target.run(tmp_path / to)
    assert target.stacks() == sorted([*movies.values(), added])


def test_a_replacement_that_fails_halfway_keeps_the_good_copy(target, source, movies):
    target.run(source)
    new = record(source / "ctrl.tif", (6, 7, 8), LONG_AGO + 9)
    flip_bit(source / "ctrl.tif")
    for options in ({}, {"replace": True}, {"replace": True, "skip_failed": True}):
        assert not succeeds(target, source, **options)
        assert target.stacks() == sorted(movies.values())
    flip_bit(source / "ctrl.tif")
    target.run(source, replace=True)
    assert target.stacks() == sorted((movies | {"ctrl.tif": new}).values())


@pytest.mark.parametrize("also", ["", "touched", "renamed"])
def test_an_overwrite_that_skips_a_failed_stack_does_not_delete_its_result(target, source, movies, also):
    target.run(source)
    before = target.pixel_files()
    flip_bit(file := source / "ctrl.tif", LONG_AGO + 9 if also == "touched" else None)
    file = file.rename(source / "control.tif") if also == "renamed" else file
    for options in ({}, {"skip_failed": True}):
        with pytest.raises(fs.StoreError, match=r"--skip-failed does not finish.*ctrl\.tif.*another target"):
            target.run(source, overwrite=True, **options)
        assert target.pixel_files() == before
    flip_bit(file)
    assert target.run(source, overwrite=True).kept >= len(movies)
    assert target.stacks() == sorted(movies.values())


@pytest.mark.kinds("fmd")
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_skipped_stack_keeps_the_frames_that_cannot_be_made_again(target, source, movies, overwrite):
    flip_bit(source / "ctrl.tif")
    assert not succeeds(target, source)
    target.place.delete(max(name for name in target.pixel_files() if name.endswith("0000.png")))
    flip_bit(source / "ctrl.tif")
    flip_bit(source / "drug.tif")
    assert target.run(source, overwrite=overwrite, skip_failed=True).failed
    assert target.frames() == {1, 2, 3, 5} and target.says_unfinished()


@pytest.mark.kinds(*(kind for kind in KINDS if kind != "tiff"))
def test_an_overwrite_may_skip_a_stack_that_the_target_never_held(target, source, movies):
    flip_bit(source / "ctrl.tif")
    target.run(source, skip_failed=True)
    new = record(source / "drug.tif", (6, 7), LONG_AGO + 9)
    assert len(target.run(source, overwrite=True, skip_failed=True).failed) == 1
    assert target.stacks() == [new]


@pytest.mark.parametrize("option", ["overwrite", "replace"])
def test_a_half_copied_file_stops_a_run_that_would_delete_its_result(target, source, option, cli, monkeypatch):
    monkeypatch.setattr(target, "source_in", lambda folder: folder)
    for number in (1, 2, 3):
        record(source / f"t{number}.tif", [number])
    target.run(source)
    before = target.place.files()
    os.truncate(source / "t3.tif", 20)
    with pytest.raises(fs.StoreError, match=r"t3\.tif is not whole.*another target"):
        target.run(source, **{option: True})
    assert "t3.tif is not whole" in cli(*target.command(source), f"--{option}").error
    with pytest.raises(fs.StoreError, match=r"t3\.tif is not whole"):
        target.save(fs.open_archive(source).raw + 0, overwrite=True)
    assert target.place.files() == before
    (source / "t3.tif").unlink()
    target.run(source, overwrite=True)
    assert target.frames() == {1, 2}


@pytest.mark.parametrize("option", ["overwrite", "replace"])
def test_a_half_copied_file_does_not_stop_a_run_that_deletes_nothing(target, source, movies, option):
    (source / "wash.tif").write_bytes((source / "ctrl.tif").read_bytes()[:20])
    target.run(source, **{option: True})
    target.run(source, replace=True)
    assert target.stacks() == sorted(movies.values())


@pytest.mark.s3("mirror")
@pytest.mark.kinds("ome-zarr", "mirror", "fmd")
def test_an_edit_stays_though_the_run_was_killed_before_the_files_receipt(target, source):
    movie = record(source / "ctrl.tif", (1, 2))
    for changes in itertools.count():
        with target.place.restored():
            with target.place.killed_after(changes):
                target.run(source)
            has_pixels = bool(target.pixel_files())
        if has_pixels:
            break
    with target.place.killed_after(changes):
        target.run(source)
    name, content = min(target.pixel_files().items())
    with target.place.restored():
        target.run(source)
        assert target.stacks() == [movie]
    target.place.put(name, edited := content[:-1] + bytes([content[-1] % 255 + 1]))
    with pytest.raises(fs.StoreError, match=r"edited.*--replace"):
        target.run(source)
    assert not succeeds(target, source, skip_failed=True) and not succeeds(target, source)
    assert target.place.files()[name] == edited and target.says_unfinished()
    target.run(source, replace=True)
    assert target.stacks() == [movie] and not target.says_unfinished()


@pytest.mark.kinds("tiff", "ome-tiff", "mirror")
def test_replace_undoes_an_edit_that_kept_the_size(target, source, movies):
    target.run(source)
    assert target.run(source, replace=True).written == 0
    name = min(target.pixel_files())
    tifffile.memmap(copy := target.place.local_copy() / name)[-1, 0, 0] = 999
    target.place.put(name, copy.read_bytes())
    assert target.run(source, replace=True).written > 0
    assert target.stacks() == sorted(movies.values())


@pytest.mark.parametrize("harm", ["deleted", "emptied"])
@pytest.mark.kinds(*FOLDERS)
def test_no_pixels_go_with_the_loss_of_a_bookkeeping_file(target, source, movies, harm):
    target.run(source)
    before = target.pixel_files()
    shutil.rmtree(source)
    record(source / "wash.tif", (6, 7))
    hidden = [name for name in target.place.files() if "/." in name]
    for lost in [*([name] for name in hidden[:2] + hidden[2:][-2:]), hidden]:
        with target.place.restored():
            for name in lost:
                target.place.delete(name) if harm == "deleted" else target.place.put(name, b"")
            succeeds(target, source)
            assert target.pixel_files().items() >= before.items(), lost


@pytest.mark.kinds("archive", "result")
def test_a_store_that_lost_its_manifest_is_not_called_unfinished(target, source, movies, cli):
    target.run(source)
    target.place.delete(f"{target.name}/.fmdscale/manifest.zip")
    error = cli("info", target.url).error
    assert error is None or ("manifest" in error and "unfinished" not in error)


@pytest.mark.kinds("tiff", "ome-tiff", "mirror", "fmd")
@pytest.mark.parametrize(
    "edit",
    [lambda old: old + b"my notes", lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda old: b"II*\0 my crop"],
    ids=["larger", "same size", "smaller"],
)
def test_a_result_that_the_user_has_edited_stays(target, source, movies, edit):
    target.run(source)
    name, content = min(target.pixel_files().items())
    target.place.put(name, edit(content))
    for time in (LONG_AGO, LONG_AGO + 9):
        os.utime(source / "ctrl.tif", (time, time))
        succeeds(target, source)
        assert target.place.files()[name] == edit(content)


@pytest.mark.kinds("ome-zarr", "mirror", "fmd")
def test_files_that_the_user_has_added_stay_even_with_overwrite(target, source, movies, tmp_path):
    target.run(source)
    added = {f"{target.name}/notes.txt": b"mine", f"{min(target.pixel_files()).rpartition('/')[0]}/roi.zip": b"mine"}
    for name, content in list(added.items())[: 1 if target.kind == "ome-zarr" else 2]:
        target.place.put(name, content)
    before = target.place.files().items() & added.items()
    new = record(tmp_path / "other/wash.tif", (6, 7))
    target.run(tmp_path / "other", overwrite=True)
    assert target.stacks() == [new] and target.place.files().items() >= before


@pytest.mark.kinds("mirror")
def test_a_users_file_is_never_taken_for_a_new_result(target, source, movies):
    target.run(source)
    target.place.put("out/wash.tif", b"mine")
    record(source / "wash.tif", (6, 7))
    with pytest.raises(fs.StoreError, match=r"wash\.tif"):
        target.run(source, overwrite=True)
    assert target.place.files()["out/wash.tif"] == b"mine"


def test_another_job_is_refused_unless_it_overwrites(target, source, movies):
    target.run(source)
    before, other = target.place.files(), fs.average(fs.open_archive(source / "ctrl.tif").raw, 3, "bin")
    for result, options in ((other, {}), (fs.average(fs.open_archive(source / "ctrl.tif").raw, 1), {"dtype": "uint8"})):
        with pytest.raises(fs.StoreError, match=r"another job.*--overwrite"):
            target.save(result, **options)
    assert target.place.files() == before
    target.save(other, overwrite=True)
    assert target.stacks() == [(2,)]  # the mean of frames 1, 2 and 3


@pytest.mark.s3
def test_a_folder_that_is_not_ours_is_never_overwritten(target, source, movies):
    target.place.put(f"{target.name}/thesis.txt", b"mine")
    with pytest.raises(fs.StoreError, match="never overwritten"):
        target.run(source, overwrite=True)
    assert target.place.files() == {f"{target.name}/thesis.txt": b"mine"}


@pytest.mark.s3("result", "ome-tiff")
def test_a_source_is_never_overwritten_under_any_of_its_names(target, source, movies, tmp_path):
    target.run(source)
    if "://" in target.url:
        spellings = [target.url.replace("s3://lab/", "S3A://lab//")]
    else:
        (tmp_path / "link").symlink_to(target.place.url)
        spellings = [f"{tmp_path}/link/{target.name}", f"file://{target.place.url}/../place/{target.name}"]
    before = target.place.files()
    (images,) = (array for name, array in fs.open_archive(target.url).data_vars.items() if name != "reference")
    for result in (fs.average(images, 2), images * 2):
        for spelling in (target.url, *spellings):
            with pytest.raises(fs.StoreError, match="Inputs are never written to"):
                fs.save(result, spelling, overwrite=True, **dict(target.details.options))
    assert target.place.files() == before


def test_a_hard_link_to_the_source_and_the_folder_around_it_are_no_targets(source, tmp_path, cli):
    record(source / "cells.tif", (1, 2))
    before = (source / "cells.tif").read_bytes()
    os.link(source / "cells.tif", tmp_path / "hard.tif")
    for target in (tmp_path / "hard.tif", source, tmp_path):
        assert "Inputs are never written to" in cli("export", source / "cells.tif", target, "--overwrite").error
    assert (source / "cells.tif").read_bytes() == before


def test_a_source_is_known_on_a_disk_that_ignores_case(tmp_path):
    """A bind mount, in a namespace of the test's own, stands in for that disk."""
    record(tmp_path / "data/cells.tif", (1, 2))
    (tmp_path / "Data").mkdir()
    before, mount = (tmp_path / "data/cells.tif").read_bytes(), ["unshare", "-m", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*mount, "mount --bind data Data"], cwd=tmp_path).returncode:
        pytest.skip("needs the right to make a mount namespace")
    script = 'mount --bind data Data && "$0" -m fmdscale export data/cells.tif Data/cells.tif --overwrite'
    ran = subprocess.run([*mount, script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert "Inputs are never written to" in ran.stderr
    assert (tmp_path / "data/cells.tif").read_bytes() == before
