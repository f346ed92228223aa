"""Telling from a frame that a camera's maps are not its own.

The maps' worst pixels stand out of any dim frame. If they do not, and do once the maps are turned, the maps are wrong.
"""

from dataclasses import dataclass

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.camera.correction import Typical, residual_at
from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.denoise.tiling import middle
from fmdscale.kernels.jit import kernel
from fmdscale.kernels.types import Array, Floats, as_floats

_AS_GIVEN = "as given"
_FEWEST_SITES, _MOST_SITES = 32, 128
_BY_CHANCE = 0.1  # the share of ordinary pixels that stand out
_SIDE = 256
_ORDINARY_SITES = 512


@kernel
def _residuals(frame: Floats, sites: Array) -> Floats:
    """How far the pixels at these flat positions lie above what their neighbours predict."""
    residuals = np.empty(len(sites), np.float32)
    for i, site in enumerate(sites):
        residuals[i] = residual_at(frame, site // frame.shape[1], site % frame.shape[1])
    return residuals


def _worst_pixels(offset: Array, variance: Array) -> tuple[Array, Array, Array]:
    """The rows and columns of the pixels that stand out most, and how much too high each surely reads."""
    offset = np.nan_to_num(offset - np.median(np.nan_to_num(offset[::8]), axis=0))
    sharp = np.diff(np.diff(offset, 2, axis=0), 2, axis=1) / 4  # as `residual_at`: glow and steps do not count
    excess, variance = np.minimum(abs(offset[1:-1, 1:-1]), abs(sharp)), np.nan_to_num(variance[1:-1, 1:-1], posinf=0)
    count = int(np.clip(excess.size // 400, _FEWEST_SITES, _MOST_SITES))
    squares = excess**2 + variance
    worst = np.argpartition(squares, -count, axis=None)[-count:]
    worst = worst[np.argsort(-squares.flat[worst])]
    worst = worst[squares.flat[worst] > 4 * np.median(squares[::8])]
    for axis in (0, 1):  # one in each row and column, or a bright line could pass for a line of defects
        worst = worst[np.sort(np.unique(np.unravel_index(worst, squares.shape)[axis], return_index=True)[1])]
    at = np.unravel_index(worst, squares.shape)
    return at[0] + 1, at[1] + 1, np.sign(sharp[at]) * excess[at] - 3 * np.sqrt(variance[at])


@dataclass(frozen=True)
class Landmarks:
    """Where the middle of a frame should show the maps' worst pixels, for each way in which the maps may lie."""

    sites: dict[str, Array]
    excess: Array  # in counts: the least by which the sites as given read too high
    ordinary: Array  # sites on a grid

    @classmethod
    def of(cls, maps: CameraMaps) -> "Landmarks":
        height, width = maps.offset.shape
        if min(height, width) < 16:
            return cls({}, np.empty(0), np.empty(0))
        window = middle((height, width), _SIDE)
        top, left = (span.start for span in window)
        rows, columns, excess = _worst_pixels(maps.offset[window], maps.variance[window])
        y, x = rows + top, columns + left
        turns = {
            _AS_GIVEN: (y, x),
            "upside down": (height - 1 - y, x),
            "mirrored left to right": (y, width - 1 - x),
            "turned by 180 degrees": (height - 1 - y, width - 1 - x),
        } | ({"transposed": (x, y)} if height == width else {})
        rows, columns = (np.linspace(1, size - 2, 24, dtype=np.int32) for size in maps.offset[window].shape)
        ordinary = ((rows[:, None] + top) * width + columns + left).ravel().astype(np.int32)
        return cls({name: (y * width + x).astype(np.int32) for name, (y, x) in turns.items()}, excess, ordinary)

    def check(self, frame: Floats) -> None:
        if len(self.excess) < 3:
            return
        ordinary = np.sort(abs(_residuals(frame, self.ordinary)))
        if not (threshold := ordinary[int((1 - _BY_CHANCE) * len(ordinary))]) > 0:
            return
        residuals = {name: _residuals(frame, sites) for name, sites in self.sites.items()}
        seen = {name: abs(values) > threshold for name, values in residuals.items()}
        count, turn = len(self.excess), max(seen, key=lambda name: seen[name].sum())
        beyond_chance = _BY_CHANCE * count + 7 * np.sqrt(_BY_CHANCE * count) + 1
        if seen[turn].sum() > max(beyond_chance, 2 * seen[_AS_GIVEN].sum()):
            raise InputError(
                f"The camera's maps are {turn}: the frames' hot and noisy pixels lie where those of the {turn} maps "
                "do. Turn the maps to match, or record the darks with the software and settings of the images."
            )
        # A clipped pixel's residual is 0. With an origin that is one pixel off, it is large but of the wrong sign.
        hot = (self.excess > 3 * threshold) & (abs(residuals[_AS_GIVEN]) > 0)
        if hot.sum() >= 3 and np.mean(residuals[_AS_GIVEN][hot] > 0.5 * self.excess[hot]) < 0.3:
            raise InputError(
                "The frames lack the hot and noisy pixels of the camera's maps. Check the origin, which counts from "
                "0, and that the maps are of this camera, mode and exposure time, and not transposed. The frames must "
                "be raw: not corrected or registered."
            )


def check_maps(frame: Array, landmarks: Landmarks, typical: Typical) -> None:
    """Raise if this raw frame shows that the maps do not belong to it."""
    pixels = as_floats(frame)
    step = max(int(np.sqrt(pixels.size / _ORDINARY_SITES)), 1)
    sample = pixels[::step, ::step]
    sample = sample[np.isfinite(sample) & (sample != 0)]
    if sample.size >= 64 and sample.min() < sample.max():
        level, margin = float(sample.mean()), 2 * np.sqrt(typical.variance) + 0.03 * abs(typical.offset) + 1
        if level < typical.offset - margin:
            raise InputError(
                f"The frames average {level:.4g} counts, which is under the camera's offset of {typical.offset:.4g}. "
                "Record the darks with no light and in the same mode as the images, and subtract nothing from these."
            )
    landmarks.check(pixels)
