"""Mirrored folders and the FMD layout."""

import shutil

import imageio.v3 as iio
import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale.io.storage.local import LocalPath
from tests.exports.samples import pixels, read_tczyx, screen, visible_files, write_frames, write_movie


@pytest.mark.parametrize("through_archive", [False, True])
def test_a_folder_is_mirrored_file_for_file(tmp_path, small_blocks, cli, through_archive):
    source, out = tmp_path / "in", tmp_path / "out"
    frames = write_frames(source / "day 1/frames", pixels(5, 4, 6, dtype="uint8"))
    colours = write_frames(source / "day 1/colour", pixels(3, 4, 6, 3, dtype="uint8"))
    movie = write_movie(source / "día 2/Cell [1].TIF", pixels(3, 7, 5))
    if through_archive:
        fs.ingest(source, source := tmp_path / "in.zarr")
    assert cli("export", source, out).error is None
    expected = {"día 2/Cell [1].TIF": movie}
    expected |= {f"day 1/frames/t{i + 8}.tif": frame for i, frame in enumerate(frames)}
    expected |= {f"day 1/colour/t{i + 8}.tif": np.moveaxis(frame, -1, 0) for i, frame in enumerate(colours)}
    assert visible_files(out) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(tifffile.imread(out / name), values, strict=True)


