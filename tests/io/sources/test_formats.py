"""PNG, OME-Zarr, and what is not read."""

import json
import os
import shutil
import sys

import imagecodecs
import ngff_zarr
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

import fmdscale as fs
from fmdscale.errors import InputError, StoreError
from fmdscale.io.sources import formats
from fmdscale.lineage import lineage_of


@pytest.mark.parametrize(("samples", "dtype"), [((), "u1"), ((), "u2"), ((2,), "u1"), ((3,), "u1"), ((4,), "u1")])
def test_png_keeps_depth_and_colours_and_drops_alpha(tmp_path, pixels, opened, remarks, samples, dtype):
    Image.fromarray(frame := pixels(7, 9, *samples, dtype=dtype)).save(tmp_path / "a.png")
    expected = np.moveaxis(np.atleast_3d(frame), -1, 0)[: 3 if samples >= (3,) else 1].squeeze()
    assert_array_equal(opened(tmp_path / "a.png").raw.values, expected, strict=True)
    assert ("alpha channel" in remarks(tmp_path / "a.png")) == (samples in ((2,), (4,)))


def test_the_fourth_channel_of_a_16_bit_png_is_kept(tmp_path, pixels, opened):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(array := pixels(7, 9, 4)))
    assert_array_equal(opened(tmp_path / "a.png").raw.transpose("y", "x", ...), array)


def test_a_one_bit_png_holds_zeros_and_ones(tmp_path, pixels, opened):
    Image.fromarray(mask := pixels(7, 9) > 2000).save(tmp_path / "a.png")
    assert_array_equal(opened(tmp_path / "a.png").raw, mask)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_png_palette_gives_its_colours_and_not_its_indices(tmp_path, pixels, opened, mode):
    image, palette = Image.fromarray(pixels(7, 9, dtype="u1") % 12), pixels(12, 3, dtype="u1")
    image.putpalette((palette if mode == "RGB" else palette[:, [0, 0, 0]]).tobytes())
    image.save(tmp_path / "a.png")
    assert_array_equal(opened(tmp_path / "a.png").raw.transpose("y", "x", ...), image.convert(mode))


def test_a_cut_flipped_or_animated_png_is_named(tmp_path, pixels, opened, refusal):
    (image := Image.fromarray(pixels(32, 32))).save(path := tmp_path / "a.png")
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    assert "a.png cannot be read: it is truncated" in refusal(path)
    path.write_bytes(whole[:500] + bytes([whole[500] ^ 1]) + whole[501:])
    with pytest.raises(InputError, match=r"a\.png cannot be read"):
        opened(path).compute()
    image.save(path, save_all=True, append_images=[Image.fromarray(pixels(32, 32))])
    assert "animated" in refusal(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.JPG", b"\xff\xd8", "lossy"),
        ("a.tar.gz", b"\x1f\x8b", "Unpack it"),
        ("a.txt", b"text", "fmdscale reads TIFF"),
        ("a.tif", b"", "it is empty"),
        *(
            (f"a.{end}", b"text" * 300, "cannot be read")
            for end in ("tif", "png", "nd2", "czi", "lif", "tar", "ome", "h5", "dv", "nd")
        ),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, refusal, name, content, cause):
    (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path / name)
    assert name in message
    assert cause in message


def test_a_missing_extra_gives_its_install_command(tmp_path, refusal, monkeypatch):
    (tmp_path / "a.nd2").write_bytes(b"ND2")
    monkeypatch.setitem(sys.modules, "nd2", None)
    monkeypatch.delitem(sys.modules, f"{formats.__name__}.nikon", raising=False)
    assert "a.nd2 needs the package nd2: pip install 'fmdscale[nd2]'" in refusal(tmp_path / "a.nd2")


@pytest.fixture
def ome_zarr(tmp_path, pixels):
    array = pixels(3, 2, 2, 8, 10)
    scale, units = {"t": 50, "z": 2, "y": 200, "x": 100}, {"t": "millisecond", "z": "micrometer"}
    image = ngff_zarr.to_ngff_image(
        array, dims=tuple("tczyx"), scale=scale, axes_units=dict.fromkeys("yx", "nanometer") | units
    )
    ngff_zarr.to_ngff_zarr(str(path := tmp_path / "a.ome.zarr"), ngff_zarr.to_multiscales(image, []), version="0.5")
    return path, array


def test_ome_zarr_gives_its_pixels_and_scales(ome_zarr, opened):
    path, array = ome_zarr
    dataset = opened(path)
    assert_array_equal(dataset.raw.transpose("capture", "channel", "z", ...), array)
    found = [dataset[name].item() for name in ("pixel_size", "pixel_aspect", "z_step", "frame_interval")]
    assert found == pytest.approx([0.1, 2, 2, 0.05])


def test_ome_zarr_is_a_source_whose_id_follows_its_chunks(ome_zarr):
    path, _ = ome_zarr
    before = fs.open_archive(path).raw
    with pytest.raises(StoreError, match="never written"):
        fs.save(before, path / "inside.zarr")
    os.utime(next(file for file in path.rglob("0") if file.is_file()), (1, 1))
    assert (lineage_of(fs.open_archive(path).raw).ids != lineage_of(before).ids).all()


def test_a_stray_file_does_not_stand_in_for_a_lost_chunk(ome_zarr, remarks):
    chunk = next(file for file in ome_zarr[0].rglob("0") if file.is_file())
    chunk.rename(chunk.with_name(".DS_Store"))
    assert "lacks 1 of its chunks" in remarks(ome_zarr[0])


def test_chunks_in_folders_that_the_metadata_do_not_declare_never_read_as_zeros(tmp_path, pixels, opened, refusal):
    attributes, path = {"multiscales": [{"version": "0.2", "datasets": [{"path": "0"}]}]}, tmp_path / "a.zarr"
    zarr.create_group(path, zarr_format=2, attributes=attributes).create_array(
        "0", data=(array := pixels(2, 1, 1, 5, 6)), chunk_key_encoding={"name": "v2", "separator": "/"}
    )
    assert_array_equal(opened(path).raw, array.squeeze())
    metadata = json.loads((path / "0/.zarray").read_text())
    del metadata["dimension_separator"]
    (path / "0/.zarray").write_text(json.dumps(metadata))
    assert 'Set "dimension_separator"' in refusal(path)


def test_a_collection_gives_its_images_and_names_a_missing_one(ome_zarr, tmp_path, opened, refusal):
    collection = zarr.create_group(root := tmp_path / "all.zarr", attributes={"ome": {"bioformats2raw.layout": 3}})
    for name in "01":
        shutil.copytree(ome_zarr[0], root / name)
    assert opened(root).sizes["fov"] == 2
    collection.create_group("OME", attributes={"ome": {"series": ["0", "1", "2"]}})
    assert "all.zarr/2 is missing" in refusal(root)


def test_an_image_below_the_root_of_a_store_is_found(ome_zarr, tmp_path, opened):
    zarr.create_group(root := tmp_path / "fiji.zarr").create_group("day1")
    shutil.copytree(ome_zarr[0], root / "day1/cells")
    assert_array_equal(opened(root).raw.transpose("capture", "channel", "z", ...), ome_zarr[1])


def test_a_zarr_store_without_ome_metadata_is_named(tmp_path, refusal):
    zarr.create_array(tmp_path / "a.zarr", shape=(4, 4), dtype="u1")
    assert "without OME metadata" in refusal(tmp_path / "a.zarr")
