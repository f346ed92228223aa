"""What other programs read from our files."""

import ngff_zarr
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import example, given
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale.io.writers import tiff as tiff_writer
from tests.exports.samples import DIMS, hyperstack, pixels, read_tczyx, screen, write_movie

SUFFIXES = [".tif", ".ome.tif", ".ome.zarr"]
AWKWARD = ['<b>"GFP" & {co}', "Hoechst µ"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4)),
    dtype=st.sampled_from(["uint8", "int8", ">u2", "int16", "float32"]),
    order=st.permutations(DIMS),
    frames_in_block=st.sampled_from([2, 5, 100]),
)
@example(shape=(2, 3, 2, 3, 1), dtype="uint8", order=DIMS, frames_in_block=100)
@example(shape=(1, 1, 3, 1, 3), dtype="uint8", order=DIMS, frames_in_block=100)
def test_every_pixel_keeps_its_place(tmp_path_factory, blocks_of, suffix, shape, dtype, order, frames_in_block):
    values, path = pixels(*shape, dtype=dtype), tmp_path_factory.mktemp("places") / f"out{suffix}"
    with blocks_of(frames_in_block):
        fs.save(hyperstack(values).transpose(*order), path)
    np.testing.assert_array_equal(read_tczyx(path), values)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_frames_of_several_tiles_keep_every_pixel_too(tmp_path, suffix):
    values = pixels(2, 1, 1, 1025, 1027)
    fs.save(hyperstack(values), tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(read_tczyx(tmp_path / f"out{suffix}"), values)


def test_imagej_gets_the_scale_and_channel_names(tmp_path):
    fs.save(hyperstack(pixels(3, 4, 2, 5, 6), AWKWARD), tmp_path / "out.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        found = tiff.imagej_metadata
        assert (tiff.series[0].axes, tiff.series[0].dtype) == ("TZCYX", "uint16")
        assert tiff.pages.first.resolution == (4, 2)
    assert (found["unit"], found["spacing"], found["finterval"]) == ("um", 1.5, 0.04)
    assert found["Labels"] == AWKWARD * 12


def test_ome_tiff_gets_the_scale_and_channel_names(tmp_path):
    ome_types = pytest.importorskip("ome_types")
    images = hyperstack(pixels(3, 4, 2, 5, 6), AWKWARD).assign_coords(sample="</Image>\x07")
    fs.save(images, tmp_path / "out.ome.tif")
    (image,) = ome_types.from_tiff(tmp_path / "out.ome.tif").images
    found = image.pixels
    assert (found.physical_size_x, found.physical_size_y, found.physical_size_z) == (0.25, 0.5, 1.5)
    assert (found.time_increment, found.time_increment_unit.value, found.physical_size_x_unit.value) == (
        0.04,
        "s",
        "µm",
    )
    assert [channel.name for channel in found.channels] == AWKWARD
    assert image.name == "sample=</Image>\ufffd"


def test_ome_zarr_is_valid_and_gets_the_scale_and_channel_names(tmp_path):
    fs.save(hyperstack(pixels(3, 4, 2, 5, 6), AWKWARD), tmp_path / "out.ome.zarr")
    found = ngff_zarr.from_ngff_zarr(tmp_path / "out.ome.zarr", validate=True, version="0.5")
    assert found.images[0].scale == {"t": 0.04, "c": 1, "z": 1.5, "y": 0.5, "x": 0.25}
    assert [axis.unit for axis in found.metadata.axes] == ["second", None, *["micrometer"] * 3]
    assert [channel.label for channel in found.metadata.omero.channels] == AWKWARD


def test_an_unknown_scale_is_not_invented(tmp_path):
    for suffix in SUFFIXES:
        fs.save(pixels(2, 5, 6), tmp_path / f"out{suffix}")
    with tifffile.TiffFile(tmp_path / "out.tif") as plain, tifffile.TiffFile(tmp_path / "out.ome.tif") as ome:
        assert not {"unit", "spacing", "finterval"} & set(plain.imagej_metadata)
        assert "PhysicalSize" not in ome.ome_metadata
    axes = ngff_zarr.from_ngff_zarr(tmp_path / "out.ome.zarr").metadata.axes
    assert [(axis.name, axis.unit) for axis in axes] == [("t", None), ("y", None), ("x", None)]


def test_a_z_step_alone_does_not_make_pixels_one_micrometre_wide(tmp_path):
    planes = xr.DataArray(pixels(2, 5, 6), dims=("z", "y", "x"), coords={"z_step": 1.5})
    fs.save(planes, tmp_path / "out.tif")
    with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
        assert [tiff.imagej_metadata.get(key) for key in ("unit", "zunit", "spacing")] == ["pixel", "um", 1.5]
    found = fs.open_archive(tmp_path / "out.tif")
    np.testing.assert_array_equal([found.pixel_size.item(), found.z_step.item()], [np.nan, 1.5])


def test_the_pyramid_holds_means_at_their_pixels_centres(tmp_path):
    values = pixels(9, 1031, dtype="float32")
    fs.save(xr.DataArray(values, dims=("y", "x"), coords={"pixel_size": 2.0}), tmp_path / "out.ome.zarr")
    levels = ngff_zarr.from_ngff_zarr(tmp_path / "out.ome.zarr").images
    assert [level.data.shape for level in levels] == [(9, 1031), (4, 515), (2, 257), (1, 128)]
    np.testing.assert_array_equal(levels[0].data, values)
    np.testing.assert_allclose(levels[2].data, values[:8, :1028].reshape(2, 4, 257, 4).mean((1, 3)))
    assert (levels[2].scale["x"], levels[2].translation["x"]) == (8, 3)


def test_ome_tiff_holds_several_fields_as_series(tmp_path):
    images = screen(("A", "B", "C")).copy()
    images[1], images[2, 2] = np.nan, np.nan
    fs.save(images, tmp_path / "out.ome.tif")
    with tifffile.TiffFile(tmp_path / "out.ome.tif") as tiff:
        assert [series.name for series in tiff.series] == ["sample=A", "sample=C"]
        np.testing.assert_array_equal(tiff.series[1].asarray(), images[2, :2])
    assert fs.save(images, tmp_path / "out.ome.tif").written == 0


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif"])
def test_a_file_beyond_the_classic_limit_takes_its_formats_large_form(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(tiff_writer, "_CLASSIC_LIMIT", 100)
    values, path = pixels(3, 2, 2, 5, 6), tmp_path / f"out{suffix}"
    fs.save(hyperstack(values), path)
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.is_bigtiff, len(tiff.pages)) == ((True, 12) if tiff.is_ome else (False, 1))
    np.testing.assert_array_equal(read_tczyx(path), values)
    assert fs.save(hyperstack(values), path).written == 0


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_nan_inside_a_stack_stays_and_its_padding_goes(tmp_path, small_blocks, suffix):
    values = pixels(8, 1, 2, 3, 4, dtype="float32")
    values[1:4], values[5:], values[4, :, 1], values[0, 0, 0, 1, 1] = np.nan, np.nan, np.nan, np.nan
    fs.save(hyperstack(values), tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(read_tczyx(tmp_path / f"out{suffix}"), values[:5])


def test_a_ragged_archive_gives_each_image_its_own_length(tmp_path, small_blocks):
    movies = [write_movie(tmp_path / f"in/{name}.tif", pixels(n, 5, 6, seed=n)) for name, n in (("a/1", 5), ("b/2", 2))]
    fs.save(fs.open_archive(tmp_path / "in", masked=False), tmp_path / "out.ome.zarr")
    series = zarr.open_group(tmp_path / "out.ome.zarr/OME").attrs["ome"]["series"]
    for name, movie in zip(series, movies, strict=True):
        np.testing.assert_array_equal(ngff_zarr.from_ngff_zarr(tmp_path / "out.ome.zarr" / name).images[0].data, movie)


@pytest.mark.parametrize(
    ("result", "target", "options", "message"),
    [
        (screen(), "out.tif", {}, "can hold one field of view, but there are 2"),
        (xr.Dataset({"raw": screen(), "reference": screen()}), "out", {}, "raw and reference"),
        (pixels(5, 6, dtype="float64"), "out.tif", {}, "ImageJ has no float64"),
        (pixels(5, 6, dtype="int64"), "out.ome.tif", {}, "OME-TIFF has no int64"),
        (np.full((5, 6), np.nan, "float32"), "out.tif", {}, "nothing to write"),
        (pixels(5, 6), "out.png", {}, "does not write .png"),
        (pixels(5, 6), "out.tif", {"format": "fmd"}, "is for a folder"),
        (pixels(5, 6), "out", {"format": "jpeg"}, "Unknown folder format"),
        (pixels(5, 6), "out.tif", {"dtype": "float16"}, "Cannot round to float16"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_leaves_nothing(tmp_path, result, target, options, message):
    with pytest.raises(fs.InputError, match=message):
        fs.save(result, tmp_path / target, **options)
    assert not list(tmp_path.iterdir())
