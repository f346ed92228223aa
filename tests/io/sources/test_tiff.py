import logging
import pickle
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from fmdscale.errors import InputError
from fmdscale.io.sources import headers
from fmdscale.io.sources.discovery import discover
from fmdscale.io.storage.location import Location
from tests.io.sources.builders import write_metaseries

GREY = {"photometric": "minisblack"}
LAYOUTS = {
    "plain": {"metadata": None},
    "shaped": {},
    "tiled": {"tile": (16, 16), "metadata": None},
    "zlib": {"compression": "zlib", "predictor": True, "rowsperstrip": 5},
    "big-endian": {"byteorder": ">", "bigtiff": True},
    "imagej": {"imagej": True, "metadata": {"axes": "TYX"}},
    "imagej without pages": {"imagej": True, "truncate": True, "byteorder": ">", "metadata": {"axes": "TYX"}},
    "ome": {"ome": True, "metadata": {"axes": "TYX"}},
}


def stack_in(path):
    return discover(Location.of(path)).views[0].first


def set_tags(path, **values):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in values.items():
            tiff.pages.first.tags[name].overwrite(value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_are_captures_in_every_layout(tmp_path, pixels, opened, layout):
    tifffile.imwrite(tmp_path / "a.tif", movie := pixels(6, 20, 33), **GREY, **LAYOUTS[layout])
    raw = opened(tmp_path / "a.tif").raw
    assert raw.dims == ("capture", "y", "x")
    assert_array_equal(raw.values, movie, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_cut_anywhere_is_refused_or_still_exact(tmp_path, pixels, layout):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, movie := pixels(5, 6, 7), **GREY, **LAYOUTS[layout])
    whole, outcomes = path.read_bytes(), []
    for size in range(0, len(whole), len(whole) // 60):
        path.write_bytes(whole[:size])
        try:
            stack = stack_in(path)
        except InputError as error:
            outcomes.append("a.tif" in str(error))
        else:
            outcomes.append(stack.captures == 5 and np.array_equal(stack.loader(slice(0, 1), slice(0, 5))()[0], movie))
    assert all(outcomes)


@given(order=st.permutations("TZC"), sizes=st.tuples(*[st.integers(2, 4)] * 3), ome=st.booleans(), draw=st.data())
def test_any_block_of_any_order_of_axes_is_the_same_slice_of_the_array(tmp_path, pixels, order, sizes, ome, draw):
    path, array = tmp_path / "a.tif", pixels(*sizes, 5, 6)
    tifffile.imwrite(path, array, **GREY, ome=ome, metadata={"axes": "".join(order) + "YX"})
    array = array.transpose(*map(order.index, "CZT"), 3, 4)
    channel = draw.draw(st.integers(0, len(array) - 1))
    planes, captures = (
        slice(*sorted(draw.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)))) for size in array.shape[1:3]
    )
    stack = discover(Location.of(path)).views[0].stacks[str(channel)]
    assert_array_equal(stack.loader(planes, captures)(), array[channel, planes, captures])


def test_a_block_needs_neither_the_other_pages_nor_their_table(tmp_path, pixels):
    path = tmp_path / "long.tif"
    tifffile.imwrite(path, movie := pixels(1500, 4, 5), compression="zlib", metadata=None)
    loader = pickle.dumps(stack_in(path).loader(slice(0, 1), slice(1400, 1403)))
    with tifffile.TiffFile(path) as tiff:
        start, stop = tiff.pages[1].offset, tiff.pages[1400].offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * (stop - start))
    assert len(loader) < 2000
    assert_array_equal(pickle.loads(loader)()[0], movie[1400:1403])


def test_a_file_that_changed_after_opening_is_not_read_at_the_old_offsets(tmp_path, pixels, opened):
    tifffile.imwrite(tmp_path / "a.tif", pixels(5, 8, 8))
    dataset = opened(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "a.tif", pixels(9, 9, 9))
    with pytest.raises(InputError, match="has changed"):
        dataset.compute()


