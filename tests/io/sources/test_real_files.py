"""Real files, against their formats' own libraries."""

import shutil
import struct

import h5py
import mrc
import ngff_zarr
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import fmdscale as fs
from fmdscale.errors import InputError
from fmdscale.io.opening import open_groups

DIMS = {"T": "capture", "Z": "z", "C": "channel", "P": "fov", "Y": "y", "X": "x"}

# The axes of the array that tifffile gives.
TIFFS = {
    "formats/ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif": "TPYX",
    "formats/ome-tiff/master/multifile-Z1.ome.tiff": "ZYX",
    "formats/ome-tiff/multi-channel-time-series.ome.tif": "TCYX",
    "formats/ome-tiff/multi-channel-z-series.ome.tif": "CZYX",
    "formats/ome-tiff/single-channel.ome.tif": "YX",
    "formats/ome-tiff/time-series.ome.tif": "TYX",
    "formats/ome-tiff/z-series.ome.tif": "ZYX",
    "formats/tiff/12_bit_pycromanager_mda/12_bit_pycromanager_mda_NDTiffStack.tif": "TCYX",
    "formats/tiff/CH3_Fluorescence_8bit.tif": "CYX",
    "formats/tiff/Fluorescence_RGB.tif": "YXC",
    "formats/tiff/scanimage.tif": "TYX",
    "formats/tiff/shapes_hyper.tif": "YXC",
    "formats/tiff/shapes_lzw_12bps.tif": "YXC",
    "formats/tiff/shapes_lzw_tiled.tif": "YXC",
    "formats/tiff/shapes_multi_size.tif": "YXC",
    "formats/tiff/shapes_zstd.tif": "YXC",
    "formats/tiff/tifffile.imsave.bigtiff_int16.tif": "TYX",
    "formats/tiff/tifffile.imsave.imagej_float32.tif": "CYX",
    "formats/vendor/test.lsm": "CYX",
    "other-microscopes/emccd-convallaria.tif": "YX",
    "other-microscopes/lysosome-movie-1.tif": "TYX",
    "other-microscopes/lysosome-movie-2.tif": "TYX",
    "other-microscopes/scmos-tirf.tif": "ZYX",
    "other-microscopes/two-photon-calcium.tif": "TYX",
}


def assert_holds(images, axes, expected):
    assert_array_equal(images.transpose(*(DIMS[axis] for axis in axes)).values, expected, strict=True)


@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_has_the_pixels_that_tifffile_reads(data, opened, name):
    assert_holds(opened(data / name).raw, TIFFS[name], tifffile.imread(data / name))


def test_scanimage_has_every_page_of_its_file(data, opened):
    with Image.open(data / "formats/tiff/scanimage.tif") as image:
        assert opened(data / "formats/tiff/scanimage.tif").sizes["capture"] == image.n_frames


def test_pages_written_one_by_one_are_captures_and_stacks_are_fields(data, opened):
    path = data / "formats/tiff/TiffWriter.write.discontiguous_uint16.tif"
    assert_holds(opened(path).raw, "TYX", tifffile.imread(path, key=range(6)))
    path = data / "formats/tiff/TiffWriter.mixedA_uint16.tif"
    dataset = opened(path)
    assert dataset.captures.values.tolist() == [4, 2]
    assert_array_equal(dataset.raw.values.reshape(8, 3, 2)[:6], tifffile.imread(path, key=range(6)))


@pytest.mark.parametrize(
    "entry", ["companion", "companion/multifile.companion.ome", "companion/multifile-Z4.ome.tiff", "master"]
)
def test_a_set_opens_whole_from_its_folder_or_any_file(data, opened, entry):
    folder = data / "formats/ome-tiff" / entry.split("/")[0]
    planes = [np.asarray(Image.open(folder / f"multifile-Z{z}.ome.tiff")) for z in range(1, 6)]
    assert_holds(opened(data / "formats/ome-tiff" / entry).raw, "ZYX", np.stack(planes))


def test_the_images_of_a_set_are_fields_of_view(data, opened):
    folder = data / "formats/ome-tiff/multi_image_node"
    expected = np.stack([np.asarray(Image.open(path)) for path in sorted(folder.iterdir())])
    dataset = opened(folder)
    assert_holds(dataset.raw, "PCTYX", expected.reshape(3, 2, 4, 128, 128))
    assert dataset.channel.values.tolist() == ["Ch1", "Ch2"]


