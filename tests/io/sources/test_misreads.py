"""Files that would lose frames, gain false ones or put them on the wrong axis if they were read the obvious way."""

import json
import os
import struct
import tarfile

import h5py
import mrcfile
import ngff_zarr
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from tests.io.sources.builders import VOLUMES, write_ndtiff, write_ome, write_scanimage


@pytest.mark.parametrize(
    ("name", "numbers", "dim"),
    [
        ("exp - C={}.tif", (0, 1), "channel"),
        ("cell_{}nm.tif", (450, 525, 600), "channel"),
        ("cell_{}.tif", (405, 488, 561), "channel"),
        ("a_cam{}.tif", (1, 2), "channel"),
        ("a_Z={}.tif", (0, 1, 2), "z"),
        ("slice{}.tif", (1, 2, 3), "z"),
        ("Export-01_m{}_ORG.tif", (1, 2, 3), "fov"),
        ("0m{}s.tif", (10, 20, 30), "capture"),
        ("t{}.tif", (514, 515), "capture"),
        ("cell_{}.tif", (487, 488, 489), "capture"),
    ],
)
def test_a_number_counts_what_the_name_says(tmp_path, pixels, opened, name, numbers, dim):
    for number, frame in zip(numbers, frames := pixels(len(numbers), 5, 6), strict=True):
        tifffile.imwrite(tmp_path / name.format(number), frame)
    assert_array_equal(opened(tmp_path).raw.transpose(dim, "y", "x"), frames)


def test_a_short_movie_that_tifffile_saved_as_colours_gets_a_line(tmp_path, pixels, opened, remarks):
    tifffile.imwrite(path := tmp_path / "a.tif", movie := pixels(3, 5, 6), photometric="rgb", planarconfig="separate")
    assert "say so with --axes" in remarks(path)
    assert_array_equal(opened(path, axes="TYX").raw.transpose("capture", ...), movie)
    assert not remarks(path, axes="TYX")


def test_an_ome_image_with_no_planes_does_not_take_those_of_another(tmp_path, pixels, opened, remarks):
    path = write_ome(tmp_path / "a.ome.tif", movie := pixels(2, 5, 6), [(0, 0, 0), (1, 0, 0)], (2, 1, 1))
    xml = tifffile.tiffcomment(path)
    empty = xml[xml.index("<Image") : xml.index("<TiffData")].replace("Image:0", "Image:1")
    tifffile.tiffcomment(path, xml.replace("</OME>", f'{empty}<TiffData PlaneCount="0"/></Pixels></Image></OME>'))
    assert_array_equal(opened(path).raw, movie)
    assert "Image:1 without TIFF pages" in remarks(path)


@pytest.mark.parametrize("claimed", [3, 8])
def test_an_mrc_file_with_a_stale_count_has_all_its_frames(tmp_path, pixels, opened, remarks, claimed):
    mrcfile.write(path := tmp_path / "a.mrc", volume := pixels(5, 6, 7))
    path.write_bytes((content := path.read_bytes())[:8] + struct.pack("<i", claimed) + content[12:])
    assert_array_equal(opened(path).raw, volume)
    assert f"has 5 frames, where its header claims {claimed}" in remarks(path)


def multiscale(*paths):
    axes = [{"name": name, "type": "space"} for name in "yx"]
    return {"axes": axes, "datasets": [{"path": path} for path in paths]}


def test_every_scene_of_an_ome_zarr_group_is_read_once(tmp_path, pixels, opened):
    group, frames = zarr.open_group(tmp_path / "a.zarr", mode="w"), pixels(2, 6, 8)
    group["a"], group["half"], group["b"] = frames[0], frames[0, ::2, ::2], frames[1]
    group.attrs["ome"] = {
        "multiscales": [multiscale("a", "half"), multiscale("a"), multiscale("half"), multiscale("b")]
    }
    assert_array_equal(opened(tmp_path / "a.zarr").raw, frames)


def test_wells_whose_rows_are_numbers_stay_apart(tmp_path, pixels, opened):
    plate, frames = zarr.open_group(tmp_path / "a.zarr", mode="w"), pixels(2, 6, 8)
    plate.attrs["ome"] = {"plate": {"wells": [{"path": "1/11"}, {"path": "11/1"}]}}
    for well, frame in zip(("1/11", "11/1"), frames, strict=True):
        plate.create_group(well, attributes={"ome": {"well": {"images": [{"path": "0"}]}}})
        plate.create_group(f"{well}/0", attributes={"ome": {"multiscales": [multiscale("0")]}})["0"] = frame
    assert_array_equal(opened(tmp_path / "a.zarr").raw.sel(sample=["1-11", "11-1"]), frames)