def test_alpha_is_dropped_and_colours_are_kept_apart(tmp_path, pixels, opened):
    Image.fromarray(colour := pixels(8, 9, 4, dtype="u1")).save(tmp_path / "rgba.tif")
    Image.fromarray(grey := pixels(8, 9, 2, dtype="u1")).save(tmp_path / "la.tif")
    assert_array_equal(opened(tmp_path / "rgba.tif").raw.sel(channel="blue"), colour[..., 2])
    assert opened(tmp_path / "rgba.tif").channel.values.tolist() == ["red", "green", "blue"]
    assert_array_equal(opened(tmp_path / "la.tif").raw, grey[..., 0])


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("metadata", [{}, None])
def test_four_frames_that_were_saved_as_rgba_lose_none(tmp_path, pixels, opened, dtype, metadata):
    options = {"photometric": "rgb", "planarconfig": "separate", "metadata": metadata}
    tifffile.imwrite(tmp_path / "a.tif", (blocks := pixels(3, 4, 8, 9, dtype=dtype))[0], **options)
    assert_array_equal(opened(tmp_path / "a.tif").raw, blocks[0])
    assert opened(tmp_path / "a.tif", axes="TYX").raw.dims == ("capture", "y", "x")
    for block in blocks:
        tifffile.imwrite(tmp_path / "b.tif", block, append=True, **options)
    assert_array_equal(opened(tmp_path / "b.tif").raw.transpose("capture", ...), blocks)


@pytest.mark.parametrize(("dtype", "options"), [("u1", {}), ("u2", {"metadata": None}), ("u2", {"ome": True})])
def test_four_channels_that_were_saved_as_rgba_lose_none(tmp_path, pixels, opened, dtype, options):
    tifffile.imwrite(tmp_path / "a.tif", array := pixels(8, 9, 4, dtype=dtype), photometric="rgb", **options)
    assert_array_equal(opened(tmp_path / "a.tif").raw.transpose("y", "x", ...), array)


def test_fijis_signed_pixels_are_signed_and_other_calibrations_are_named(
    tmp_path, pixels, opened, remarks, monkeypatch
):
    monkeypatch.setattr(headers, "_READ_ALL_UP_TO", 1)
    signed, text = pixels(3, 8, 9, dtype="i2") - 2000, "ImageJ=1.54f\ncf=0\nc0=-32768.0\nc1={}\n"
    (folder := tmp_path / "frames").mkdir()
    for t, frame in enumerate((signed.astype(int) + 32768).astype("u2")):
        tifffile.imwrite(folder / f"t{t}.tif", frame, description=text.format(1.0), metadata=None, byteorder=">")
    assert_array_equal(opened(folder).raw.values, signed, strict=True)
    tifffile.imwrite(tmp_path / "a.tif", frame, description=text.format(0.5), metadata=None)
    assert "calibration of its intensities, which is not applied" in remarks(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("unit", "size"), [("nanometre", 0.1), ("Micrometres", 100), ("microns", 100), (r"\u00B5m", 100), ("pixel", np.nan)]
)
def test_a_unit_is_known_however_it_is_spelled(tmp_path, pixels, opened, unit, size):
    options = {"description": f"ImageJ=1.54f\nunit={unit}\n", "resolution": (0.01, 0.01), "resolutionunit": 1}
    tifffile.imwrite(tmp_path / "a.tif", pixels(8, 9), metadata=None, **options)
    assert opened(tmp_path / "a.tif").pixel_size.item() == pytest.approx(size, nan_ok=True)


@pytest.mark.parametrize(("state", "size"), [("on", 1.3672), ("off", np.nan)])
def test_metamorphs_calibration_is_the_pixel_size_while_it_is_on(tmp_path, pixels, opened, state, size):
    calibration = {f"spatial_calibration_{key}": v for key, v in {"state": state, "x": 1.3672, "units": "um"}.items()}
    path = write_metaseries(tmp_path / "a.tif", pixels(8, 9), **calibration)
    assert opened(path).pixel_size.item() == pytest.approx(size, nan_ok=True)