def test_nd2_has_the_pixels_that_its_library_reads(data, opened):
    nd2 = pytest.importorskip("nd2")
    assert_holds(
        opened(data / "formats/vendor/cluster.nd2").raw, "TZCYX", nd2.imread(data / "formats/vendor/cluster.nd2")
    )


@pytest.mark.parametrize("counted", [23, 30])
def test_a_stopped_nd2_has_its_whole_time_points(data, tmp_path, opened, counted):
    """The file is cut down to 23 of its 30 frames, with the count in its header brought up to date or not."""
    nd2, whole = pytest.importorskip("nd2"), data / "formats/vendor/cluster.nd2"
    key, content = "uiSequenceCount\0".encode("utf-16-le"), whole.read_bytes()
    content = content.replace(key + struct.pack("<I", 30), key + struct.pack("<I", counted))
    for frame in range(23, 30):
        content = content.replace(b"ImageDataSeq|%d!" % frame, b"NotAnyImages|%d!" % frame)
    (tmp_path / "a.nd2").write_bytes(content)
    assert_holds(opened(tmp_path / "a.nd2").raw, "TZCYX", nd2.imread(whole)[:2])


@pytest.mark.parametrize(
    ("scan", "planes", "times", "aspect", "line"), [(1, 512, 1, 2.409, "along z"), (2, 1, 512, 1, "along time")]
)
def test_lsm_sections_and_line_scans_are_frames(data, tmp_path, opened, remarks, scan, planes, times, aspect, line):
    """The header of an ordinary file is changed to that of such a scan."""
    with tifffile.TiffFile(whole := data / "formats/vendor/test.lsm") as tiff:
        header, content = tiff.pages.first.tags[34412].valueoffset, bytearray(whole.read_bytes())
    for layout, offset, values in (("4i", 12, (1, planes, 3, times)), ("d", 56, [1e-6]), ("H", 88, [scan])):
        struct.pack_into(f"<{layout}", content, header + offset, *values)
    (path := tmp_path / "a.lsm").write_bytes(content)
    assert_holds(opened(path).raw, "CYX", tifffile.imread(whole))
    assert opened(path).pixel_aspect == pytest.approx(aspect, rel=1e-3)
    assert line in remarks(path)


def test_micro_manager_and_scanimage_give_what_they_keep_outside_ome_xml(data, opened):
    positions = opened(data / "formats/ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif")
    assert positions.date[0] == "2018-10-03T13:54:41-07:00"
    assert opened(data / "formats/tiff/12_bit_pycromanager_mda").channel_colour.sel(channel="DAPI") == "#33FF00"
    movie = opened(data / "formats/tiff/scanimage.tif")
    assert (movie.date, movie.stage_x) == ("2014-07-30T21:10:00.731000", -16246.2)


def test_a_frame_that_nd2_cannot_find_is_an_error_and_not_zeros(data, opened, monkeypatch):
    nd2 = pytest.importorskip("nd2")
    dataset = opened(data / "formats/vendor/cluster.nd2")
    with nd2.ND2File(data / "formats/vendor/cluster.nd2") as document:
        monkeypatch.setattr(type(document._rdr), "_frame_offsets", {})
    with pytest.raises(InputError, match=r"cluster.nd2.*frame \d+ is missing"):
        dataset.compute()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("CellDivision_T3_Z5_CH2_X240_Y170_comp2.czi", (1, 2, 5, 3)),
        ("FOV7_HV110_P0500510000.czi", (1, 1, 1, 1)),
        ("WellD6-7_S2.czi", (2, 1, 1, 1)),
    ],
)
def test_czi_has_the_pixels_that_its_library_reads(data, name, sizes):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.open_czi(str(data / "formats/vendor" / name)) as document:
        frames = [document.read(scene=s, plane={"C": c, "Z": z, "T": t})[..., 0] for s, c, z, t in np.ndindex(sizes)]
    raw = fs.open_archive(data / "formats/vendor" / name, masked=False).raw
    assert tuple(raw.sizes.get(dim, 1) for dim in ("fov", "channel", "z", "capture")) == sizes
    assert_array_equal(raw.values.reshape(-1, *raw.shape[-2:]), np.stack(frames), strict=True)


def test_the_tiles_of_a_mosaic_keep_their_own_pixels_where_they_overlap(data, opened):
    czi, path = pytest.importorskip("pylibCZIrw.czi"), data / "formats/vendor/S3_1Pos_2Mosaic_T1_Z1_CH1.czi"
    tiles = opened(path).raw.values
    with czi.open_czi(str(path)) as document:
        composed = document.read(roi=(261, 0, 64, 64), scene=0)[..., 0]
    (tile,) = [tile for tile in tiles if np.array_equal(tile[8:-8, 8:-8], composed[8:-8, 8:-8])]
    assert len(tiles) == 28
    assert not np.array_equal(tile, composed)