def test_ome_zarr_0_6_has_its_axes_and_scale(tmp_path, pixels, opened):
    scale, units = {"z": 2, "y": 0.3, "x": 0.3}, dict.fromkeys("zyx", "micrometer")
    image = ngff_zarr.to_ngff_image(volume := pixels(3, 6, 8), dims=list("zyx"), scale=scale, axes_units=units)
    ngff_zarr.to_ngff_zarr(str(tmp_path / "a.zarr"), ngff_zarr.to_multiscales(image, scale_factors=[]), version="0.6")
    dataset = opened(tmp_path / "a.zarr")
    assert_array_equal(dataset.raw, volume)
    assert (dataset.pixel_size, dataset.z_step) == (0.3, 2)


@pytest.mark.parametrize(
    ("attrs", "dims"),
    [
        ({"axistags": json.dumps({"axes": [{"key": key} for key in "xyz"]})}, ("x", "y", "z")),
        ({"element_size_um": [2, 0.3, 0.3]}, ("z", "y", "x")),
    ],
)
def test_hdf5_volumes_of_ilastik_and_fiji_have_their_axes(tmp_path, pixels, opened, attrs, dims):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=(volume := pixels(9, 10, 11))).attrs.update(attrs)
    assert_array_equal(opened(tmp_path / "a.h5").raw.transpose(*dims), volume)


def test_hdf5_files_that_are_whole_but_out_of_reach_are_not_called_damaged(tmp_path, pixels, refusal):
    with h5py.File(tmp_path / "a.h5", "w") as file, h5py.File(tmp_path / "b.h5", "w") as other:
        file.create_dataset("packed", (2, 9, 9), "u2", chunks=(1, 9, 9), compression=39999, allow_unknown_filter=True)
        other["movie"], file["link"] = pixels(2, 9, 9), h5py.ExternalLink("b.h5", "movie")
    assert "pip install hdf5plugin" in refusal(tmp_path / "a.h5", dataset="packed")
    assert "points to pixels in other files" in refusal(tmp_path / "a.h5", dataset="link")


@pytest.mark.parametrize("kind", ["tar", "set"])
def test_a_tar_file_or_a_set_that_is_being_copied_does_not_stop_the_others(tmp_path, pixels, opened, refusal, kind):
    tifffile.imwrite(tmp_path / "good.tif", movie := pixels(2, 40, 40))
    if kind == "tar":
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.add(tmp_path / "good.tif", "a.tif")
        os.truncate(tmp_path / "a.tar", 3000)
    else:
        (write_ndtiff(tmp_path / "a", movie, [{"time": 0}, {"time": 1}]) / "NDTiff.index").unlink()
    assert_array_equal(opened(tmp_path).raw, movie)
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    assert ("Restore it" if kind == "tar" else "is missing") in refusal(tmp_path)


def test_scanimage_time_stamps_follow_their_frames_across_files(tmp_path, pixels, opened):
    pages = pixels(12, 5, 6)
    for number, span in enumerate((slice(0, 5), slice(5, 12)), 1):
        write_scanimage(tmp_path / f"a_0000{number}.tif", pages[span], VOLUMES, span.start + 1, is_stamped=True)
    assert_allclose(opened(tmp_path).time_stamp.transpose("capture", "z"), np.arange(12).reshape(4, 3) / 30, atol=1e-6)


def test_micro_manager_2_has_its_colours_beside_the_images(tmp_path, pixels, opened):
    folder = write_ndtiff(tmp_path / "a", pixels(2, 5, 6), [{"channel": "A"}, {"channel": "B"}])
    shown = [
        {"Channel": {"scalar": name}, "Color": {"scalar": {"Components": colour}}}
        for name, colour in (("B", [1, 0.2, 0]), ("A", [0, 0, 1]))
    ]
    (folder / "DisplaySettings.json").write_text(json.dumps({"map": {"ChannelSettings": {"array": shown}}}))
    assert opened(folder).channel_colour.values.tolist() == ["#0000FF", "#FF3300"]
    (folder / "DisplaySettings.json").write_text("[")
    assert "channel_colour" not in opened(folder).coords
