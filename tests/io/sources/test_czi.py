"""CZI files that Zeiss's own library wrote."""

import struct

import fsspec
import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fmdscale.io.opening import open_groups
from tests.io.sources.builders import add_czi_time_stamps, recompress_czi, write_czi


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("compression", [None, "zstd0:", "zstd1:", "zstd1:PreProcess=HiLoByteUnpack"])
def test_pixels_are_exact_with_every_codec(tmp_path, pixels, opened, dtype, compression):
    movie = pixels(2, 6, 7, dtype=dtype)
    path = write_czi(tmp_path / "a.czi", [(frame, (0, 0), {"T": t}) for t, frame in enumerate(movie)], compression)
    assert_array_equal(opened(path).raw.values, movie, strict=True)


def test_colours_are_named_rightly_also_from_a_url(tmp_path, pixels, opened):
    path = write_czi(tmp_path / "a.czi", [(bgr := pixels(6, 7, 3, dtype="u1"), (0, 0), {})])
    fsspec.filesystem("memory").put(str(path), f"/{tmp_path.name}/a.czi")
    assert_array_equal(opened(f"memory://{tmp_path.name}/a.czi").raw.sel(channel="red"), bgr[..., 2])


def test_tiles_are_joined_only_where_they_leave_neither_gap_nor_overlap(tmp_path, pixels, opened):
    left, right = pixels(2, 6, 7)
    joined = write_czi(tmp_path / "a.czi", [(left, (0, 0), {}), (right, (7, 0), {})])
    assert_array_equal(opened(joined).raw, np.hstack([left, right]))
    for x in (5, 9):
        apart = write_czi(tmp_path / f"{x}.czi", [(left, (0, 0), {}), (right, (x, 1), {})])
        assert_array_equal(opened(apart).raw.transpose("fov", ...), [left, right])


@pytest.mark.parametrize("tiles", [1, 2])
def test_channels_and_time_points_that_lie_a_little_apart_stay_in_their_field(tmp_path, pixels, opened, remarks, tiles):
    frames = pixels(tiles, 2, 3, 20, 30)
    listed = [(frames[m, c, t], (27 * m + 8 * c, t), {"C": c, "T": t}) for m, c, t in np.ndindex(tiles, 2, 3)]
    dataset = opened(path := write_czi(tmp_path / "a.czi", listed, channel_names={0: "DAPI", 1: "GFP"}))
    assert_array_equal(dataset.raw, frames.squeeze())
    assert dataset.channel.values.tolist() == ["DAPI", "GFP"]
    assert "lie a little apart" in remarks(path)


def test_channels_that_differ_in_planes_phases_or_pixel_type_are_all_read(tmp_path, pixels, opened):
    planes, (single,) = pixels(4, 6, 7), pixels(1, 6, 7)
    tiles = [(frame, (0, 0), {"C": 0, "Z": z}) for z, frame in enumerate(planes)]
    for name, other in (("z.czi", single), ("type.czi", single.astype("u1"))):
        first, second = open_groups(write_czi(tmp_path / name, [*tiles, (other, (0, 0), {"C": 1, "Z": 0})])).values()
        assert_array_equal(first.raw.squeeze(), planes)
        assert_array_equal(second.raw.squeeze(), other)
        assert (first.channel.item(), second.channel.item()) == ("0", "1")
    data = (tmp_path / "z.czi").read_bytes()
    for z in range(4):  # the library writes no phases, which raw Airyscan files have
        data = data.replace(struct.pack("<4sii", b"Z", z, 1), struct.pack("<4sii", b"H", z, 1))
    (tmp_path / "h.czi").write_bytes(data)
    assert_array_equal(opened(tmp_path / "h.czi").raw, [*planes, single])


def test_a_time_point_that_was_skipped_is_nan(tmp_path, pixels, opened):
    movie = pixels(4, 6, 7)
    raw = opened(write_czi(tmp_path / "a.czi", [(movie[t], (0, 0), {"T": t}) for t in (0, 1, 3)])).raw
    assert_array_equal(raw, [movie[0], movie[1], np.full((6, 7), np.nan), movie[3]])


def test_time_stamps_give_the_frame_interval(tmp_path, pixels, opened):
    path = write_czi(tmp_path / "a.czi", [(frame, (0, 0), {"T": t}) for t, frame in enumerate(pixels(3, 6, 7))])
    add_czi_time_stamps(path, [500, 560, 620])
    assert opened(path).frame_interval == 60


@pytest.mark.parametrize(("samples", "dtype"), [(1, "u1"), (1, "u2"), (3, "u1"), (3, "u2")])
def test_jpeg_xr_has_the_pixels_that_zeiss_decodes_and_lzw_those_that_were_packed(tmp_path, opened, samples, dtype):
    czi = pytest.importorskip("pylibCZIrw.czi")
    bgr = (np.indices((40, 50, samples)).T @ [1, 1, 50]).T.astype(dtype, order="C")
    rgb = np.ascontiguousarray(bgr[..., ::-1]).squeeze()
    # Zeiss marks 8-bit colour as blue, green, red, by the last byte of the identifier of the pixel format.
    xr = imagecodecs.jpegxr_encode(rgb, level=1.0).replace(b"\x76\x8d\xc9\x0d", b"\x76\x8d\xc9\x0c")
    for code, encode in ((2, imagecodecs.lzw_encode), (4, lambda _: xr)):
        path = recompress_czi(write_czi(tmp_path / f"{code}.czi", [(bgr, (0, 0), {})]), code, encode)
        assert_array_equal(opened(path).raw.transpose("y", "x", ...), rgb)
    with czi.open_czi(str(path)) as document:
        assert_array_equal(document.read(), bgr)
