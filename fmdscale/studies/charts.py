"""The charts of the report and of `fmdscale.plots`. Each draws values that are already measured on matplotlib axes."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from fmdscale.kernels.estimators.fitting import Calibration, fit_noise
from fmdscale.kernels.noise.model import neighbour_correlation
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array
from fmdscale.ops.noise import pooled_dims
from fmdscale.ops.sampling import bounded_part, measure_stacks

_BLUE, _ORANGE, _GREY = "#1f6fb2", "#d9730d", "#7a838c"


def calibrate(stack: xr.DataArray) -> tuple[Array, Calibration]:
    """Measure the noise in a limited part of one stack. Gives the points of variance against mean, and their fit."""
    evidence = measure_stacks(bounded_part(stack), pooled_dims(stack, None), "auto").values.item()
    return evidence.curve, fit_noise([evidence])


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.locator_params(nbins=5)


def _explain_absence(axes: Axes, reason: str) -> None:
    axes.set(xticks=[], yticks=[])
    text = f"Not measured:\n{reason or 'there are no pixels'}"
    axes.text(0.5, 0.5, text, ha="center", va="center", color=_GREY, transform=axes.transAxes)


def variance(axes: Axes, curve: Array, calibration: Calibration) -> None:
    _label(axes, "Variance against mean", "mean", "variance")
    if len(curve) == 0:
        return _explain_absence(axes, calibration.note)
    a, b = calibration.noise[:2]
    ends = np.array([curve[:, 0].min(), curve[:, 0].max()])
    source = "between captures" if calibration.estimator == "stack" else "in single frames"
    axes.plot(curve[:, 0], curve[:, 1], "o", color=_BLUE, markersize=4, label=f"measured {source}")
    axes.plot(ends, a * ends + b, color=_ORANGE, label=f"a = {a:.3g}, b = {b:.3g}")
    axes.set_ylim(0, 1.3 * curve[:, 1].max())
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False, fontsize=9, loc="upper left")


def spectrum(axes: Axes, calibration: Calibration) -> None:
    _label(axes, "Noise spectrum", "cycles per pixel", "relative variance")
    variances = calibration.noise.spectrum
    if np.isnan(variances).any():
        return _explain_absence(axes, calibration.note)
    frequencies = np.arange(BLOCK) / (2 * BLOCK)
    axes.plot(frequencies, variances.mean(axis=1), "o-", color=_BLUE, markersize=4, label="along y")
    axes.plot(frequencies, variances.mean(axis=0), "o-", color=_ORANGE, markersize=4, label="along x")
    axes.axhline(1, color=_GREY, linestyle=":")
    axes.set_ylim(0, 1.7 * max(variances.mean(axis=axis).max() for axis in (0, 1)))
    measured = f"neighbours' correlation {neighbour_correlation(variances):z.2f}"
    title = "taken as white: no clear correlation" if (variances == 1).all() else measured
    axes.legend(frameon=False, fontsize=9, loc="upper right", ncols=2, title=title, title_fontsize=9)


def _over_planes(values: xr.DataArray) -> xr.DataArray:
    """The mean of the planes that have a value, as ``(..., capture)``."""
    values = values if "capture" in values.dims else values.expand_dims("capture")
    if "z" in values.dims:
        values = values.sum("z") / values.count("z").where(lambda count: count > 0)
    return values.transpose(..., "capture")


def _lines(axes: Axes, values: xr.DataArray, colour: str, label: str | None = None) -> None:
    """A line for each stack."""
    rows = values.values.reshape(-1, values.sizes["capture"])
    rows = rows[np.isfinite(rows).any(axis=1)]
    marker = "o" if rows.shape[1] <= 16 else ""
    alpha = max(1 / np.sqrt(max(len(rows), 1)), 0.3)
    for i, row in enumerate(rows):
        axes.plot(values["capture"], row, color=colour, alpha=alpha, marker=marker, ms=3, label=None if i else label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _at_least(axes: Axes, low: float, high: float) -> None:
    """Widen the y axis to this range, so that negligible changes look negligible."""
    bottom, top = axes.get_ylim()
    axes.set_ylim(min(bottom, low), max(top, high))


def drift(axes: Axes, shifts: xr.DataArray | None) -> None:
    _label(axes, "Drift", "capture", "pixels from the mean position")
    if shifts is None or shifts.isnull().all():
        return _explain_absence(axes, "there is one capture" if shifts is None else "too little to align")
    for axis, colour in (("y", _BLUE), ("x", _ORANGE)):
        _lines(axes, _over_planes(shifts.sel(axis=axis)), colour, f"along {axis}")
    _at_least(axes, -1, 1)
    axes.legend(frameon=False, fontsize=9, ncols=2)


def bleaching(axes: Axes, means: xr.DataArray, offset: xr.DataArray) -> None:
    _label(axes, "Bleaching", "capture", "signal, % of the first capture")
    signal = _over_planes(means - offset.fillna(0))
    first = signal.isel(capture=0, drop=True)
    if signal.sizes["capture"] < 2 or not (first > 0).any():
        return _explain_absence(axes, "there is one capture" if signal.sizes["capture"] < 2 else "no signal at first")
    _lines(axes, 100 * signal / first.where(first > 0), _BLUE)
    _at_least(axes, 90, 105)


def traces(axes: Axes, raw: Array, denoised: Array | None = None) -> None:
    """A line for each row of ``raw``, one above the other and numbered from the top."""
    _label(axes, "Traces", "capture", "")
    known = np.ma.masked_invalid(raw)
    means, step = known.mean(axis=1).filled(0), float(known.ptp(axis=1).filled(0).max()) or 1.0
    heights = -step * np.arange(len(raw))
    for values, colour, name in ((raw, _GREY, "raw"), (denoised, _BLUE, "denoised")):
        if values is not None:
            lines = axes.plot(
                (values - (means - heights)[:, None]).T, color=colour, linewidth=0.7 if name == "raw" else 1.3
            )
            lines[0].set_label(name)
    axes.set_yticks(heights, [str(number + 1) for number in range(len(raw))])
    axes.set_ylabel(f"traces lie {EngFormatter(places=1, sep='')(step)} apart")
    axes.margins(x=0)
    axes.legend(frameon=False, fontsize=9, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.98))


def clipping(axes: Axes, shares: xr.DataArray) -> None:
    _label(axes, "Clipping", "capture", "% of pixels")
    _lines(axes, 100 * _over_planes(shares), _BLUE)
    _at_least(axes, -0.05, 1)
