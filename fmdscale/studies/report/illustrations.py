"""The report's charts and pictures, as data URLs. They contain no user's labels, so none can be read as markup."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image
from scipy.ndimage import uniform_filter1d

from fmdscale.kernels.types import Array
from fmdscale.studies import charts
from fmdscale.studies.pictures import Picture, pictures
from fmdscale.studies.report.measuring import Measured
from fmdscale.studies.report.series import FEWEST_FRAMES, brightest_row, read_series, trace_most_active
from fmdscale.studies.report.stacks import ReportStack, evenly

MOST_LINES = 12
_SIDE = 256
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "fmdscale"}  # text stays text, and the same data give the same page


class Shown(NamedTuple):
    """A picture as a data URL, and the values at the two ends of its colour scale."""

    url: str
    low: float
    high: float


class ScaleBar(NamedTuple):
    """A scale bar's length and its text."""

    share: float  # of the picture's width
    label: str


class Cut(NamedTuple):
    """A kymograph or a side view: one row of the crop, in frame after frame."""

    pictures: dict[str, Shown]
    row: int
    frames: int


@dataclass
class Illustration:
    """All the pictures of one stack."""

    pictures: dict[str, Shown]
    window: tuple[slice, slice]  # where in the frame they lie
    scale_bar: ScaleBar
    cuts: dict[str, Cut] = field(default_factory=dict)
    traces: str = ""
    places: Sequence[tuple[int, int]] = ()  # of the traces, in the crop


def _url(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _chart(draw: Callable[..., None], *values: Any, wide: bool = False) -> str:
    figure, content = Figure(figsize=(12 if wide else 3.9, 2.9)), io.BytesIO()
    draw(figure.add_axes((0.05, 0.17, 0.94, 0.72) if wide else (0.19, 0.17, 0.77, 0.72)), *values)
    with matplotlib.rc_context(_SVG):  # type: ignore[arg-type]
        figure.savefig(content, format="svg", metadata={"Date": None})
    return _url("svg+xml", content)


def charts_of(stack: ReportStack, peers: Sequence[Measured]) -> dict[str, str]:
    """Chart one stack's noise, and the drift, bleaching and clipping of its peers."""
    curve, calibration = charts.calibrate(stack.frames())
    courses = [
        found.frames.assign(offset=found.figures["offset"]) for found in evenly(peers, MOST_LINES) if found.frames
    ]
    courses = [course if "drift" in course else course.assign(drift=np.nan) for course in courses]
    frames = xr.concat(courses, "place", join="outer", data_vars="all")
    return {
        "Variance against mean": _chart(charts.variance, curve, calibration),
        "Noise spectrum": _chart(charts.spectrum, calibration),
        "Drift": _chart(charts.drift, frames["drift"] if "axis" in frames.dims else None),
        "Bleaching": _chart(charts.bleaching, frames["brightness"], frames["offset"]),
        "Clipping": _chart(charts.clipping, frames["clipping"]),
    }


def _bright_window(frame: Array) -> tuple[slice, slice]:
    """The brightest part of a frame. It is cropped, since scaling it down would average its noise away."""
    known = np.where(np.isfinite(frame), frame, 0)

    def brightest(profile: Array) -> slice:
        centre = int(uniform_filter1d(profile, _SIDE).argmax())
        start = max(min(centre - _SIDE // 2, len(profile) - _SIDE), 0)
        return slice(start, min(start + _SIDE, len(profile)))

    rows = brightest(known.mean(axis=1, dtype=float))
    return rows, brightest(known[rows].mean(axis=0, dtype=float))


def _png(picture: Picture) -> Shown:
    """With a palette, which takes a third of the bytes of colour pixels. Its last entry is for NaN."""
    levels = np.rint(254 * np.clip((picture.values - picture.low) / (picture.high - picture.low), 0, 1))
    image, content = Image.fromarray(np.nan_to_num(levels, nan=255).astype(np.uint8)), io.BytesIO()
    image.putpalette(picture.colours(np.append(np.linspace(0, 1, 255), np.nan), bytes=True)[:, :3].tobytes())
    image.save(content, "png")
    return Shown(_url("png", content), picture.low, picture.high)


def _scale_bar(width: int, pixel_size: float) -> ScaleBar:
    """The longest round length within a quarter of the picture."""
    size, unit = (pixel_size, "\N{MICRO SIGN}m") if pixel_size > 0 else (1.0, "px")
    decade = 10 ** np.floor(np.log10(width * size / 4))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= width * size / 4 * 1.001)
    return ScaleBar(length / size / width, f"{length:g} {unit}")


def _cut(series: Sequence[Array], row: int) -> Cut:
    shown = pictures(*(frames[:, row] for frames in series))
    return Cut({name: _png(picture) for name, picture in shown.items() if name != "residual"}, row, len(series[0]))


def illustrate(stack: ReportStack, result: ReportStack | None) -> Illustration:
    """A bright part of the middle plane's first capture, and its course through time and depth."""
    both = [one for one in (stack, result) if one]
    planes, captures, *_ = stack.shape
    frames = [one.frames().isel(z=planes // 2, capture=0).values for one in both]
    window = _bright_window(frames[0])
    crops = [frame[window] for frame in frames]
    shown = {name: _png(picture) for name, picture in pictures(*crops).items()}
    found = Illustration(shown, window, _scale_bar(crops[0].shape[1], stack.pixel_size))
    if captures >= FEWEST_FRAMES:
        movies = [read_series(one, window, "capture") for one in both]
        traces = trace_most_active(movies)
        found.places, found.traces = traces.places, _chart(charts.traces, *traces.means, wide=True)
        found.cuts["kymograph"] = _cut(movies, traces.places[0][0])
    if planes >= FEWEST_FRAMES:
        volumes = [read_series(one, window, "z") for one in both]
        found.cuts["side view"] = _cut(volumes, brightest_row(volumes[0]))
    return found
