"""What a source records of its acquisition reaches the files that other programs open."""

import json
from xml.etree import ElementTree

import bioio_ome_zarr
import ngff_zarr
import numpy as np
import ome_types
import pytest
import tifffile
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import fmdscale as fs
from tests.io.sources.builders import write_ndtiff
from tests.io.sources.test_plates import imagexpress

VERSIONS = ["0.4", "0.5"]
NAMES = ["DAPI", 'a<b> & "c"']


def random(*shape):
    return np.random.default_rng(0).poisson(50, shape).astype("u2")


@pytest.fixture
def mosaic(tmp_path):
    """Two tiles of 3 time points, 2 planes and 2 channels, written by tifffile."""
    with tifffile.TiffWriter(path := tmp_path / "mosaic.ome.tif") as tiff:
        for tile in range(2):
            planes = {"DeltaT": [60 * t + z + 0.25 * c + 5 * tile for t, z, c in np.ndindex(3, 2, 2)]}
            planes |= {"ExposureTime": [0.1, 0.3] * 6, "PositionZ": [7, 7, 9, 9] * 3}
            planes |= {"PositionX": [-100.5 + 30 * tile] * 12, "PositionY": [0] * 12}
            channels = {"Name": NAMES, "Color": [0x0000FFFF, 0x7F3300FF], "EmissionWavelength": [461, 610]}
            metadata = {
                "axes": "TZCYX",
                "PhysicalSizeX": 0.5,
                "PhysicalSizeY": 0.5,
                "Plane": planes,
                "Channel": channels,
            }
            metadata["AcquisitionDate"] = "2024-05-06T07:08:09"
            tiff.write(random(3, 2, 2, 32, 32) + tile, metadata=metadata, photometric="minisblack")
    return path


def facts_in(ome):
    """For each image, all that its planes and channels record."""
    planes = ("the_t", "the_z", "the_c", "delta_t", "exposure_time", "position_x", "position_y", "position_z")
    return [
        (
            image.acquisition_date,
            sorted(tuple(getattr(plane, name) for name in planes) for plane in image.pixels.planes),
            [(one.name, one.color.as_hex(), one.emission_wavelength) for one in image.pixels.channels],
        )
        for image in ome.images
    ]


def test_it_survives_an_archive_and_denoising(tmp_path, mosaic):
    fs.ingest(mosaic, tmp_path / "a.zarr")
    fs.save(fs.denoise(fs.open_archive(tmp_path / "a.zarr").raw, "nlm", noise=(1, 0)), tmp_path / "b.zarr")
    result, expected = fs.open_archive(tmp_path / "b.zarr").denoised, facts_in(ome_types.from_tiff(mosaic))
    fs.save(result, tmp_path / "c.ome.tif")
    assert facts_in(ome_types.from_tiff(tmp_path / "c.ome.tif", validate=True)) == expected
    for version in VERSIONS:
        fs.save(result, store := tmp_path / f"{version}.ome.zarr", format=version)
        ome = ome_types.from_xml(store / "OME/METADATA.ome.xml", validate=True)
        assert facts_in(ome) == expected
        image = ngff_zarr.from_ngff_zarr(str(store / ome.images[1].id.removeprefix("Image:")), validate=True)
        assert [image.images[0].translation[axis] for axis in "zyx"] == [7, 0, -70.5]
        assert [channel.color for channel in image.metadata.omero.channels] == ["0000FF", "7F3300"]
        assert_array_equal(image.images[0].data, result[0, 0, 1].transpose("capture", ...))
        other = bioio_ome_zarr.Reader(store / ome.images[1].id.removeprefix("Image:"))
        assert (other.dims.order, other.channel_names, other.physical_pixel_sizes.X) == ("TCZYX", NAMES, 0.5)
        again = fs.open_archive(store)
        for name in ("time_stamp", "stage_x", "stage_z", "exposure", "channel_colour", "date"):
            assert_array_equal(again[name], result[name])


