"""What a report shows of a movie or a volume beyond one frame: a kymograph, a side view and a few traces."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fmdscale.kernels.denoise.tiling import Window
from fmdscale.kernels.types import Array
from fmdscale.studies.report.stacks import ReportStack

FEWEST_FRAMES = 8
MOST_FRAMES = 128
_MOST_PIXELS = 2**26  # that are read for one picture, since a crop costs the reading of whole frames
TRACE_SIDE = 5
_TRACES = 3
_APART = 16  # pixels between traces


class Traces(NamedTuple):
    """The brightness over time at the most active places of a crop."""

    places: list[tuple[int, int]]  # in the crop
    means: list[Array]  # (place, capture), for the raw frames and then for their result


def read_series(stack: ReportStack, window: Window, along: str, most: int = MOST_FRAMES) -> Array:
    """A crop of the middle plane's first captures, or of the first capture's middle planes. NaN where not finite."""
    planes, _, height, width = stack.shape
    count = min(most, max(_MOST_PIXELS // (height * width), FEWEST_FRAMES))
    first = max(planes - count, 0) // 2
    place = (planes // 2, slice(count)) if along == "capture" else (slice(first, first + count), 0)
    frames = stack.frames()[(*place, *window)].values.astype(np.float32)
    return np.where(np.isfinite(frames), frames, np.nan)


def trace_most_active(series: list[Array]) -> Traces:
    """Trace the small squares whose raw brightness changes most, counting only change that lasts beyond one frame."""
    means = [ndimage.uniform_filter(np.nan_to_num(frames), TRACE_SIDE, axes=(1, 2)) for frames in series]
    for mean, frames in zip(means, series, strict=True):
        mean[ndimage.maximum_filter(np.isnan(frames), TRACE_SIDE, axes=(1, 2))] = np.nan
    change = np.nan_to_num(means[0] - np.ma.masked_invalid(means[0]).mean(axis=0).filled(0))
    activity = np.mean(change[1:] * change[:-1], axis=0)
    activity[~ndimage.binary_erosion(np.ones(activity.shape), iterations=TRACE_SIDE // 2)] = 0  # squares that overhang
    places: list[tuple[int, int]] = []
    while len(places) < _TRACES and activity.max() > -np.inf:
        y, x = map(int, np.unravel_index(activity.argmax(), activity.shape))
        activity[max(y - _APART, 0) : y + _APART, max(x - _APART, 0) : x + _APART] = -np.inf
        places.append((y, x))
    return Traces(places, [mean[:, *zip(*places, strict=True)].T for mean in means])


def brightest_row(volume: Array) -> int:
    return int(ndimage.uniform_filter1d(np.nan_to_num(volume).mean(axis=(0, 2)), TRACE_SIDE).argmax())
