"""The report's plots, one at a time.

Each function takes ``images`` and ``axes`` as `fmdscale.denoise` does, computes what it draws at once, and returns a
`matplotlib.figure.Figure`. None uses pyplot.

Example:
    >>> import fmdscale as fs
    >>> stack = fs.simulate("nuclei", captures=4, shape=(64, 64)).raw
    >>> fs.plots.variance(stack).savefig("variance.png")
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from fmdscale.errors import InputError
from fmdscale.ops import exposure, motion
from fmdscale.ops.images import labelled, labelled_like, matched_reference
from fmdscale.ops.noise import estimate_noise
from fmdscale.schema import FOV_DIMS, FRAME_DIMS, describe_stack, stack_dims
from fmdscale.studies import charts
from fmdscale.studies.pictures import pictures

__all__ = ["before_after", "bleaching", "clipping", "drift", "spectrum", "variance"]


def _titled(images: xr.DataArray, size: tuple[float, float]) -> Figure:
    figure = Figure(figsize=size, layout="constrained")
    labels = {dim: images[dim] for dim in (*FOV_DIMS, "channel") if dim in images.coords}
    if shared := {dim: label.item() for dim, label in labels.items() if label.size == 1}:
        figure.suptitle(describe_stack(shared), fontsize=9, parse_math=False)  # a label's $ is no formula
    return figure


def _chart(draw: Callable[..., None], images: xr.DataArray, *values: Any) -> Figure:
    figure = _titled(images, (5.0, 3.6))
    draw(figure.add_subplot(), *values)
    return figure


def _one_stack(images: Any, axes: str | None = None) -> xr.DataArray:
    array = labelled(images, axes=axes)
    if several := [dim for dim in stack_dims(array.dims) if array.sizes[dim] > 1]:
        raise InputError(f"This plot shows one stack, but there are several. Choose with .sel({several[0]}=...).")
    return array.squeeze(stack_dims(array.dims))


def variance(images: Any, *, axes: str | None = None) -> Figure:
    """Plot one stack's noise variance against its mean, with the line that `estimate_noise` fits to it.

    Example:
        >>> import fmdscale as fs
        >>> fs.plots.variance(fs.simulate("nuclei", captures=4, shape=(64, 64)).raw)
        <Figure ... with 1 Axes>
    """
    stack = _one_stack(images, axes)
    return _chart(charts.variance, stack, *charts.calibrate(stack))


def spectrum(images: Any, *, axes: str | None = None) -> Figure:
    """Plot one stack's noise variance by spatial frequency, in cycles per pixel. White noise is 1 everywhere.

    Example:
        >>> import fmdscale as fs
        >>> fs.plots.spectrum(fs.simulate("nuclei", captures=4, shape=(64, 64), correlation=0.4).raw)
        <Figure ... with 1 Axes>
    """
    stack = _one_stack(images, axes)
    return _chart(charts.spectrum, stack, charts.calibrate(stack)[1])


def drift(images: Any, *, axes: str | None = None) -> Figure:
    """Plot how many pixels each capture lies from its stack's mean position, with lines for every stack.

    Example:
        >>> import fmdscale as fs
        >>> fs.plots.drift(fs.simulate("nuclei", captures=4, shape=(64, 64), drift=0.5).raw)
        <Figure ... with 1 Axes>
    """
    array = labelled(images, axes=axes)
    return _chart(charts.drift, array, motion.drift(array).compute())


def bleaching(images: Any, *, axes: str | None = None) -> Figure:
    """Plot each capture's mean above the offset, in percent of the first capture's, with a line for every stack.

    Example:
        >>> import fmdscale as fs
        >>> fs.plots.bleaching(fs.simulate("nuclei", captures=4, shape=(64, 64), bleaching=0.05).raw)
        <Figure ... with 1 Axes>
    """
    array = labelled(images, axes=axes)
    found = xr.Dataset({"means": exposure.brightness(array), "offset": estimate_noise(array)["offset"]}).compute()
    return _chart(charts.bleaching, array, found["means"], found["offset"])


def clipping(images: Any, *, axes: str | None = None) -> Figure:
    """Plot the percentage of each capture's pixels that the detector clipped, with a line for every stack.

    Example:
        >>> import fmdscale as fs
        >>> fs.plots.clipping(fs.simulate("nuclei", captures=4, shape=(64, 64), photons=100).raw)
        <Figure ... with 1 Axes>
    """
    array = labelled(images, axes=axes)
    return _chart(charts.clipping, array, exposure.clipping(array).compute())


def before_after(images: Any, denoised: Any, *, axes: str | None = None) -> Figure:
    """Show a raw frame and its result on one grey scale, and their difference, which should look like pure noise.

    Of a stack, it shows the first capture of the middle plane.

    Example:
        >>> import fmdscale as fs
        >>> raw = fs.simulate("nuclei", captures=4, shape=(64, 64)).raw
        >>> fs.plots.before_after(raw, fs.average(raw, 4))
        <Figure ... with 6 Axes>
    """
    stack = _one_stack(images, axes)
    array = labelled(images, axes=axes)
    result = _one_stack(matched_reference(labelled_like(denoised, array, "denoised"), array))
    place = {"capture": 0, "z": stack.sizes.get("z", 1) // 2}
    frames = (np.asarray(one.isel(place, missing_dims="ignore").transpose(*FRAME_DIMS)) for one in (stack, result))
    figure = _titled(stack, (11.0, 3.6))
    for panel, (name, picture) in zip(figure.subplots(1, 3), pictures(*frames).items(), strict=True):
        shown = panel.imshow(picture.values, cmap=picture.colours, vmin=picture.low, vmax=picture.high)
        panel.set(title=name, xticks=[], yticks=[])
        figure.colorbar(shown, ax=panel, shrink=0.8)
    return figure
