"""A napari widget that denoises a layer in another thread."""

import html
import inspect
import math
from typing import Any

import napari
import numpy as np
import xarray as xr
from magicgui.widgets import ComboBox, Container, Label, LineEdit, PushButton
from napari.qt.threading import create_worker

from fmdscale.errors import FmdscaleError, InputError
from fmdscale.messages import readable_bytes
from fmdscale.ops.denoising import denoise
from fmdscale.ops.methods import ready_methods
from fmdscale.viewer.reader import DIMS_KEY

_MOST_BYTES = 4e9  # of a result, which is held in memory
_KEPT = ("scale", "units", "translate", "colormap", "blending", "contrast_limits", "axis_labels")


def _denoised(data: Any, dims: list[str] | None, axes: str, method: str) -> Any:
    if (size := 4 * math.prod(data.shape)) > _MOST_BYTES:
        raise InputError(
            f"The result would take {readable_bytes(size)} of memory. Use `fmdscale denoise` on its source."
        )
    return np.asarray(denoise(xr.DataArray(data, dims=dims) if dims else data, method, axes=axes or None))


class DenoiseWidget(Container):  # type: ignore[misc,unused-ignore]
    """A panel to choose a layer and a method. The result is computed in a worker thread, and added as a new layer."""

    def __init__(self, viewer: "napari.viewer.Viewer") -> None:
        self.viewer = viewer
        default = inspect.signature(denoise).parameters["method"].default
        self.layer = ComboBox(label="Layer", choices=self._image_layers)
        self.method = ComboBox(label="Method", choices=list(dict.fromkeys([default, *ready_methods()])))
        self.axes = LineEdit(label="Axes", tooltip="A letter for each axis, such as TZYX. Empty for YX or TYX.")
        self.start, self.status = PushButton(text="Denoise"), Label()
        super().__init__(widgets=[self.layer, self.method, self.axes, self.start, self.status])
        self.status.native.setWordWrap(True)
        self.start.clicked.connect(self.run)
        for event in (viewer.layers.events.inserted, viewer.layers.events.removed):
            event.connect(self.layer.reset_choices)

    def _image_layers(self, _: Any = None) -> list[tuple[str, Any]]:
        return [(layer.name, layer) for layer in self.viewer.layers if isinstance(layer, napari.layers.Image)]

    def _say(self, text: str) -> None:
        self.status.value = f"<span>{html.escape(text)}</span>"  # Qt would take a file's text for markup

    def run(self) -> None:
        if (layer := self.layer.value) is None:
            self._say("Open an image first.")
            return
        data, axes = layer.data[0] if layer.multiscale else layer.data, self.axes.value.strip()
        look = {name: getattr(layer, name) for name in _KEPT} | {"rgb": False, "metadata": dict(layer.metadata)}
        if not axes and not layer.rgb and set(layer.axis_labels) <= set("tczyxTCZYX"):
            axes = "".join(layer.axis_labels)  # as the reader of OME-Zarr gives them
        if layer.rgb:
            axes, look = axes or "TZYXC"[-data.ndim :], {"rgb": True, "scale": layer.scale, "units": layer.units}

        def show(result: Any) -> None:
            self.viewer.add_image(result, name=f"{layer.name} denoised", **look)
            layer.visible = False  # or additive blending would show the sum of the two
            self._say("Done.")

        def explain(error: Exception) -> None:
            self._say(str(error) if isinstance(error, FmdscaleError) else repr(error))

        self.start.enabled = False
        self._say(f"Denoising {layer.name}...")
        handlers = {"returned": show, "errored": explain, "finished": lambda: setattr(self.start, "enabled", True)}
        create_worker(_denoised, data, layer.metadata.get(DIMS_KEY), axes, self.method.value, _connect=handlers)