def test_raw_airyscan_has_every_detector_element(data, opened):
    czi, path = pytest.importorskip("pylibCZIrw.czi"), data / "formats/vendor/LSM880_AiryScan.czi"
    with czi.open_czi(str(path)) as document:
        frames = [document.read(plane={"C": c, "H": h})[..., 0] for c in range(8) for h in range(32 if c < 4 else 1)]
    assert_array_equal(opened(path).raw, frames)


def test_leica_xz_scans_have_the_pixels_that_their_library_reads(data):
    liffile, path = pytest.importorskip("liffile"), data / "formats/vendor/xz-example.lif"
    for number, (dataset, axes) in enumerate(
        zip(open_groups(path, masked=False).values(), ["TCYX", "ZCYX", "CYX"], strict=True)
    ):
        assert_holds(dataset.raw.squeeze(), axes, liffile.imread(path, number))


def test_deltavision_and_hdf5_have_the_pixels_and_sizes_that_their_libraries_read(data, opened):
    with mrc.DVFile(data / "formats/other/toxo.dv") as file:
        dataset = opened(data / "formats/other/toxo.dv")
        assert_holds(dataset.raw, "CZYX", file.asarray())
        assert (dataset.pixel_size, dataset.z_step) == (file.voxel_size.x, file.voxel_size.z)
    for name, axes in (("example.h5", "YXT"), ("example-volume.h5", "TZYXC")):
        with h5py.File(data / "formats/other" / name) as file:
            assert_holds(opened(data / "formats/other" / name).raw, axes, file["imaging"][()])


@pytest.mark.parametrize(
    ("folder", "labels", "file", "scales"),
    [
        ("imagexpress", {"sample": "E08", "fov": 2, "z": 1}, "*/*/ZStep_2/*E08_s2E*", (1.3668, 5, np.nan)),
        (
            "imagexpress-exported",
            {"sample": "B03", "fov": 1, "channel": "DAPI", "capture": 1},
            "*2/*B03_s1_w1*",
            (1.3672, np.nan, 26.343),
        ),
        ("cellvoyager", {"sample": "E03", "fov": 3, "channel": "2", "z": 2}, "*E03*F003*Z03C02*", (0.325, 3, np.nan)),
    ],
)
def test_a_plate_has_its_files_in_their_places(data, opened, folder, labels, file, scales):
    (path,), site = (data / "formats/plates" / folder).glob(file), opened(data / "formats/plates" / folder).sel(labels)
    assert_array_equal(site.raw, tifffile.imread(path))
    found = [site[name].item() for name in ("pixel_size", "z_step", "frame_interval")]
    assert found == pytest.approx(scales, rel=0.05, nan_ok=True)


def test_metamorph_wavelengths_with_and_without_planes_are_all_read(data):
    folder = data / "formats/other/metamorph"
    flat, deep = (dataset.squeeze() for dataset in open_groups(folder).values())
    assert_array_equal(flat.raw[1], tifffile.imread(next(folder.glob("*640_s2*"))))
    assert_array_equal(deep.raw[1].sel(channel="Conf488"), tifffile.imread(next(folder.glob("*488_s2*"))))
    assert dict(deep.sizes) == {"fov": 2, "channel": 2, "z": 5, "y": 3, "x": 2}


def test_lif_has_the_pixels_that_its_library_reads(data):
    liffile = pytest.importorskip("liffile")
    path = data / "formats/vendor/LeicaLASX_wavelength-sweep_example.lif"
    groups = open_groups(path, masked=False).values()
    for number, (dataset, axes) in enumerate(zip(groups, ["CYX", "CYX", "TCZYX"], strict=True)):
        assert_holds(dataset.raw.squeeze(), axes, liffile.imread(path, number))


@pytest.mark.parametrize(("name", "axes"), [("image-02.zarr", "YX"), ("image-03.zarr", "ZYX")])
def test_ome_zarr_has_the_pixels_that_ngff_zarr_reads(data, opened, name, axes):
    path = data / "formats/ome-zarr" / name
    assert_holds(opened(path).raw, axes, np.asarray(ngff_zarr.from_ngff_zarr(str(path)).images[0].data))