def test_one_bit_palette_and_white_is_zero_give_the_stored_values(tmp_path, pixels, opened, remarks):
    frame, ramp = pixels(8, 11, dtype="u1"), np.arange(256, dtype="u2") * 257
    Image.fromarray(frame > 60).save(tmp_path / "bit.tif")
    tifffile.imwrite(tmp_path / "lut.tif", frame, colormap=[0 * ramp, ramp, 0 * ramp])
    tifffile.imwrite(tmp_path / "white.tif", frame, photometric="miniswhite")
    assert_array_equal(opened(tmp_path / "bit.tif").raw.values, (frame > 60).astype("u1"), strict=True)
    assert_array_equal(opened(tmp_path / "lut.tif").raw, frame)
    assert_array_equal(opened(tmp_path / "white.tif").raw, frame)
    assert "not inverted" in remarks(tmp_path / "white.tif")


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        ("u1", {"compression": "jpeg"}, "lossy"),
        ("c8", {}, "complex64"),
        ("u1", {"colormap": [np.random.default_rng(0).permutation(256).astype("u2") * 257] * 3}, "shuffled palette"),
    ],
)
def test_pixels_that_are_not_the_detectors_intensities_are_refused(tmp_path, pixels, refusal, dtype, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", pixels(16, 16, dtype=dtype), **options)
    assert cause in refusal(tmp_path / "a.tif")


def test_thumbnails_and_pyramid_levels_are_left_out(tmp_path, pixels, opened, remarks):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(movie := pixels(2, 32, 32), metadata=None)
        tiff.write(pixels(5, 5), metadata=None, subfiletype=1)
    with tifffile.TiffWriter(tmp_path / "b.ome.tif") as tiff:
        tiff.write(movie, subifds=1, metadata={"axes": "TYX"})
        tiff.write(movie[:, ::2, ::2], subfiletype=1)
    assert_array_equal(opened(tmp_path / "a.tif").raw, movie)
    assert_array_equal(opened(tmp_path / "b.ome.tif").raw, movie)
    assert "thumbnails" in remarks(tmp_path / "a.tif")


@pytest.mark.parametrize(("shape", "dtype", "words"), [((4, 8), "u2", "4x8 uint16"), ((8, 8), "i2", "8x8 int16")])
def test_an_odd_page_amid_a_stack_is_named(tmp_path, pixels, refusal, shape, dtype, words):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page in range(12):
            tiff.write(pixels(*shape, dtype=dtype) if page == 4 else pixels(8, 8), metadata=None)
    assert f"frame 5 is {words} but the stack is 8x8 uint16" in refusal(tmp_path / "a.tif")


def test_pages_that_are_encoded_differently_are_one_stack(tmp_path, pixels, opened):
    movie = pixels(3, 8, 8)
    for frame, compression in zip(movie, [None, "lzw", None], strict=True):
        tifffile.imwrite(tmp_path / "a.tif", frame, compression=compression, metadata=None, append=True)
    assert_array_equal(opened(tmp_path / "a.tif").raw, movie)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageWidth": 60000, "ImageLength": 60000}, "2^28"),
        ({"ImageLength": 4000}, "claims more pixels"),
        ({"TileByteCounts": (512, 0, 512, 512)}, "claims more pixels"),
        ({"TileOffsets": (0, 0, 0, 0)}, "never written"),
    ],
)
def test_a_header_that_claims_what_the_file_lacks_is_refused(tmp_path, pixels, refusal, tags, cause):
    tifffile.imwrite(tmp_path / "a.tif", pixels(32, 32), tile=(16, 16), metadata=None)
    set_tags(tmp_path / "a.tif", **tags)
    assert cause in refusal(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "description", ["ImageJ=1.53\nimages=2000000000\nframes=2000000000\n", '{"shape": [2000000000, 8, 8]}']
)
def test_an_absurd_count_of_frames_is_refused_without_a_log(tmp_path, pixels, refusal, caplog, description):
    tifffile.imwrite(tmp_path / "a.tif", pixels(2, 8, 8), description=description, metadata=None)
    with caplog.at_level(logging.DEBUG, "tifffile"):
        assert "truncated" in refusal(tmp_path / "a.tif")
    assert not caplog.records


def test_corrupt_compressed_pixels_name_their_file(tmp_path, pixels, opened):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels(32, 32), compression="zlib")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(InputError, match=r"a\.tif cannot be read"):
        opened(path).compute()


