"""The folders of plate readers and of MetaMorph, and wells in patterns."""

import uuid

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import fmdscale as fs
from fmdscale.io.opening import open_groups
from fmdscale.io.sources import headers
from tests.io.sources.builders import write_metaseries

ORDER = ("sample", "fov", "channel", "z", "capture", "y", "x")
WELLS = ("B02", "E11")


@pytest.fixture
def plate(pixels):
    return pixels(2, 2, 2, 2, 2, 5, 6)


def write(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, photometric="minisblack")


def imagexpress(root, plate):
    for well, site, wave, z, t in np.ndindex(plate.shape[:5]):
        stem, frame = f"run_1_{WELLS[well]}_s{site + 1}_w{wave + 1}", plate[well, site, wave, z, t]
        properties = {f"spatial_calibration_{key}": value for key, value in {"state": "on", "units": "um"}.items()}
        properties |= {"spatial_calibration_x": 0.5, "_IllumSetting_": ("DAPI", "FITC")[wave], "z_position": 90 + 3 * z}
        properties |= {"acquisition_time_local": f"20240709 13:{15 + t}:51.323"}
        for name, image in ((stem, frame), (f"{stem}_thumb", frame[:2, :2])):
            guid = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{name}{z}{t}")).upper()
            write_metaseries(root / f"TimePoint_{t + 1}/ZStep_{z + 1}/{name}{guid}.tif", image, **properties)
        write(root / f"TimePoint_{t + 1}/{stem}.tif", plate[well, site, wave, :, t].max(axis=0))


def cellvoyager(root, plate):
    records = ""
    for well, site, channel, z, t in np.ndindex(plate.shape[:5]):
        name = f"run_{WELLS[well]}_T{t + 1:04}F{site + 1:03}L01A{channel + 1:02}Z{z + 1:02}C{channel + 1:02}.tif"
        write(root / name, plate[well, site, channel, z, t])
        facts = f'b:Time="2023-09-18T13:0{t}:44.438+02:00" b:Z="{3 * z}" b:Ch="1"'
        records += f"<b:MeasurementRecord {facts}>{name}</b:MeasurementRecord>"
    write(root / "SC_BP445-45_20x_M01_CH01.tif", np.ones((5, 6), "u2"))
    channel = '<b:MeasurementChannel b:Ch="1" b:HorizontalPixelDimension="0.5" b:VerticalPixelDimension="0.5"/>'
    (root / "MeasurementData.mlf").write_text(f'<b:Data xmlns:b="urn:bts">{records}</b:Data>')
    (root / "MeasurementDetail.mrf").write_text(f'<b:Detail xmlns:b="urn:bts">{channel}</b:Detail>')


def operetta(root, plate):
    images = ""
    for well, site, channel, z, t in np.ndindex(plate.shape[:5]):
        name = f"{('r02c02', 'r05c11')[well]}f{site + 1:02}p{z + 1:02}-ch{channel + 1}sk{t + 1}fk1fl1.tiff"
        write(root / "Images" / name, plate[well, site, channel, z, t])
        images += (
            f'<Image><URL>{name}</URL><ChannelID>{channel}</ChannelID><PositionZ Unit="m">{3e-6 * z}</PositionZ>'
            f"<AbsTime>2020-01-01T10:0{t}:00.1+01:00</AbsTime></Image>"
        )
    size = '<ImageResolutionX Unit="m">5E-07</ImageResolutionX>'
    entries = "".join(
        f'<Entry ChannelID="{i}"><ChannelName>{n}</ChannelName>{size}</Entry>' for i, n in enumerate("AB")
    )
    index = f'<Data xmlns="urn:harmony"><Maps><Map>{entries}</Map></Maps><Images>{images}</Images></Data>'
    (root / "Images/Index.idx.xml").write_text(index)


@pytest.mark.parametrize("reads_all", [True, False], ids=["small", "large"])
@pytest.mark.parametrize(
    ("vendor", "channels"), [(imagexpress, ["DAPI", "FITC"]), (cellvoyager, ["1", "2"]), (operetta, ["A", "B"])]
)
def test_a_plate_opens_without_a_pattern(tmp_path, plate, opened, monkeypatch, vendor, channels, reads_all):
    vendor(tmp_path, plate)
    monkeypatch.setattr(headers, "_READ_ALL_UP_TO", 1000 * reads_all)
    dataset = opened(tmp_path)
    assert_array_equal(dataset.raw.transpose(*ORDER).values, plate, strict=True)
    assert [dataset[dim].values.tolist() for dim in ORDER[:3]] == [list(WELLS), [1, 2], channels]
    for name, expected in {"pixel_size": 0.5, "z_step": 3, "frame_interval": 60}.items():
        assert dataset[name].values == pytest.approx(expected)


