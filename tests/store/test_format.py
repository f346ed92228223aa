"""What goes into a store comes out of it, through fmdscale and through plain xarray."""

import shutil

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale import schema
from tests.store.samples import FRAME, NOISE, Camera, assert_holds, frames, plain, shards, write_ragged, write_stack


def test_plain_xarray_shows_the_six_dimensions_and_exact_pixels(lab):
    stored = plain(lab.archive)
    assert stored.raw.dims == ("modality", "sample", "fov", "capture", "y", "x")
    assert stored.raw.dtype == np.uint8
    assert_holds(stored.raw, lab.stacks)
    assert stored.captures.values.tolist() == [[[5, 3], [0, 4]]]
    assert_holds(stored.raw.where(stored.capture < stored.captures), lab.stacks)


@pytest.mark.parametrize("masked", [True, False])
def test_what_was_never_captured_takes_no_space_and_opens_as_nan_or_zero(lab, masked):
    raw = fs.open_archive(lab.archive, masked=masked).raw
    assert raw.dtype == (np.float32 if masked else np.uint8)
    assert_holds(raw, lab.stacks)
    assert len(shards(lab.archive)) == 3


def test_real_stacks_are_stored_bit_for_bit(data, tmp_path):
    from skimage.io import imread

    source = data / "fmd" / "Confocal_BPAE_B"
    fs.ingest(source, tmp_path / "fmd.zarr")
    expected = np.stack([imread(path) for path in sorted((source / "raw" / "2").glob("*.png"))])
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "fmd.zarr").raw.sel(fov=2).squeeze(), expected)


def test_long_stacks_span_several_shards(tmp_path, two_frame_shards):
    stacks = write_ragged(tmp_path / "files")
    fs.ingest(tmp_path / "files", tmp_path / "a.zarr")
    assert len(shards(tmp_path / "a.zarr")) == 3 + 2 + 2
    assert_holds(plain(tmp_path / "a.zarr").raw, stacks)
    assert_holds(fs.open_archive(tmp_path / "a.zarr").raw, stacks)


def test_planes_and_channels_come_after_fov(tmp_path, two_frame_shards):
    pixels = np.random.default_rng(0).integers(0, 4096, (3, 4, 2, *FRAME), np.uint16)
    tifffile.imwrite(tmp_path / "cells.tif", pixels, imagej=True, metadata={"axes": "TZCYX"})
    fs.ingest(tmp_path / "cells.tif", tmp_path / "a.zarr")
    for raw in (plain(tmp_path / "a.zarr").raw, fs.open_archive(tmp_path / "a.zarr").raw):
        assert raw.dims[3:] == ("channel", "z", "capture", "y", "x")
        np.testing.assert_array_equal(raw.squeeze().transpose("capture", "z", "channel", ...), pixels)


def test_another_frame_format_becomes_a_child_group(lab):
    small = write_stack(lab.files, "D", 1, frames(9)[:, :8, :8].copy())
    fs.ingest(lab.files, lab.archive)
    first, second = fs.open_groups(lab.archive)
    assert_holds(plain(lab.archive).raw, lab.stacks)
    assert_holds(plain(lab.archive, group=second).raw, {("D", 1): small})
    assert_holds(fs.open_archive(lab.archive, group=first).raw, lab.stacks)
    with pytest.raises(fs.InputError, match=second):
        fs.open_archive(lab.archive)


@settings(max_examples=12)
@given(
    dims=st.sets(st.sampled_from(["fov", "channel", "z", "capture", "well"])).flatmap(
        lambda dims: st.permutations([*sorted(dims), "y", "x"])
    ),
    dtype=st.sampled_from(["u1", ">u2", "i2", "i4", "f2", "f4", "f8", "?"]),
    room=st.integers(1, 40),
    seed=st.integers(0, 999),
)
def test_any_order_type_and_chunking_gives_the_same_pixels(tmp_path_factory, dims, dtype, room, seed):
    rng, store = np.random.default_rng(seed), tmp_path_factory.mktemp("any") / "a.zarr"
    images = xr.DataArray(rng.uniform(0, 200, rng.integers(1, 4, len(dims))).astype(dtype), dims=dims, name="raw")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "_BLOCK_PIXELS", room)
        fs.save(images.chunk({dim: int(rng.integers(1, 4)) for dim in dims}) if seed % 3 else images, store)
    for stored in (plain(store).raw, fs.open_archive(store, masked=False).raw):
        assert stored.dtype.name == images.dtype.name
        np.testing.assert_array_equal(stored.transpose(*dims), images)


