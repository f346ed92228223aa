"""Acquisitions that were stopped, skipped frames, have uneven channels or are still being written."""

import os

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fmdscale.io.opening import open_groups
from tests.io.sources.builders import write_lif, write_ndtiff, write_ome

TZC = ("capture", "z", "channel", "y", "x")


@pytest.mark.parametrize("written", range(18, 25))
def test_a_stopped_ome_tiff_gives_its_whole_time_points(tmp_path, pixels, opened, remarks, written):
    movie = pixels(10, 3, 2, 5, 6)
    places = list(np.ndindex(10, 3, 2))[:written]
    path = write_ome(tmp_path / "a.ome.tif", movie.reshape(-1, 5, 6)[:written], places, (10, 3, 2))
    assert_array_equal(opened(path).raw.transpose(*TZC).values, movie[: written // 6], strict=True)
    assert f"has {written} frames, where its header claims 60" in remarks(path)
    assert ("time point is left out" in remarks(path)) == bool(written % 6)


@given(skipped=st.sets(st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=5))
def test_a_skipped_frame_is_nan_and_moves_no_other(tmp_path_factory, pixels, opened, skipped):
    movie, places = pixels(5, 2, 2, 3, 4), [place for place in np.ndindex(5, 2, 2) if place not in skipped]
    path = write_ome(tmp_path_factory.mktemp("gaps") / "a.ome.tif", movie[*np.transpose(places)], places, (5, 2, 2))
    expected = movie.astype("f4")
    expected[*np.transpose(list(skipped))] = np.nan
    assert_array_equal(opened(path).raw.transpose(*TZC), expected[min(places)[0] :])


def test_a_channel_without_a_z_stack_goes_into_its_own_group_under_its_name(tmp_path, pixels):
    places = [(t, z, c) for t, z, c in np.ndindex(2, 3, 2) if c == 0 or z == 1]
    names = '<Channel Name="GFP"/><Channel Name="DIC"/>'
    groups = open_groups(write_ome(tmp_path / "a.ome.tif", pages := pixels(8, 5, 6), places, (2, 3, 2), names))
    assert sorted(groups) == ["5x6-uint16-DIC", "5x6-uint16-GFP-z3"]
    assert_array_equal(groups["5x6-uint16-DIC"].raw.squeeze(), pages[[2, 6]])
    assert_array_equal(groups["5x6-uint16-GFP-z3"].raw.squeeze(), pages[[[0, 4], [1, 5], [3, 7]]])


def test_pages_after_those_that_ome_xml_counts_are_later_time_points(tmp_path, pixels, opened):
    path = write_ome(tmp_path / "a.ome.tif", pages := pixels(10, 5, 6), list(np.ndindex(2, 1, 2)), (2, 1, 2))
    assert_array_equal(opened(path).raw.transpose("capture", "channel", ...), pages.reshape(5, 2, 5, 6))


def test_a_position_that_was_skipped_once_keeps_its_times(tmp_path, pixels, opened, remarks):
    labels = [{"time": t, "position": p} for t in range(3) for p in range(2)]
    folder = write_ndtiff(tmp_path / "a", (frames := pixels(6, 5, 6))[1:], labels[1:])
    expected = frames.astype("f4")
    expected[0] = np.nan
    assert_array_equal(opened(folder).raw.transpose("capture", "fov", ...), expected.reshape(3, 2, 5, 6))
    assert "They are NaN" in remarks(folder)


def test_positions_that_a_stop_left_with_fewer_time_points_keep_their_pixel_type(tmp_path, pixels, opened):
    labels = [{"time": t, "position": p} for t in range(3) for p in range(2)]
    dataset = opened(write_ndtiff(tmp_path / "a", frames := pixels(5, 5, 6), labels[:5]))
    assert dataset.captures.values.tolist() == [3, 2]
    assert_array_equal(dataset.raw[0].values, frames[::2], strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_ndtiff_has_the_pixel_type_of_its_index(tmp_path, pixels, opened, dtype):
    folder = write_ndtiff(tmp_path / "a", movie := pixels(3, 5, 6, dtype=dtype), [{"time": t} for t in range(3)])
    assert_array_equal(opened(folder).raw.values, movie, strict=True)


@pytest.mark.parametrize("claimed", [2, 9])
@pytest.mark.parametrize("header", ["ImageJ=1.53\nimages={0}\nframes={0}\n", '{{"shape": [{0}, 8, 8]}}'])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_all_pages_are_read_whatever_a_stale_header_counts(
    tmp_path, pixels, opened, remarks, claimed, header, compression
):
    options = {"description": header.format(claimed), "metadata": None, "compression": compression}
    tifffile.imwrite(path := tmp_path / "a.tif", movie := pixels(5, 8, 8), **options)
    assert_array_equal(opened(path).raw, movie)
    assert f"has 5 frames, where its header claims {claimed}" in remarks(path)


def test_a_stale_hyperstack_keeps_its_channels_and_planes(tmp_path, pixels, opened):
    header = "ImageJ=1.53\nimages=60\nchannels=2\nslices=3\nframes=10\n"
    tifffile.imwrite(tmp_path / "a.tif", pages := pixels(20, 8, 8), description=header, metadata=None)
    assert_array_equal(opened(tmp_path / "a.tif").raw.transpose(*TZC), pages[:18].reshape(3, 3, 2, 8, 8))


def test_an_xz_scan_has_frames_whose_rows_run_along_z(tmp_path, pixels, opened):
    movie = pixels(5, 9, 11, dtype="u1")
    lif = write_lif(tmp_path / "a.lif", movie, [(1, 11, 1e-6), (3, 9, 4e-6), (4, 5, 8)])
    sizes = {"PhysicalSizeX": 0.1, "PhysicalSizeY": 0.1, "PhysicalSizeZ": 0.5, "TimeIncrement": 2}
    tifffile.imwrite(ome := tmp_path / "a.ome.tif", movie[:, :, None], metadata={"axes": "TZYX", **sizes})
    for dataset in (opened(lif), opened(ome)):
        assert dataset.raw.dims == ("capture", "y", "x")
        assert_array_equal(dataset.raw, movie)
        found = [dataset[name].item() for name in ("pixel_size", "pixel_aspect", "frame_interval")]
        assert found == pytest.approx([0.1, 5, 2])


def test_a_stopped_lif_gives_its_whole_time_points(tmp_path, pixels, opened, remarks):
    volumes = pixels(4, 2, 5, 6, dtype="u1")
    path = write_lif(tmp_path / "a.lif", volumes.ravel()[:-7], [(1, 6, 1e-6), (2, 5, 1e-6), (3, 2, 1e-6), (4, 9, 8)])
    assert_array_equal(opened(path).raw.transpose("capture", ...), volumes[:3])
    assert "stopped after 3 of its 9" in remarks(path)


def test_a_file_that_is_being_written_does_not_stop_the_others_but_old_damage_does(
    tmp_path, pixels, opened, remarks, refusal
):
    tifffile.imwrite(tmp_path / "a.tif", movie := pixels(5, 8, 8))
    (tmp_path / "b.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:400])
    assert_array_equal(opened(tmp_path).raw, movie)
    assert "Left out b.tif: not whole, and changed minutes ago" in remarks(tmp_path)
    assert "Restore it" in refusal(tmp_path / "b.tif")
    os.utime(tmp_path / "b.tif", (1, 1))
    assert "b.tif cannot be read" in refusal(tmp_path)


def test_only_the_last_frames_of_a_stack_can_be_still_being_written(tmp_path, pixels, opened, refusal):
    for t, frame in enumerate(movie := pixels(4, 8, 8)):
        tifffile.imwrite(tmp_path / f"t{t}.tif", frame)
    os.truncate(tmp_path / "t3.tif", 0)
    assert_array_equal(opened(tmp_path).raw, movie[:3])
    os.truncate(tmp_path / "t1.tif", 0)
    assert "t1.tif cannot be read" in refusal(tmp_path)