def test_what_is_left_out_of_a_plate_is_named_also_with_a_pattern(tmp_path, plate, remarks, opened):
    imagexpress(tmp_path, plate)
    assert "and 31 more: thumbnails" in remarks(tmp_path)
    assert "and 15 more: projections" in remarks(tmp_path)
    pattern = "TimePoint_{capture}/ZStep_{z}/*_{well}_s{fov}_w1*.tif"
    assert_array_equal(opened(tmp_path, pattern=pattern).raw, plate[:, :, 0])


def test_a_site_whose_focus_failed_once_is_nan_there(tmp_path, plate, opened):
    operetta(tmp_path, plate)
    for path in tmp_path.glob("Images/r05c11f01*sk1*"):
        path.unlink()
    expected = plate.astype("f4")
    expected[1, 0, :, :, 0] = np.nan
    assert_array_equal(opened(tmp_path).raw.transpose(*ORDER), expected)


def test_plates_in_one_source_are_modalities(tmp_path, plate):
    cellvoyager(tmp_path / "monday", plate)
    cellvoyager(tmp_path / "tuesday", plate + 1)
    assert_array_equal(fs.open_archive(tmp_path).raw.sel(modality="tuesday").transpose(*ORDER), plate + 1)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (("x_b02", "x_E11"), "x_{well}"),
        (("B - 2", "E - 11"), "{row} - {column}"),
        (("r2c2", "r05c11"), "r{row}c{column}"),
        (("B02", "E11"), "{row}{column}"),
    ],
)
def test_a_pattern_names_wells(tmp_path, plate, opened, names, pattern):
    frames = plate[:, :, 0, 0, 0]
    for well, site in np.ndindex(2, 2):
        write(tmp_path / f"{names[well]}({site + 1}).tif", frames[well, site])
    assert_array_equal(opened(tmp_path, pattern=pattern + "({fov}).tif").raw.sel(sample=list(WELLS)), frames)


@pytest.mark.parametrize("pattern", ["{row}.tif", "{sample}_{well}.tif"])
def test_a_pattern_that_names_the_sample_twice_or_half_is_refused(tmp_path, refusal, pattern):
    assert "the well is the sample" in refusal(tmp_path, pattern=pattern)


@pytest.mark.parametrize("entry", ["", "run_2.nd"])
def test_a_metamorph_acquisition_opens_from_its_description_or_its_folder(tmp_path, pixels, remarks, entry):
    settings = '"NDInfoFile", Version 1.0\n"DoTimelapse", TRUE\n"NTimePoints", 9\n"DoZSeries", TRUE\n"ZStepSize", 0.4\n'
    waves = '"WaveName1", "GFP, low"\n"WaveDoZ1", TRUE\n"WaveName2", "DIC"\n"WaveDoZ2", FALSE\n'
    (tmp_path / "run_2.nd").write_text(settings + waves)
    stacks, frames = pixels(2, 3, 5, 5, 6), pixels(2, 3, 5, 6)
    for stage, t in np.ndindex(2, 3):
        write(tmp_path / f"run_2_w1GFP, low_s{stage + 1}_t{t + 1}.stk", stacks[stage, t])
        write(tmp_path / f"run_2_w2DIC_s{stage + 1}_t{t + 1}.TIF", frames[stage, t])
        write(tmp_path / f"run_2_w2DIC_s{stage + 1}_thumb_t{t + 1}.TIF", frames[stage, t, :2])
    gfp, dic = (dataset.squeeze() for dataset in open_groups(tmp_path / entry).values())
    assert_array_equal(gfp.raw.transpose("fov", "capture", "z", ...), stacks)
    assert_array_equal(dic.raw, frames)
    assert (gfp.channel.item(), dic.channel.item(), gfp["sample"].item()) == ("GFP, low", "DIC", "run_2")
    assert gfp.z_step.values == pytest.approx(0.4)
    assert "has 3 time points, where it claims 9" in remarks(tmp_path / entry)


def test_every_row_of_a_1536_well_plate_and_a_tenth_wavelength_belong_to_the_plate(tmp_path, pixels, opened):
    wells, frames = ["AF48", "B02", "T01"], pixels(3, 2, 5, 6)
    for (well, channel), frame in zip(np.ndindex(3, 2), frames.reshape(6, 5, 6), strict=True):
        tifffile.imwrite(tmp_path / f"run_{wells[well]}_w{9 + channel}.tif", frame)
    assert_array_equal(opened(tmp_path).raw.sel(sample=wells, channel=["9", "10"]), frames)
