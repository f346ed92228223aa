"""The napari plugin. The widget's tests need napari and Qt, and run offscreen."""

import os
import threading
import time
from functools import wraps

import dask.array as da
import numpy as np
import pytest
import tifffile

import fmdscale as fs
from fmdscale.viewer.reader import get_reader

MOVIE = np.random.default_rng(0).poisson(30, (3, 4, 2, 32, 32)).astype("u2")


@pytest.fixture
def archive(tmp_path):
    scales = {"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.2, "PhysicalSizeZ": 1.5, "Channel": {"Name": ["DAPI", "<b>GFP"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", MOVIE, metadata={"axes": "TZCYX", **scales})
    fs.ingest(tmp_path / "a.ome.tif", tmp_path / "a.zarr")
    return str(tmp_path / "a.zarr")


def test_an_archive_opens_lazily_with_its_scale_and_channels(archive, tmp_path):
    layers = get_reader(archive)(archive)
    for channel, (data, options, _) in enumerate(layers):
        assert isinstance(data, da.Array)
        np.testing.assert_array_equal(data, MOVIE[:, :, channel])
        assert (options["scale"], options["units"]) == ([1, 1.5, 0.2, 0.2], ["pixel", "um", "um", "um"])
    assert [(options["name"], options["colormap"]) for _, options, _ in layers] == [
        ("raw DAPI", "#0000FF"),
        ("raw <b>GFP", "#00FF00"),
    ]
    assert get_reader(str(tmp_path)) is None


def test_the_widget_denoises_a_layer_off_the_windows_thread(archive, monkeypatch):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    napari = pytest.importorskip("napari")
    from qtpy.QtWidgets import QApplication

    from fmdscale.viewer import widget

    application, viewer, threads = QApplication.instance() or QApplication([]), napari.components.ViewerModel(), []
    monkeypatch.setattr(
        widget,
        "denoise",
        wraps(fs.denoise)(lambda *a, **k: threads.append(threading.current_thread()) or fs.denoise(*a, **k)),
    )
    panel = widget.DenoiseWidget(viewer)
    for data, options, _ in get_reader(archive)(archive):
        viewer.add_image(data, **options)

    def press(axes):
        panel.method.value, panel.axes.value = "nlm", axes
        panel.run()
        assert not panel.start.enabled
        while not panel.start.enabled:
            application.processEvents()
            time.sleep(0.01)

    press("YX")
    assert "one letter for each axis" in panel.status.value
    press("")
    result = viewer.layers["raw DAPI denoised"]
    np.testing.assert_array_equal(result.data, fs.denoise(MOVIE[:, :, 0], "nlm", axes="TZYX"))
    assert result.scale.tolist() == [1, 1.5, 0.2, 0.2]
    assert (str(result.units[-1]), viewer.layers["raw DAPI"].visible) == ("micrometer", False)
    assert threading.main_thread() not in threads
    panel.layer.value = viewer.add_image(MOVIE[:, :, 1], name="other", axis_labels=tuple("tzyx"))
    press("")
    assert viewer.layers["other denoised"].data.shape == (3, 4, 32, 32)