def test_masking_loses_nothing_of_wide_integers(tmp_path):
    fs.save(xr.DataArray(np.full((2, 2), 2**24 + 1, np.int32), dims=("y", "x"), name="raw"), tmp_path / "a.zarr")
    assert fs.open_archive(tmp_path / "a.zarr").raw.values.tolist() == [[2**24 + 1] * 2] * 2


def test_frames_of_zeros_are_stored_and_stay_zeros(tmp_path):
    dark = xr.DataArray(np.zeros((2, *FRAME), np.uint8), dims=("capture", "y", "x"), name="raw")
    fs.save(dark.assign_attrs(_FillValue=0, missing_value=0), tmp_path / "a.zarr")
    assert len(shards(tmp_path / "a.zarr")) == 1
    for stored in (plain(tmp_path / "a.zarr"), fs.open_archive(tmp_path / "a.zarr")):
        assert (stored.raw == 0).all()


def test_an_inherited_encoding_does_not_round_or_scale_a_result(lab):
    raw = xr.open_zarr(lab.archive).raw
    values = np.resize([0.4, 1.6, 300], raw.shape)
    result = raw.copy(data=values).assign_attrs(scale_factor=2, add_offset=7)
    assert result.encoding["dtype"] == np.uint8
    fs.save(result, lab.result)
    np.testing.assert_array_equal(plain(lab.result).raw, values)


def test_after_other_operations_all_nan_stacks_are_recorded_as_absent(lab, two_frame_shards):
    fs.save(fs.open_archive(lab.archive).raw / 2, lab.result)
    halves = {key: pixels / 2 for key, pixels in lab.stacks.items()}
    assert_holds(plain(lab.result).raw, halves)
    assert_holds(fs.open_archive(lab.result).raw, halves)
    assert len(shards(lab.result)) == 3 + 2 + 2


@pytest.mark.parametrize(
    "change",
    [lambda raw: raw.fillna(7), lambda raw: raw.roll(fov=1, capture=2), lambda raw: raw - raw.mean("fov")],
    ids=["fillna", "roll", "reduction"],
)
@pytest.mark.filterwarnings("ignore:.*encountered in divide")
def test_operations_that_move_or_fill_gaps_are_saved_in_full(lab, change):
    raw = fs.open_archive(lab.archive).raw
    fs.save(change(raw), lab.result)
    np.testing.assert_allclose(fs.open_archive(lab.result).raw, change(raw.compute()), atol=1e-4)


def test_absent_stacks_are_not_read_in_a_chain_of_our_operations(tmp_path):
    camera = Camera()
    raw = camera.images({("B", 1): 4, ("C", 2): 2})
    outcome = fs.save(fs.denoise(fs.average(raw, 2), noise=NOISE), tmp_path / "a.zarr")
    assert outcome.written == 2
    assert camera.reads == {("B", 1): 1, ("C", 2): 1}


def test_a_result_keeps_its_noise_model_and_recipe(lab):
    clean = fs.denoise(fs.open_archive(lab.archive).raw)
    fs.save(clean, lab.result)
    expected = clean.compute()
    for stored in (plain(lab.result).denoised, fs.open_archive(lab.result).denoised):
        np.testing.assert_array_equal(stored, expected)
        for name in ("a", "b", "offset"):
            np.testing.assert_array_equal(stored[name], expected[name])
        assert stored.attrs["recipe"][-1]["method"] == "fmdnet"
        assert stored.attrs["fmdscale_version"] == fs.__version__


