"""Which files make a stack, and the labels that folders, patterns and the FMD layout give."""

import os
import tarfile
import unicodedata

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import fmdscale as fs
from fmdscale.errors import InputError, StoreError
from fmdscale.io.opening import open_groups
from fmdscale.io.sources import headers
from fmdscale.io.sources.datasets import open_catalogue
from fmdscale.io.sources.discovery import discover
from fmdscale.io.storage.location import Location
from fmdscale.lineage import lineage_of

PATTERN = "{sample}_s{fov}_w{channel}_t{capture}.tif"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def write(root, pixels):
    """Writes a random image under each name, and gives them all."""

    def write_(*names, shape=(5, 6), into=root):
        images = pixels(len(names), *shape)
        for name, image in zip(names, images, strict=True):
            (path := into / name).parent.mkdir(parents=True, exist_ok=True)
            if name.lower().endswith(".png"):
                Image.fromarray(image).save(path)
            else:
                tifffile.imwrite(path, image, photometric="minisblack")
        return images

    return write_


def test_numbered_frames_are_captures_in_numerical_order(root, write, opened):
    names = [f"cellule é [1] {number}.{'TIF' if number == 9 else 'tif'}" for number in range(8, 12)]
    movie = write(*names)
    assert_array_equal(opened(root).raw, movie)
    assert opened(root).files.item() == "\n".join(names)


def test_folders_give_modality_sample_and_fov(root, write):
    frames = write("Confocal/wt/pos7/t1.png", "Confocal/wt/pos7/t2.png")
    (movie,) = write("TIRF/ko/exp2_cell3.tif", shape=(2, 5, 6))
    write("TIRF/ko/exp2_cell5.tif", shape=(3, 5, 6))
    dataset = fs.open_archive(root)
    assert_array_equal(dataset.raw.sel(modality="Confocal", sample="wt", fov=7)[:2], frames)
    assert_array_equal(dataset.raw.sel(modality="TIRF", sample="ko", fov=3), [*movie, np.full((5, 6), np.nan)])


def test_the_number_that_counts_orders_frames_among_others_that_vary(root, write, opened):
    movie = write("at235958_1.png", "at235959_2.png", "at000000_3.png")
    assert_array_equal(opened(root).raw, movie)


def test_several_numbers_that_all_repeat_are_ambiguous(root, write, refusal):
    write("img_1_1.tif", "img_1_2.tif", "img_2_1.tif", "img_2_2.tif")
    assert "ambiguous" in refusal(root)
    assert "--pattern" in refusal(root)


@pytest.mark.parametrize(
    "names", [("12-00-40", "12-00-50", "12-01-00", "12-01-10"), ("t0.25", "t0.5", "t1.0"), ("t0.25", "t0.5", "t0.75")]
)
def test_seconds_and_decimals_that_happen_not_to_repeat_do_not_shuffle_the_frames(root, write, refusal, names):
    write(*(f"{name}.tif" for name in names))
    assert "ambiguous" in refusal(root)


@pytest.mark.parametrize(
    ("name", "dims"),
    [
        ("Series001_ch0{}.tif", ["channel"]),
        ("C{}-cells.tif", ["channel"]),
        ("Series001_t{}_z{}_ch0{}.tif", ["capture", "z", "channel"]),
        ("img_channel00{}_position00{}_time00{}_z000.tif", ["channel", "fov", "capture"]),
        ("run_xy{}c{}.tif", ["fov", "channel"]),
        ("cells{}.tif", ["capture"]),
    ],
)
def test_numbers_that_a_name_calls_channels_planes_or_positions_are_not_captures(root, write, opened, name, dims):
    frames = write(*(name.format(*numbers) for numbers in np.ndindex(*[2] * len(dims))))
    assert_array_equal(opened(root).raw.transpose(*dims, "y", "x"), frames.reshape(*[2] * len(dims), 5, 6))


def test_channels_in_names_are_told_apart_beside_a_counter_and_a_clock(root, write, opened):
    frames = write(*(f"ch{c}_stack{t}_{1000 + 310 * t + 7 * c}ms.tif" for c in range(2) for t in range(3)))
    assert_array_equal(opened(root).raw, frames.reshape(2, 3, 5, 6))


def test_recycle_bins_and_snapshots_are_left_out(root, write, opened, remarks):
    movie = write("wt/t1.tif", "wt/t2.tif")
    bins = ("#recycle", "#snapshot/monday", "@Recycle", "@Recently-Snapshot", "~snapshot", "$Recycle.Bin", ".Trash-1")
    write(*(f"{folder}/wt/t1.tif" for folder in bins))
    assert_array_equal(opened(root).raw, movie)
    assert "and 6 more: hidden or system files" in remarks(root)


