"""HDF5, NWB, DeltaVision, MRC and bioio's plugins."""

import io
import struct
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import dask.array as da
import fsspec
import h5py
import mrc
import mrcfile
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fmdscale as fs
from fmdscale.io.sources.formats import plugins
from fmdscale.lineage import lineage_of


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    return path


def test_the_one_movie_in_an_hdf5_file_is_read_also_from_a_url(tmp_path, pixels, opened, remarks):
    arrays = {"a/movie": (movie := pixels(5, 20, 30)), "mean": pixels(20, 30), "shifts": pixels(50, 2)}
    write_hdf5(buffer := io.BytesIO(), **arrays)
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.h5", buffer.getvalue())
    for source in (write_hdf5(tmp_path / "a.h5", **arrays), f"memory://{tmp_path.name}/a.h5"):
        assert_array_equal(opened(source).raw.values, movie, strict=True)
        assert "is read from its movie, /a/movie" in remarks(source)


def test_several_movies_are_listed_and_one_can_be_chosen(tmp_path, pixels, opened, refusal, cli):
    path = write_hdf5(tmp_path / "a.h5", green=pixels(5, 20, 30), red=(red := pixels(5, 20, 30)))
    assert "/green (5x20x30 uint16), /red (5x20x30 uint16). Choose one with --dataset" in refusal(path)
    assert "no images at blue. It has: /green" in refusal(path, dataset="blue")
    assert_array_equal(opened(path, dataset="red").raw, red)
    assert len({lineage_of(fs.open_archive(path, dataset=name).raw).ids.item() for name in ("red", "green")}) == 2
    assert cli("info", path, "--dataset", "red").error is None


def test_dimension_labels_give_the_axes(tmp_path, pixels, opened):
    path = write_hdf5(tmp_path / "a.h5", data=(array := pixels(3, 20, 30, 2, 4)))
    with h5py.File(path, "r+") as file:
        file["data"].attrs["element_size_um"] = [2, 0.4, 0.2]
        for dim, label in zip(file["data"].dims, "zyxct", strict=True):
            dim.label = label
    dataset = opened(path)
    assert_array_equal(dataset.raw.transpose("z", "y", "x", "channel", "capture"), array)
    assert (dataset.pixel_size, dataset.pixel_aspect, dataset.z_step) == (0.2, 2, 2)


def test_frames_come_first_only_where_the_shape_leaves_no_doubt_or_axes_says_so(tmp_path, pixels, opened, refusal):
    short = write_hdf5(tmp_path / "a.h5", data=(movie := pixels(64, 70, 6)))
    assert_array_equal(opened(short).raw.transpose("y", "x", "capture"), movie)
    assert_array_equal(opened(short, axes="TYX").raw, movie)
    square = write_hdf5(tmp_path / "b.h5", data=(movie := pixels(40, 40, 50)))
    assert "such as TYX or YXT" in refusal(square)
    assert_array_equal(opened(square, axes="YXT").raw.transpose("y", "x", "capture"), movie)


def test_nwb_gives_its_image_series_with_rate_and_spacing(tmp_path, pixels, opened):
    arrays = {"acquisition/movie/data": (movie := pixels(5, 20, 30, 2)), "processing/masks": pixels(9, 20, 30)}
    with h5py.File(write_hdf5(tmp_path / "a.nwb", **arrays), "r+") as file:
        file.attrs["nwb_version"], series = "2.7.0", file["acquisition/movie"]
        series.attrs["neurodata_type"] = "TwoPhotonSeries"
        series.create_dataset("starting_time", data=0.0).attrs["rate"] = 8.0
        series.create_dataset("imaging_plane/grid_spacing", data=[1e-6, 1e-6, 5e-6]).attrs["unit"] = "meters"
    dataset = opened(tmp_path / "a.nwb")
    assert_array_equal(dataset.raw.transpose("capture", "y", "x", "z"), movie)
    assert [dataset[name].item() for name in ("pixel_size", "z_step", "frame_interval")] == pytest.approx([1, 5, 0.125])


def test_hdf5_frames_that_were_never_written_are_counted(tmp_path, remarks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("movie", (9, 20, 30), "u2", chunks=(1, 20, 30))[:4] = 1
    assert "5 chunks that were never written" in remarks(tmp_path / "a.h5")


@pytest.mark.parametrize("dtype", ["i1", "i2", "<u2", ">u2", "f4"])
@pytest.mark.parametrize(("shape", "dims"), [((3,), ("z",)), ((2, 3), ("capture", "z"))])
def test_mrc_has_the_pixels_and_sizes_that_mrcfile_wrote(tmp_path, pixels, opened, dtype, shape, dims):
    with mrcfile.new(tmp_path / "a.mrc", array := pixels(*shape, 5, 6, dtype=dtype)) as file:
        file.voxel_size = (1000, 2000, 5000)
    dataset = opened(tmp_path / "a.mrc")
    assert_array_equal(dataset.raw.transpose(*dims, "y", "x"), array)
    assert [dataset[name].item() for name in ("pixel_size", "pixel_aspect", "z_step")] == pytest.approx([0.1, 2, 0.5])


@pytest.mark.parametrize("order", [0, 1, 2])
def test_deltavision_has_the_axes_that_its_library_reads(tmp_path, pixels, opened, refusal, order):
    mrc.save(pixels(24, 5, 6), str(path := tmp_path / "a.dv"))
    data = bytearray(path.read_bytes())
    struct.pack_into("<2h12x4h", data, 180, 2, order, 3, 435, 525, 632)  # which the library writes for 4 axes at most
    path.write_bytes(data)
    with mrc.DVFile(path) as file:
        dims = [{"T": "capture", "C": "channel"}.get(axis, axis.lower()) for axis in file.axes]
        assert_array_equal(opened(path).raw.transpose(*dims), file.asarray())
    assert opened(path).channel.values.tolist() == ["435nm", "525nm", "632nm"]
    path.write_bytes(path.read_bytes()[:-1])
    assert "it is truncated" in refusal(path)


class NpyReader:
    """The part of bioio's interface that a plugin must give."""

    scenes, channel_names, time_interval = ("a", "b"), ("DAPI", "GFP"), 4.0
    dims, physical_pixel_sizes = SimpleNamespace(order="TCYX"), SimpleNamespace(X=0.2, Y=0.2, Z=None)

    def __init__(self, path):
        self.array = np.load(path)
        self.shape, self.dtype = self.array.shape[1:], self.array.dtype

    def set_scene(self, index):
        self.dask_data = da.from_array(self.array[index])


def test_an_installed_bioio_plugin_reads_its_format(tmp_path, pixels, opened, refusal, monkeypatch, request):
    np.save(tmp_path / "a.npy", array := pixels(2, 3, 2, 5, 6))
    (tmp_path / "notes.txt").write_text("no image, though the plugin claims it")
    metadata = SimpleNamespace(get_supported_extensions=lambda: [".npy", ".txt"], get_reader=lambda: NpyReader)
    monkeypatch.setattr(plugins, "entry_points", lambda group: [EntryPoint("npy", "npy", group)])
    monkeypatch.setattr(EntryPoint, "load", lambda entry: SimpleNamespace(ReaderMetadata=metadata))
    plugins._readers.cache_clear()
    request.addfinalizer(plugins._readers.cache_clear)
    dataset = opened(tmp_path)
    assert_array_equal(dataset.raw.transpose("fov", "capture", "channel", ...), array)
    assert (dataset.channel[1], dataset.pixel_size[0], dataset.frame_interval[0]) == ("GFP", 0.2, 4)