def test_a_plates_wells_are_samples_and_its_unstored_chunks_are_named(data, opened, remarks):
    path = data / "formats/ome-zarr/plate-01.zarr"
    assert opened(path)["sample"].values.tolist() == ["A1", "A2", "B1", "B2"]
    assert "lacks 400 of its chunks" in remarks(path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("formats/ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif", (5.2304, np.nan, 5)),
        ("formats/tiff/scanimage.tif", (np.nan, np.nan, 1 / 8.138)),  # 72 dpi
        ("formats/vendor/cluster.nd2", (0.16781, 0.5, 10.6475)),
        ("formats/vendor/test.lsm", (0.41513, np.nan, np.nan)),
        ("formats/vendor/WellD6-7_S2.czi", (0.1, np.nan, np.nan)),
        ("other-microscopes/lysosome-movie-1.tif", (1 / 7.739899, np.nan, np.nan)),
        ("other-microscopes/emccd-convallaria.tif", (np.nan, np.nan, np.nan)),  # 1 cm
        ("other-microscopes/scmos-tirf.tif", (np.nan, np.nan, np.nan)),  # 1 inch
    ],
)
def test_scales_are_in_micrometres_and_seconds(data, name, expected):
    dataset = fs.open_archive(data / name)
    found = [dataset[name].values.flat[0] for name in ("pixel_size", "z_step", "frame_interval")]
    assert found == pytest.approx(expected, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    "name",
    [
        "ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif",
        "ome-tiff/time-series.ome.tif",
        "tiff/CH3_Fluorescence_8bit.tif",
        "tiff/scanimage.tif",
        "tiff/shapes_zstd.tif",
        "vendor/CellDivision_T3_Z5_CH2_X240_Y170_comp2.czi",
        "vendor/LeicaLASX_wavelength-sweep_example.lif",
        "vendor/cluster.nd2",
        "vendor/test.lsm",
    ],
)
def test_a_truncated_file_is_named(data, tmp_path, name, share):
    whole = data / "formats" / name
    (cut := tmp_path / whole.name).write_bytes(whole.read_bytes()[: int(share * whole.stat().st_size)])
    with pytest.raises(InputError, match=whole.name):
        [dataset.compute() for dataset in open_groups(cut).values()]


@pytest.mark.parametrize(
    ("folder", "member"),
    [
        ("ome-tiff/master", "multifile-Z1.ome.tiff"),
        ("ome-tiff/master", "multifile-Z3.ome.tiff"),
        ("ome-tiff/companion", "multifile.companion.ome"),
        ("tiff/12_bit_pycromanager_mda", "NDTiff.index"),
    ],
)
def test_a_missing_member_of_a_set_is_named(data, tmp_path, refusal, folder, member):
    shutil.copytree(data / "formats" / folder, tmp_path / "set", ignore=shutil.ignore_patterns(member))
    assert f"{member} is missing" in refusal(tmp_path / "set")


def test_the_fmd_folder_gives_the_main_set_and_the_test_set(data):
    def read(path):
        return np.asarray(Image.open(data / "fmd" / path))

    main, test = open_groups(data / "fmd", masked=False).values()
    stack = main.sel(modality="Confocal", sample="BPAE_B", fov=2)
    assert_array_equal(stack.raw[17], read("Confocal_BPAE_B/raw/2/HV110_P0500510017.png"))
    assert_array_equal(stack.reference, read("Confocal_BPAE_B/gt/2/avg50.png"))
    scene = test.sel(modality="TwoPhoton", sample="MICE", fov=19)
    assert test.level.values.tolist() == [1, 2, 4, 8, 16]
    assert_array_equal(scene.raw.sel(level=8)[2], read("test_mix/avg8/TwoPhoton_MICE_3.png"))
    assert_array_equal(scene.reference, read("test_mix/gt/TwoPhoton_MICE_4.png"))


def test_a_damaged_companion_is_named_and_not_the_file_that_points_to_it(data, tmp_path, refusal):
    shutil.copytree(data / "formats/ome-tiff/companion", tmp_path / "set", copy_function=shutil.copyfile)
    (tmp_path / "set/multifile.companion.ome").write_text("<OME")
    assert "multifile.companion.ome cannot be read" in refusal(tmp_path / "set/multifile-Z2.ome.tiff")


def test_micro_manager_without_ome_xml_follows_its_index(data, tmp_path, opened):
    original = data / "formats/ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif"
    (path := tmp_path / original.name).write_bytes(original.read_bytes().replace(b"<OME ", b"<--- "))
    assert_holds(opened(path).raw, "TPYX", tifffile.imread(original))
    assert opened(path).pixel_size.values == pytest.approx(5.2304, rel=1e-3)