def test_a_number_that_repeats_may_stand_beside_the_one_that_counts(root, write, opened):
    movie = write("day1_8_laser2.tif", "day1_9_laser1.tif", "day2_10_laser1.tif")
    assert_array_equal(opened(root).raw, movie)


def test_two_files_that_claim_one_frame_are_an_error(root, write, refusal):
    write("t1.tif", "t01.tif", "t2.tif")
    assert "t01.tif and t1.tif claim the same frame" in refusal(root)
    assert "claim the same frame" in refusal(root, pattern="t{capture}.tif")


def test_a_gap_in_a_folders_numbers_is_reported(root, write, caplog):
    write("t1.tif", "t2.tif", "t4.tif")
    fs.open_archive(root)
    assert "t*.tif has a gap in its numbers at 3" in caplog.text


def test_unrelated_sizes_go_into_groups_but_not_into_one_stack(root, write, refusal):
    write("nuclei.tif", "t1.tif")
    write("actin.tif", shape=(7, 7))
    assert sorted(open_groups(root)) == ["5x6-uint16", "7x7-uint16"]
    write("t2.tif", shape=(7, 7))
    assert "t2.tif is 7x7 uint16 but its stack is 5x6 uint16" in refusal(root)


def test_what_is_not_an_image_is_left_out_with_a_line(root, write, opened, remarks):
    movie = write("t1.tif", "t2.tif")
    for name in ("._t1.tif", "Thumbs.db", "notes.txt", "preview.jpg", ".cache/t3.tif"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(b"litter")
    (root / "loop").symlink_to(root)
    assert_array_equal(opened(root).raw, movie)
    assert remarks(root).count("Left out") == 3
    assert "preview.jpg: JPEG is lossy" in remarks(root)


def test_own_results_inside_the_source_are_left_out(root, write, opened, remarks):
    movie = write("t1.tif", "t2.tif")
    fs.ingest(root, root / "archive.zarr")
    fs.save(fs.open_archive(root).raw, root / "result.ome.zarr")
    assert_array_equal(opened(root).raw, movie)
    assert "archive.zarr and 1 more: written by fmdscale" in remarks(root)


def test_an_unfinished_export_says_so(root, write):
    write("t1.tif", ".fmdscale-export/part.tif")
    (root / "UNFINISHED.txt").touch()
    with pytest.raises(StoreError, match="unfinished"):
        fs.open_archive(root)


def test_a_missing_or_empty_folder_and_a_broken_link_are_named(root, refusal):
    assert "root does not exist" in refusal(root)
    root.mkdir()
    assert "root holds no images" in refusal(root)
    (root / "t1.tif").symlink_to(root / "gone")
    assert "t1.tif cannot be read" in refusal(root)


def test_of_many_like_files_one_header_is_read_and_the_others_are_checked_later(root, write, opened, monkeypatch):
    movie, read = write(*(f"t{number}.tif" for number in range(20))), []
    monkeypatch.setattr(headers, "_READ_ALL_UP_TO", 10)
    monkeypatch.setattr(headers, "read_contents", lambda *a, real=headers.read_contents: read.append(a) or real(*a))
    dataset = opened(root)
    assert len(read) == 1
    assert_array_equal(dataset.raw, movie)
    write("t7.tif", shape=(6, 5))
    with pytest.raises(InputError, match=r"t7\.tif is 6x5 uint16 but its stack is 5x6"):
        opened(root).compute()


@pytest.mark.parametrize(("options", "parses"), [({}, 2), ({"byteorder": ">"}, 2), ({"compression": "zlib"}, 21)])
def test_like_files_are_parsed_once_at_most_whatever_their_texts(root, opened, monkeypatch, options, parses):
    movie, parsed, parse = np.arange(20 * 30, dtype=np.uint16).reshape(20, 5, 6), [], tifffile.TiffFile
    root.mkdir()
    for i, frame in enumerate(movie):
        tifffile.imwrite(root / f"t{i}.tif", frame, description=f"at {i:02} s", metadata=None, **options)
    monkeypatch.setattr(headers, "_READ_ALL_UP_TO", 10)
    dataset = opened(root)
    monkeypatch.setattr(tifffile, "TiffFile", lambda file, **flags: parsed.append(file) or parse(file, **flags))
    assert_array_equal(dataset.raw.values, movie)
    assert len(parsed) <= parses


def test_a_file_of_the_same_size_is_still_read_by_its_own_header(root, write, opened, monkeypatch):
    movie = write(*(f"t{number}.tif" for number in range(20)))
    monkeypatch.setattr(headers, "_READ_ALL_UP_TO", 10)
    tifffile.imwrite(root / "t7.tif", movie[7], byteorder=">")
    assert (root / "t7.tif").stat().st_size == (root / "t0.tif").stat().st_size
    assert_array_equal(opened(root).raw, movie)


def test_an_id_changes_with_a_file_or_the_axes_and_only_for_its_stack(root, write):
    def ids(**options):
        return lineage_of(fs.open_archive(root, **options).raw).ids.values.ravel()

    write("a.tif", "b.tif", shape=(2, 2, 5, 6))
    before = ids(axes="TZYX")
    assert (ids(axes="ZTYX") != before).all()
    os.utime(root / "b.tif", (1, 1))
    assert (ids(axes="TZYX") == before).tolist() == [True, False]


@given(batches=st.lists(st.sets(st.sampled_from(["a", "b", "c1", "c2", "d2", "e7", "x1y9"]), min_size=1), max_size=3))
def test_fov_numbers_stay_and_never_collide_as_a_folder_grows(tmp_path_factory, write, batches):
    folder, known = tmp_path_factory.mktemp("grows"), {}
    for batch in batches:
        write(*(f"{name}.tif" for name in batch), shape=(2, 2, 5), into=folder)
        (dataset,) = open_catalogue(discover(Location.of(folder)), False, known).values()
        fovs = zip(dataset.source.values.flat, dataset.fov.values, strict=True)
        now = {("unknown", folder.name, source): fov for source, fov in fovs}
        assert known.items() <= now.items()
        assert len(now) == len(list(folder.iterdir()))
        known = now


def test_a_pattern_gives_every_label(root, write, remarks):
    labels = [(sample, s, w, t) for sample in ("A_1", "B2") for s in (3, 10) for w in ("DAPI", "GFP") for t in (9, 10)]
    frames = write(*("{}_s{}_w{}_t{}.TIF".format(*label) for label in labels))
    write("overview.tif")
    raw = fs.open_archive(root, pattern=PATTERN).raw.squeeze("modality")
    assert_array_equal(raw, frames.reshape(2, 2, 2, 2, 5, 6))
    assert [raw[dim].values.tolist() for dim in raw.dims[:3]] == [["A_1", "B2"], [3, 10], ["DAPI", "GFP"]]
    assert "overview.tif: no match" in remarks(root, pattern=PATTERN)


def test_a_pattern_joins_planes_and_parts_of_movies_and_leaves_the_rest_to_folders(root, write, opened):
    name = unicodedata.normalize("NFD", "wt/pos4/é")
    parts = write(*(f"{name}_z{z}_{t}.tif" for z in (1, 2) for t in (1, 2)), shape=(3, 5, 6))
    dataset = opened(root, pattern="é_z{z}_{capture:d}.tif")
    assert_array_equal(dataset.raw, parts.reshape(2, 6, 5, 6))
    assert (dataset["sample"].item(), dataset.fov.item()) == ("wt", 4)
    stack = discover(Location.of(root), "*_z{z}_{capture}.tif").views[0].first
    assert_array_equal(stack.loader(slice(1, 2), slice(2, 5))(), parts.reshape(2, 6, 5, 6)[1:, 2:5])


@given(missing=st.sets(st.tuples(st.integers(1, 2), st.sampled_from("ab"), st.integers(1, 3)), max_size=3))
def test_missing_files_never_shift_a_frame_to_another_capture(tmp_path_factory, write, missing):
    folder = tmp_path_factory.mktemp("gaps")
    labels = [(s, w, t) for s in (1, 2) for w in "ab" for t in (1, 2, 3) if (s, w, t) not in missing]
    frames = write(*("x_s{}_w{}_t{}.tif".format(*label) for label in labels), into=folder)
    expected = np.full((2, 2, 3, 5, 6), np.nan)
    expected[*np.transpose([(s - 1, "ab".index(w), t - 1) for s, w, t in labels])] = frames
    assert_array_equal(fs.open_archive(folder, pattern=PATTERN).raw.squeeze(), expected)


def test_a_pattern_leaves_out_a_last_volume_that_was_not_finished(root, write, opened, remarks):
    frames = write("z1t1.tif", "z2t1.tif", "z1t2.tif")
    assert_array_equal(opened(root, pattern="z{z}t{capture}.tif").raw, frames[:2])
    assert "z1t2.tif ends within a time point" in remarks(root, pattern="z{z}t{capture}.tif")


def test_a_missing_part_of_a_movie_is_an_error_since_its_length_is_unknown(root, write, refusal):
    write("t1.tif", "t2.tif", "t4.tif", shape=(2, 5, 6))
    assert "lacks a file of several captures" in refusal(root, pattern="t{capture}.tif")


@pytest.mark.parametrize(
    ("names", "pattern", "cause"),
    [
        (["t1"], "t{time}.tif", "no field {time}"),
        (["t1"], "img{capture}.tif", "One is named t1.tif"),
    ],
)
def test_a_pattern_that_does_not_fit_names_the_cause(root, write, refusal, names, pattern, cause):
    write(*(f"{name}.tif" for name in names))
    assert cause in refusal(root, pattern=pattern)


def test_channels_in_parts_of_other_lengths_are_refused_and_of_other_sizes_grouped(root, write, refusal):
    write("a1.tif", "a2.tif", "b2.tif", shape=(2, 5, 6))
    write("b1.tif", shape=(3, 5, 6))
    assert "b1.tif has 3 captures" in refusal(root, pattern="{channel}{capture}.tif")
    write("b1.tif", "b2.tif", shape=(2, 7, 7))
    assert list(open_groups(root, pattern="{channel}{capture}.tif")) == ["5x6-uint16-a", "7x7-uint16-b"]


@pytest.fixture
def fmd(write):
    """A download in small."""
    return {
        "raw": write(*(f"Confocal_FISH/raw/{fov}/HV_{t}.png" for fov in (2, 19) for t in range(3))).reshape(2, 3, 5, 6),
        "gt": write("Confocal_FISH/gt/2/avg50.png", "Confocal_FISH/gt/19/avg50.png"),
        "avg": write("Confocal_FISH/avg2/2/HV_0.png"),
        "test": write(*(f"test_mix/{kind}/Confocal_FISH_{t}.png" for kind in ("raw", "avg4") for t in (1, 2))),
        "test gt": write("test_mix/gt/Confocal_FISH_1.png"),
    }


def pack(folder, target):
    target.parent.mkdir(exist_ok=True)
    with tarfile.open(target, "w") as archive:
        archive.add(folder, folder.name)
    return target


@pytest.mark.parametrize("form", ["folders", "tar files", "both"])
def test_the_fmd_download_opens_packed_or_not(root, tmp_path, fmd, remarks, form):
    source = tmp_path / "tars" if form == "tar files" else root
    for name in ("Confocal_FISH", "test_mix") if form != "folders" else ():
        pack(root / name, source / f"{name}.tar")
    main, test = open_groups(source).values()
    assert (main.modality.item(), main["sample"].item(), main.fov.values.tolist()) == ("Confocal", "FISH", [2, 19])
    assert_array_equal(main.raw.squeeze(), fmd["raw"])
    assert_array_equal(main.reference.squeeze(), fmd["gt"])
    assert (test.fov.item(), test.level.values.tolist()) == (19, [1, 4])
    assert_array_equal(test.raw.squeeze(), fmd["test"].reshape(2, 2, 5, 6))
    assert_array_equal(test.reference.squeeze(), fmd["test gt"][0])
    assert "recomputes" in remarks(source)


def test_parts_of_the_fmd_download_keep_their_labels(root, fmd, opened):
    renamed = (root / "test_mix").rename(root / "scenes")
    assert opened(renamed).level.values.tolist() == [1, 4]
    assert_array_equal(opened(renamed / "raw").raw, fmd["test"][:2])
    assert opened(root / "Confocal_FISH/raw/19").source.item() == "Confocal_FISH/19"
    assert_array_equal(opened(root / "Confocal_FISH/avg2").raw, fmd["avg"][0])


def test_a_ground_truth_of_another_size_is_an_error(root, fmd, write, refusal):
    write("Confocal_FISH/gt/2/avg50.png", shape=(7, 7))
    assert "avg50.png is 7x7" in refusal(root)


def test_a_tar_file_streams_its_tiffs_and_is_never_a_target(root, tmp_path, write, opened):
    (movie,) = write("movie.tif", shape=(5, 40, 40))
    dataset = opened(pack(root, tmp_path / "held.zarr" / "root.tar"))
    assert_array_equal(dataset.raw, movie)
    with pytest.raises(StoreError, match="never written"):
        fs.save(dataset, tmp_path / "held.zarr", overwrite=True)


def test_a_tar_file_cut_between_or_within_members_is_refused(root, tmp_path, fmd, refusal):
    path = pack(root / "Confocal_FISH", tmp_path / "Confocal_FISH.tar")
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    for size in (last.offset_data + 9, last.offset + 9, last.offset):
        os.truncate(path, size)
        assert "Confocal_FISH.tar cannot be read" in refusal(path)