def test_a_selection_keeps_the_times_of_its_own_frames(tmp_path, mosaic, cli):
    assert cli("export", mosaic, tmp_path / "a.ome.tif", "--select", "fov=2,capture=2,channel=DAPI").error is None
    assert [plane.delta_t for plane in ome_types.from_tiff(tmp_path / "a.ome.tif").images[0].pixels.planes] == [
        125,
        126,
    ]


def test_micro_managers_records_give_positions_times_and_exposures(tmp_path):
    labels = [{"time": t, "position": p} for t in range(2) for p in range(2)]
    records = [{"ElapsedTime-ms": 500 * i, "XPositionUm": 40 * (i % 2), "Exposure": 20} for i in range(4)]
    dataset = fs.open_archive(write_ndtiff(tmp_path / "a", random(4, 8, 8), labels, records)).squeeze()
    assert_allclose(dataset.time_stamp, [[0, 1], [0.5, 1.5]])
    assert (dataset.stage_x.values.tolist(), dataset.exposure.values.tolist()) == ([0, 40], [0.02, 0.02])


def test_channels_without_a_recorded_colour_are_shown_in_that_of_their_dye(tmp_path):
    images = xr.DataArray(random(3, 8, 8), {"channel": ["DAPI", "other", "EGFP"]}, ("channel", "y", "x"))
    fs.save(images, tmp_path / "a.ome.zarr")
    fs.save(images, tmp_path / "a.tif")
    channels = zarr.open_group(tmp_path / "a.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert [channel["color"] for channel in channels] == ["0000FF", "FF00FF", "00FF00"]
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert [table[:, -1].tolist() for table in tiff.imagej_metadata["LUTs"]] == [
            [0, 0, 255],
            [255, 0, 255],
            [0, 255, 0],
        ]


@pytest.mark.parametrize("dims", ["TCZYX", "tczyx"])
def test_other_libraries_arrays_are_saved_with_their_scale_and_channels(tmp_path, dims):
    coords = [np.arange(2) * 30.0, NAMES, np.arange(3) * 2.0, np.arange(32) * 0.25, np.arange(32) * 0.25]
    images = xr.DataArray(random(2, 2, 3, 32, 32), dict(zip(dims, coords, strict=True)), list(dims))
    fs.save(fs.denoise(images, "nlm", noise=(1, 0)), tmp_path / "a.ome.tif")
    (pixels,) = (image.pixels for image in ome_types.from_tiff(tmp_path / "a.ome.tif").images)
    assert (pixels.size_t, pixels.size_z, [channel.name for channel in pixels.channels]) == (2, 3, NAMES)
    assert (pixels.physical_size_x, pixels.physical_size_z, pixels.time_increment) == (0.25, 2, 30)


def write_plate(folder, wells):
    frames = random(len(wells), 2, 2, 2, 8, 9)
    for well, site, wave, z in np.ndindex(frames.shape[:4]):
        path = folder / f"ZStep_{z + 1}/run_{wells[well]}_s{site + 1}_w{wave + 1}.TIF"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            tifffile.imwrite(path, frames[well, site, wave, z])
    return frames


@pytest.mark.parametrize("version", VERSIONS)
def test_a_plate_is_written_as_a_plate_and_can_grow(tmp_path, version):
    for wells in (["B02"], ["B02", "D11"]):
        frames = write_plate(tmp_path / "plate", wells)
        fs.save(fs.open_archive(tmp_path / "plate", masked=False).raw, store := tmp_path / "a.ome.zarr", format=version)
    plate = ngff_zarr.from_hcs_zarr(str(store), validate=True)
    assert [(well.path, well.rowIndex, well.columnIndex) for well in plate.wells] == [("B/02", 1, 1), ("D/11", 3, 10)]
    assert_array_equal(plate.get_well("D", "11").get_image(1).images[0].data[0], frames[1, 1])
    assert_array_equal(fs.open_archive(store).raw.squeeze(), frames)
    fs.save(fs.open_archive(tmp_path / "plate").raw.sel(sample=["B02"]), store, overwrite=True)
    assert not (store / "D").exists()
    assert json.loads((store / "zarr.json").read_text())["attributes"]["ome"]["plate"]["field_count"] == 2


def test_a_mirrored_plate_opens_with_the_labels_of_its_source(tmp_path):
    imagexpress(tmp_path / "plate", random(2, 2, 2, 2, 2, 5, 6))
    fs.save(raw := fs.open_archive(tmp_path / "plate").raw, tmp_path / "out")
    xr.testing.assert_equal(fs.open_archive(tmp_path / "out").raw.reset_coords(drop=True), raw.reset_coords(drop=True))


def test_a_mirror_keeps_the_vendors_names_also_through_an_archive(tmp_path):
    write_plate(source := tmp_path / "plate", ["B02", "D11"])
    (source / "ZStep_1/run_D11_s2_w2.TIF").unlink()
    fs.ingest(source, tmp_path / "a.zarr")
    (target := tmp_path / "out").mkdir()
    (target / ".DS_Store").touch()
    fs.save(fs.open_groups(tmp_path / "a.zarr"), target)
    names = sorted(path.relative_to(source) for path in source.glob("*/run*"))
    assert sorted(path.relative_to(target) for path in target.glob("Z*/*")) == names
    for name in names:
        assert_array_equal(tifffile.imread(target / name), tifffile.imread(source / name))


@pytest.mark.parametrize(
    "name", ["vendor/S3_1Pos_2Mosaic_T1_Z1_CH1.czi", "ome-tiff/181003_multi_pos_time_course_1_MMStack.ome.tif"]
)
def test_real_positions_times_and_colours_reach_both_ome_formats(data, tmp_path, name):
    source, corners = data / "formats" / name, []
    fs.ingest(source, tmp_path / "a.zarr")
    for target in ("b.ome.tif", "b.ome.zarr"):
        fs.save(fs.open_archive(tmp_path / "a.zarr", masked=False).raw, tmp_path / target)
    for ome in (
        ome_types.from_tiff(tmp_path / "b.ome.tif"),
        ome_types.from_xml(tmp_path / "b.ome.zarr/OME/METADATA.ome.xml"),
    ):
        planes = [plane for image in ome.images for plane in image.pixels.planes]
        if name.endswith(".czi"):
            with pytest.importorskip("pylibCZIrw.czi").open_czi(str(source)) as document:
                corners.clear()
                document.enumerate_subblocks(lambda _, block: corners.append(block.logicalRect) or True)
            found = np.array(sorted((plane.position_x, plane.position_y) for plane in planes))
            expected = 1.6 * np.array(sorted((corner.x, corner.y) for corner in corners))
            assert_allclose(found - found[0], expected - expected[0], atol=1e-6)
            assert_allclose(found[0], (37980, 13020), atol=2)  # the centre of the scene that has just this tile
            assert {image.pixels.channels[0].color.as_hex() for image in ome.images} == {"#00a1ff"}
            assert ome.instruments[0].objectives[0].model == "Plan-Apochromat 5x/0.35"
        else:
            with tifffile.TiffFile(source) as tiff:
                given = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Plane")
            expected = [(float(plane.get("DeltaT")) / 1e3, float(plane.get("PositionX"))) for plane in given]
            assert_allclose([(plane.delta_t, plane.position_x) for plane in planes], expected)


def fields(**coords):
    labels = {"sample": ["wt 1", "WT_1"], "fov": [1, 7], "channel": NAMES, "pixel_size": 0.25} | coords
    return xr.DataArray(random(2, 2, 2, 3, 8, 9), labels, ("sample", "fov", "channel", "capture", "y", "x"))


@pytest.mark.parametrize(("coords", "format"), [({"well": ("sample", ["B02", "C11"])}, None), ({}, "plate")])
def test_bioio_and_ngff_zarr_open_every_image_of_a_plate_from_its_root(tmp_path, coords, format):
    fs.save(images := fields(**coords), store := tmp_path / "a.ome.zarr", format=format)
    expected = sorted(np.array(image).tobytes() for image in images.values.reshape(4, 2, 3, 8, 9).swapaxes(1, 2))
    reader, found = bioio_ome_zarr.Reader(store), []
    for scene in reader.scenes:
        reader.set_scene(scene)
        assert (reader.dims.order, reader.channel_names, reader.physical_pixel_sizes.X) == ("TCYX", NAMES, 0.25)
        found.append(reader.data.tobytes())
    assert sorted(found) == expected
    plate = ngff_zarr.from_hcs_zarr(str(store), validate=True)
    wells = [plate.get_well(*well.path.split("/")) for well in plate.wells]
    pyramids = [well.get_image(i) for well in wells for i in range(len(well.images))]
    assert sorted(np.array(one.images[0].data).tobytes() for one in pyramids) == expected
    assert fs.open_archive(store).captures.sum() == 4 * 3


def test_a_collection_is_also_a_well_only_if_its_images_can_be_tiled(tmp_path):
    for name, size in (("alike", ("fov", [0.25, 0.251])), ("unlike", ("fov", [0.25, 0.5]))):
        fs.save(fields(sample=["a", "b"], pixel_size=size), tmp_path / f"{name}.ome.zarr")
    alike, unlike = (zarr.open_group(tmp_path / f"{name}.ome.zarr").attrs["ome"] for name in ("alike", "unlike"))
    assert [image["path"] for image in alike["well"]["images"]] == ["a_fov1", "a_fov7", "b_fov1", "b_fov7"]
    assert "well" not in unlike


@pytest.mark.parametrize("target", ["a.tif", "a.ome.tif", "a.ome.zarr", "a"])
def test_the_recipe_is_read_back_and_copied(tmp_path, mosaic, target):
    fs.save(fs.average(fs.open_archive(mosaic).raw.isel(fov=[0]), 2), tmp_path / target)
    fs.save(fs.open_archive(tmp_path / target).raw, tmp_path / "b.tif")
    assert [step["operation"] for step in fs.open_archive(tmp_path / "b.tif").raw.recipe] == ["average"]
    # Fiji keeps the record in a file that it saves, whatever was done to the pixels.
    (tmp_path / "c.tif").write_bytes((tmp_path / "b.tif").read_bytes().replace(b"ImageJ=1.11a", b"ImageJ=1.54p"))
    assert "recipe" not in fs.open_archive(tmp_path / "c.tif").raw.attrs


def test_the_colours_of_a_bioio_image_are_saved_as_channels(tmp_path):
    fs.save(images := xr.DataArray(random(2, 1, 1, 8, 9, 3), {"C": ["a"]}, list("TCZYXS")), tmp_path / "a.tif")
    assert_array_equal(tifffile.imread(tmp_path / "a.tif"), images.squeeze().transpose("T", "S", ...))


def test_a_plate_of_samples_grows_without_moving_its_images(tmp_path):
    store, movies = tmp_path / "a.ome.zarr", random(2, 3, 8, 9)
    for name, movie in zip(("wt/cell2.tif", "ko/cell5.tif"), movies, strict=True):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        tifffile.imwrite(tmp_path / "in" / name, movie, photometric="minisblack")
        outcome = fs.save(fs.open_archive(tmp_path / "in").raw, store, format="plate")
    assert (outcome.written, outcome.kept) == (1, 1)
    assert bioio_ome_zarr.Reader(store).scenes == ("unknownko/5/0", "unknownwt/2/0")
    assert_array_equal(zarr.open_array(store / "unknownwt/2/0/0"), movies[0])