def test_captures_that_no_longer_match_their_files_are_merged(tmp_path):
    frames = write_frames(tmp_path / "in/a", pixels(4, 4, 6, dtype="uint8"))
    raw = fs.open_archive(tmp_path / "in").raw
    fs.save(raw.isel(capture=slice(None, None, -1)), tmp_path / "reversed")
    fs.save(fs.average(raw, 2, "bin"), tmp_path / "binned", format="ome.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "reversed/a/t8_merged.tif"), frames[::-1])
    assert visible_files(tmp_path / "binned") == ["a/t8_merged.ome.tif"]


@pytest.mark.parametrize("captures", [1, 2, 3])
def test_channels_in_files_of_their_own_stay_there(tmp_path, cli, captures):
    places = np.ndindex(2, captures)
    frames = {f"A1_w{w + 1}_t{t + 1}.tif": pixels(4, 6, seed=10 * w + t) for w, t in places}
    for name, frame in frames.items():
        write_movie(tmp_path / "in" / name, frame, "YX")
    command = "export", tmp_path / "in", tmp_path / "out", "--pattern", "{sample}_w{channel}_t{capture}.tif"
    assert cli(*command, "--select", "channel=2").error is None
    assert "wrote 1 block, and kept 1" in cli(*command).err
    assert visible_files(tmp_path / "out") == sorted(frames)
    for name, frame in frames.items():
        np.testing.assert_array_equal(tifffile.imread(tmp_path / "out" / name), frame)


@pytest.mark.parametrize("field", ["channel", "z"])
def test_as_many_files_as_captures_are_not_taken_for_captures(tmp_path, cli, field):
    movies = [write_movie(tmp_path / f"in/A_{n}.tif", pixels(2, 4, 6, seed=n)) for n in (1, 2)]
    cli("export", tmp_path / "in", tmp_path / "out", "--pattern", f"{{sample}}_{{{field}}}.tif")
    assert visible_files(tmp_path / "out") == ["A_1_merged.tif"]
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/A_1_merged.tif"), np.stack(movies, axis=1))


def test_the_series_of_one_file_get_a_file_each(tmp_path):
    images = screen().rename(sample="fov").assign_coords(fov=[1, 2], files=("fov", ["wells.lif"] * 2))
    fs.save(images, tmp_path / "out")
    assert visible_files(tmp_path / "out") == ["wells_fov1.tif", "wells_fov2.tif"]


@pytest.mark.parametrize("through_archive", [False, True])
def test_a_selection_gets_the_names_that_it_has_in_the_whole(tmp_path, cli, through_archive):
    source = tmp_path / "in"
    for name, height in {"twin.tif": 4, "case.tif": 4, "CASE.tif": 5}.items():
        write_movie(source / name, pixels(2, height, 6))
    iio.imwrite(source / "twin.png", pixels(4, 6, dtype="uint8"))
    with tifffile.TiffWriter(source / "series.ome.tif") as tiff:
        for height in (4, 4, 7):  # the last is in another group
            tiff.write(pixels(2, height, 6), photometric="minisblack", metadata={"axes": "TYX"})
    if through_archive:
        fs.ingest(source, source := tmp_path / "in.zarr")
    assert cli("export", source, tmp_path / "whole").error is None
    count = len(whole := visible_files(tmp_path / "whole"))
    assert count == len(list((tmp_path / "in").iterdir())) + 2
    for fov in range(1, count + 1):
        assert cli("export", source, tmp_path / "parts", "--select", f"fov={fov}").error is None
    assert visible_files(tmp_path / "parts") == whole
    assert "wrote 0 blocks" in cli("export", source, tmp_path / "parts").err


LABELS = st.sampled_from(
    ["../x", "..", "/etc/x", "_", "a/b", "a_b", "A_B", "<b>", "", ".fmdscale-export", "OME", "é" * 300]
)


@pytest.mark.parametrize("target", ["out", "out.ome.zarr"])
@given(labels=st.lists(LABELS | st.text(max_size=3), min_size=2, max_size=4, unique=True), as_files=st.booleans())
def test_any_labels_stay_inside_the_target_and_apart(tmp_path_factory, target, labels, as_files):
    images, parent = screen(range(len(labels)), captures=1), tmp_path_factory.mktemp("labels")
    labels = np.array(labels, object)
    fs.save(
        images.assign_coords(files=("sample", labels)) if as_files else images.assign_coords(sample=labels),
        parent / target,
    )
    assert [path.name for path in parent.iterdir()] == [target]
    written = [name for name in visible_files(parent / target) if name.endswith((".tif", "/0/zarr.json"))]
    assert len({name.casefold() for name in written}) == len(labels)


def test_the_fmd_layout_has_five_levels_and_a_ground_truth(tmp_path, blocks_of):
    frames = pixels(17, 4, 6, dtype="uint8")
    coords = {"modality": "Confocal", "sample": "BPAE", "fov": 3, "channel": ["B"]}
    with blocks_of(9):
        fs.save(xr.DataArray(frames[None], coords, ("channel", "capture", "y", "x")), tmp_path / "out", format="fmd")
    folder = tmp_path / "out/Confocal_BPAE_B"
    for name, n in {"raw": 1, "avg2": 2, "avg4": 4, "avg8": 8, "avg16": 16}.items():
        means = np.mean([np.roll(frames, -i, axis=0) for i in range(n)], axis=0)
        np.testing.assert_array_equal(list(map(iio.imread, sorted((folder / name / "3").iterdir()))), np.rint(means))
    np.testing.assert_array_equal(iio.imread(folder / "gt/3/avg17.png"), np.rint(frames.mean(axis=0)))


def test_the_fmd_layout_refuses_floats_and_planes(tmp_path):
    with pytest.raises(fs.InputError, match="cannot hold float32"):
        fs.save(screen(), tmp_path / "out", format="fmd")
    with pytest.raises(fs.InputError, match="no place for the dimension z"):
        fs.save(screen().rename(capture="z"), tmp_path / "out", format="fmd", dtype="uint8")


def test_the_fmd_layout_matches_the_data_sets_own_files(tmp_path, data):
    source = data / "fmd/Confocal_BPAE_B"
    corner = fs.open_archive(source, masked=False).sel(fov=[1]).isel(y=slice(40), x=slice(40))
    fs.save(corner, tmp_path / "out", format="fmd")
    ours = tmp_path / "out/Confocal_BPAE_B"
    np.testing.assert_array_equal(iio.imread(ours / "gt/1/avg50.png"), iio.imread(source / "gt/1/avg50.png")[:40, :40])
    for theirs in (source / "avg16/1").iterdir():
        difference = iio.imread(ours / f"avg16/1/{theirs.stem[-4:]}.png").astype(int) - iio.imread(theirs)[:40, :40]
        assert abs(difference).max() <= 1
        assert (difference != 0).mean() < 1 / 16  # only where a mean is exactly a half
    np.testing.assert_array_equal(fs.open_archive(ours).raw, corner.raw)


def test_the_fmd_test_set_is_written_as_it_was_read(tmp_path, cli):
    for i, level in enumerate(["raw", "avg2", "gt"]):
        (tmp_path / "in/test_mix" / level).mkdir(parents=True)
        for capture in (1, 2):
            frame = pixels(4, 6, dtype="uint8", seed=i if level == "gt" else 10 * capture + i)
            iio.imwrite(tmp_path / f"in/test_mix/{level}/Confocal_FISH_{capture}.png", frame)
    assert cli("export", tmp_path / "in", tmp_path / "out", "--format", "fmd").error is None
    assert visible_files(tmp_path / "out") == visible_files(tmp_path / "in")
    for name in visible_files(tmp_path / "in"):
        np.testing.assert_array_equal(iio.imread(tmp_path / "out" / name), iio.imread(tmp_path / "in" / name))


def test_pixels_that_imagej_lacks_are_mirrored_as_ome_tiff(tmp_path):
    fs.save(images := screen().astype("float64") / 7, tmp_path / "out")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/B.ome.tif"), images[1].values, strict=True)


def test_a_copied_export_is_kept_and_mended_only_where_nothing_is_at_stake(tmp_path):
    def export(target, **options):
        return fs.save(fs.open_archive(tmp_path / "in", masked=False), tmp_path / target, **options)

    frames = write_frames(tmp_path / "in/a", pixels(3, 4, 6, dtype="uint8"))
    export("out")
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    assert export("copy").written == 0
    (tmp_path / "copy/a/t8.tif").unlink()  # its block's other files have new times, so they may have been edited
    with pytest.raises(fs.StoreError, match=r"t9\.tif is not as fmdscale wrote it"):
        export("copy")
    assert export("copy", replace=True).written == 1
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "copy/a/t8.tif"), frames[0])


def test_an_overwrite_that_dies_while_it_moves_files_in_loses_none_of_them(tmp_path, monkeypatch):
    out, move, new = tmp_path / "out.ome.zarr", LocalPath.move_to, pixels(2, 5, 6)
    fs.save(screen(), out)

    def move_and_die(file, target):
        move(file, target)
        if target.url == (out / "zarr.json").as_posix():  # a name that the old collection had too
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalPath, "move_to", move_and_die)
        fs.save(new, out, overwrite=True)
    assert fs.save(new, out, overwrite=True).written == 0
    np.testing.assert_array_equal(read_tczyx(out)[:, 0, 0], new)
    assert {name.partition("/")[0] for name in visible_files(out)} == {"0", "zarr.json"}