def test_coordinates_of_every_kind_come_back(lab, two_frame_shards):
    times = np.datetime64("2024-05-01", "ns") + np.arange(5) * np.timedelta64(3, "s")
    coords = {
        "y": np.arange(FRAME[0]) * 0.3,
        "x": np.arange(FRAME[1]) * 0.3,
        "capture": np.arange(10, 15),
        "time": ("capture", times),
        "distance": (("y", "x"), np.random.default_rng(0).random(FRAME)),
        "stain": ("sample", ["DAPI", "Alexa 488 µ"]),
        "well": (("sample", "fov"), [[1, 2], [3, 4]]),  # also where there is no stack
        "operator": "Ada",
        "day": times[0],
        "exposure": np.timedelta64(20_000_000, "ns"),
    }
    raw = fs.open_archive(lab.archive).raw.assign_coords(coords).assign_attrs(gain=np.float32(2))
    fs.save(raw, lab.result)
    for stored in (plain(lab.result).raw, fs.open_archive(lab.result).raw):
        assert stored.attrs["gain"] == 2
        for name in coords:
            assert stored[name].values.tolist() == raw[name].values.tolist()


def test_a_label_that_is_no_valid_text_is_kept(tmp_path):
    labels = ["caf\udce9", "plain"]  # as Python reads a Latin-1 file name
    index = xr.Variable("sample", np.array(labels, object))
    fs.save(xr.DataArray(np.ones((2, 2, 2)), {"source": index}, ("sample", "y", "x"), "raw"), tmp_path / "a.zarr")
    assert fs.open_archive(tmp_path / "a.zarr").source.values.tolist() == labels
    assert plain(tmp_path / "a.zarr").source.values.tolist() == ["caf\\udce9", "plain"]


def test_lazy_tables_are_saved_beside_images(lab, two_frame_shards):
    raw = fs.open_archive(lab.archive).raw
    tables = {
        "score": fs.psnr(raw, raw + 1, data_range=255),
        "a": fs.estimate_noise(raw).a,
        "is_empty": raw.isnull().all(["y", "x"]),  # true where no shard is
        "profile": raw.sum(["capture", "x"]),
        "total": raw.sum(),
    }
    result = raw.to_dataset().assign(tables)
    fs.save(result, lab.result)
    for stored in (plain(lab.result), fs.open_archive(lab.result)):
        for name in tables:
            np.testing.assert_array_equal(stored[name], result[name])


def test_a_dataset_of_tables_alone_can_be_saved_and_used_again(lab):
    raw = fs.open_archive(lab.archive).raw
    noise = fs.estimate_noise(raw)
    fs.save(noise, lab.result)
    stored = fs.open_archive(lab.result)
    xr.testing.assert_equal(stored, noise.compute())
    np.testing.assert_array_equal(plain(lab.result).spectrum, stored.spectrum)
    np.testing.assert_array_equal(fs.denoise(raw, noise=stored), fs.denoise(raw, noise=noise))


def test_a_block_of_another_type_than_declared_is_not_stored(tmp_path):
    blocks = da.ones(FRAME, dtype=np.int32).map_blocks(np.negative, dtype=np.float32)
    with pytest.raises(fs.StoreError, match=r"int32.*declares float32"):
        fs.save(xr.DataArray(blocks, dims=("y", "x"), name="raw"), tmp_path / "a.zarr")


def test_opening_and_building_a_result_compute_nothing(lab):
    def refuse(*arguments, **options):
        raise AssertionError("computed")

    with dask.config.set(scheduler=refuse):
        assert fs.denoise(fs.open_archive(lab.archive).raw).chunks is not None


def test_a_rewritten_store_gets_new_dask_keys(lab):
    before = fs.open_archive(lab.archive).raw.data.name
    assert fs.open_archive(lab.archive).raw.data.name == before
    write_stack(lab.files, "B", 2, frames(7))
    fs.ingest(lab.files, lab.archive, replace=True)
    assert fs.open_archive(lab.archive).raw.data.name != before


def test_any_zarr_store_can_be_read(lab):
    with zarr.storage.ZipStore(shutil.make_archive(lab.result, "zip", lab.archive), mode="r") as zipped:
        assert_holds(fs.open_archive(zipped).raw, lab.stacks)
        assert fs.verify(zipped) == []


def test_info_counts_what_was_captured(lab, cli):
    printed = cli("info", lab.archive).out
    assert "raw: 3 stacks, 12 frames of 16x20 uint8, 3.84 kB" in printed
    assert "capture: 5" in printed