def test_imagej_scales_and_channel_names_are_read(tmp_path, pixels, opened):
    metadata = {"axes": "TZCYX", "unit": "nm", "spacing": 300, "finterval": 40, "tunit": "ms", "Labels": ["a", "b"] * 6}
    tifffile.imwrite(
        tmp_path / "a.tif", pixels(3, 2, 2, 8, 8), imagej=True, resolution=(0.01, 0.005), metadata=metadata
    )
    dataset = opened(tmp_path / "a.tif")
    found = [dataset[name].item() for name in ("pixel_size", "pixel_aspect", "z_step", "frame_interval")]
    assert found == pytest.approx([0.1, 2, 0.3, 0.04])
    assert dataset.channel.values.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("resolution", "unit", "expected"),
    [
        (72, "inch", np.nan),
        (300, "inch", np.nan),
        (1, "inch", np.nan),
        (1, "centimeter", np.nan),
        (4e4, "centimeter", 0.25),
    ],
)
def test_placeholder_resolutions_are_no_pixel_size(tmp_path, pixels, opened, resolution, unit, expected):
    tifffile.imwrite(tmp_path / "a.tif", pixels(8, 8), resolution=(resolution, resolution), resolutionunit=unit)
    assert opened(tmp_path / "a.tif").pixel_size.item() == pytest.approx(expected, nan_ok=True)


def test_axes_turns_planes_into_captures(tmp_path, pixels, opened, refusal):
    path, movie = tmp_path / "a.tif", pixels(5, 2, 8, 8)
    tifffile.imwrite(path, movie, imagej=True, metadata={"axes": "ZCYX", "spacing": 2, "unit": "um"})
    dataset = opened(path, axes="tcyx")
    assert_array_equal(dataset.raw.transpose("capture", "channel", ...), movie)
    assert np.isnan(dataset.z_step)
    assert "has the axes ZCYX (5x2x8x8)" in refusal(path, axes="TYX")
    assert "must hold Y and X" in refusal(path, axes="TCY")


def test_axes_leaves_a_single_colour_frame_as_it_is(tmp_path, pixels, opened):
    Image.fromarray(colour := pixels(8, 9, 3, dtype="u1")).save(tmp_path / "overview.tif")
    assert_array_equal(opened(tmp_path / "overview.tif", axes="TYX").raw.transpose("y", "x", "channel"), colour)


def test_scanimage_channels_and_planes_are_not_captures(tmp_path, pixels, opened, remarks):
    settings = {
        "hChannels.channelSave": "[1;3]",
        "hStackManager.enable": "true",
        "hStackManager.actualNumSlices": 3,
        "hStackManager.framesPerSlice": 1,
        "hFastZ.enable": "true",
        "hFastZ.discardFlybackFrames": "true",
        "hFastZ.numDiscardFlybackFrames": 1,
        "hRoiManager.scanVolumeRate": 4,
    }
    software, volumes = "\n".join(f"SI.{name} = {value}" for name, value in settings.items()), pixels(5, 4, 2, 8, 8)
    tifffile.imwrite(tmp_path / "a.tif", volumes.reshape(-1, 8, 8), software=software, metadata=None)
    dataset = opened(tmp_path / "a.tif")
    assert_array_equal(dataset.raw.transpose("capture", "z", "channel", ...), volumes[:, :3])
    assert (dataset.channel.values.tolist(), dataset.frame_interval.item()) == (["1", "3"], 0.25)
    assert "flyback" in remarks(tmp_path / "a.tif")


def test_a_chain_of_pages_that_loops_is_refused(tmp_path, pixels, refusal):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels(150, 2, 5), metadata=None)
    with tifffile.TiffFile(path) as tiff:
        end, target = tiff.pages.next_page_offset, tiff.pages[120].offset
    with path.open("r+b") as file:
        file.seek(end)
        file.write(struct.pack("<I", target))
    assert "damaged" in refusal(path)


def test_a_page_whose_strips_are_out_of_order_is_not_read_like_the_first(tmp_path, pixels, opened):
    tifffile.imwrite(path := tmp_path / "a.tif", movie := pixels(2, 2, 5), rowsperstrip=1, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[1].tags["StripOffsets"].overwrite(tiff.pages[1].dataoffsets[::-1])
    assert_array_equal(opened(path).raw, [movie[0], movie[1, ::-1]])
