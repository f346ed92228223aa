"""Camera files, a maker's TIFFs, and the commands from darks to a result."""

import numpy as np
import pytest
import tifffile
import xarray as xr

import fmdscale as fs
from fmdscale.ops.camera import corrected_groups
from tests.camera.conftest import SHAPE, cells, even, record

NOTICE = "look hot or noisy"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, frames):
    tifffile.imwrite(name, frames, imagej=True, metadata={"axes": "TYX"})


def test_a_camera_file_holds_the_maps_and_shows_damage(camera, tmp_path):
    fs.save_camera(camera, "camera.tif")
    xr.testing.assert_identical(fs.open_camera("camera.tif"), camera)
    np.testing.assert_array_equal(tifffile.imread("camera.tif"), camera.to_dataarray())
    content = bytearray((tmp_path / "camera.tif").read_bytes())
    content[20000] ^= 1
    for damaged in (content, content[:20000]):
        (tmp_path / "damaged.tif").write_bytes(damaged)
        with pytest.raises(fs.InputError, match="damaged"):
            fs.open_camera("damaged.tif")


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_dataset_that_xarray_saved_is_a_camera_too(camera):
    camera.to_zarr("maps.zarr")
    camera.to_netcdf("maps.nc", engine="scipy")
    for name in ("maps.zarr", "maps.nc"):
        xr.testing.assert_identical(fs.open_camera(name), camera)
    with pytest.raises(fs.InputError, match="cannot be read"):
        fs.open_camera("absent.zarr")


def test_only_a_camera_file_is_replaced_and_only_on_request(camera, ideal):
    write("movie.tif", record(camera, even(0, 2)))
    with pytest.raises(fs.StoreError, match="is no camera file"):
        fs.save_camera(camera, "movie.tif", overwrite=True)
    for _ in range(2):
        fs.save_camera(camera, "camera.tif")
    with pytest.raises(fs.StoreError, match="holds other maps"):
        fs.save_camera(ideal, "camera.tif")
    fs.save_camera(ideal, "camera.tif", overwrite=True)
    xr.testing.assert_identical(fs.open_camera("camera.tif"), ideal)


def test_a_makers_tiffs_are_found_by_name_or_given(camera, tmp_path, cli):
    (tmp_path / "maker").mkdir()
    names = {"offset": "maker/SN1_Offset.TIF", "variance": "maker/var, slow.tiff", "gain": "maker/GainMap.tif"}
    for name, path in names.items():
        tifffile.imwrite(path, camera[name].values[None].astype(">f8"))
    xr.testing.assert_identical(fs.open_camera("maker"), camera)
    write("movie.tif", raw := record(camera, cells(4))[:, 8:, 16:])
    listed = ",".join(map("=".join, names.items()))
    assert cli("average", "movie.tif", "mean.tif", "--camera", listed, "--origin", "8,16").error is None
    np.testing.assert_array_equal(tifffile.imread("mean.tif"), fs.ground_truth(raw, camera=camera, origin=(8, 16)))
    assert "a row and a column" in cli("noise", "movie.tif", "--camera", "maker", "--origin", "8").error
    assert "is no camera file" in cli("noise", "movie.tif", "--camera", names["offset"]).error
    assert "does not exist" in cli("noise", "movie.tif", "--camera", "absent.tif").error
    tifffile.imwrite("maker/offset2.tif", camera.offset.values)
    with pytest.raises(fs.InputError, match="several offset maps"):
        fs.open_camera("maker")


def test_from_darks_to_a_result(camera, cli, tmp_path):
    for name, photons in {"darks": even(0, 100), "flats": even(2000, 10), "movie": cells()}.items():
        write(f"{name}.tif", record(camera, photons, len(photons)))
    done = cli("camera", "darks.tif", "--flats", "flats.tif")
    assert done.error is None and f"hot         {int((camera.offset > 120).sum())} pixels" in done.out
    assert "read noise  3.0" in done.out and (tmp_path / "camera.png").read_bytes().startswith(b"\x89PNG")
    done = cli("denoise", "movie.tif", "clean.zarr", "--method", "bm3d", "--camera", "camera.tif")
    assert done.error is None and NOTICE not in done.err and "Worth a look" not in done.err
    expected = fs.denoise(tifffile.imread("movie.tif"), "bm3d", camera="camera.tif")
    np.testing.assert_array_equal(fs.open_archive("clean.zarr").denoised.squeeze(), expected)
    assert "the same --camera" in cli("report", "movie.tif", "--denoised", "clean.zarr").error
    done = cli("report", "movie.tif", "--denoised", "clean.zarr", "--camera", "camera.tif")
    assert "none in need of attention" in done.err and NOTICE not in done.err
    assert "no camera file" in cli("camera", "darks.tif", "-o", "darks.tif").error


def test_without_maps_the_commands_mention_defects_and_change_none(camera, ideal, cli, tmp_path):
    write("movie.tif", raw := record(camera, cells()))
    write("sound.tif", record(ideal, cells()))
    tifffile.imwrite("frame.tif", raw[0])
    assert NOTICE in cli("denoise", "movie.tif", "clean.tif", "--method", "bm3d").err
    assert (tifffile.imread("clean.tif").mean(0)[camera.offset > 400] > 300).all()
    assert NOTICE in cli("noise", "frame.tif").err and NOTICE not in cli("noise", "sound.tif").err
    assert NOTICE in cli("report", "movie.tif").err and NOTICE in (tmp_path / "report.html").read_text()


def test_the_command_finds_defects_without_darks(camera, cli):
    fs.save(fs.simulate(fovs=4, captures=1, shape=SHAPE, camera=camera).raw, "fields.zarr")
    assert "from 20 images" in cli("camera", "fields.zarr", "--no-darks").out
    assert NOTICE not in cli("noise", "fields.zarr", "--camera", "camera.tif", "--select", "fov=1").err
    assert (fs.open_camera("camera.tif").offset.values[camera.offset > 120] > 20).mean() > 0.9


def test_training_reads_corrected_frames(camera):
    pytest.importorskip("torch")
    from fmdscale.training.data import split_data

    archive = fs.simulate("nuclei", fovs=2, captures=4, shape=SHAPE, camera=camera)
    (block,) = split_data(corrected_groups({"main": archive}, camera), None).training
    np.testing.assert_array_equal(block.load(), fs.correct_camera(archive.raw, camera).sel(fov=1).squeeze())


def test_a_makers_names_are_known_and_a_map_under_another_name_gets_a_line(camera, tmp_path, caplog):
    signed = {"cf": 0, "c0": -32768, "c1": 1}  # as Fiji saves signed pixels
    offset = camera.offset.values.round()
    tifffile.imwrite(tmp_path / "cameraOffset.TIF", (offset + 32768).astype("u2"), imagej=True, metadata=signed)
    tifffile.imwrite(tmp_path / "gains.tif", camera.gain.values)
    tifffile.imwrite(tmp_path / "ReadNoise.tif", camera.variance.values**0.5)
    found = fs.open_camera(tmp_path)
    assert np.array_equal(found.offset, offset)
    assert np.array_equal(found.gain, camera.gain)
    assert "no map named variance, and these are not used: ReadNoise.tif" in caplog.text
    fs.open_camera(camera.rename(variance="var"))
    assert "these are not used: var." in caplog.text
