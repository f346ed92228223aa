"""Telling from a frame that a camera's maps are not its own.

The maps' worst pixels stand out of any dim frame. If they do not, and do once the maps are turned, the maps are wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.camera.correction import Typical, residual_at
from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.jit import kernel
from fmdscale.kernels.types import Array, Floats, as_floats

_AS_GIVEN = "as given"
_TURNS: dict[str, Callable[[Array], Array]] = {
    _AS_GIVEN: np.asarray,
    "transposed": np.transpose,
    "upside down": np.flipud,
    "mirrored left to right": np.fliplr,
    "turned by 180 degrees": np.flip,
}
_FEWEST_SITES, _MOST_SITES = 16, 128
_BY_CHANCE = 0.1  # the share of ordinary pixels that stand out
_ORDINARY_SITES = 512


@kernel
def _residuals(frame: Floats, sites: Array) -> Floats:
    """How far the pixels at these flat positions lie from what their neighbours predict."""
    residuals = np.empty(len(sites), np.float32)
    for i, site in enumerate(sites):
        residuals[i] = abs(residual_at(frame, site // frame.shape[1], site % frame.shape[1]))
    return residuals


def _worst_sites(deviation: Array) -> tuple[Array, Array]:
    """The flat positions of the largest deviations that are not on the border, and their sizes."""
    inner = deviation[1:-1, 1:-1]
    count = int(np.clip(inner.size // 400, _FEWEST_SITES, _MOST_SITES))
    rows, columns = np.unravel_index(np.argpartition(inner, -count, axis=None)[-count:], inner.shape)
    return ((rows + 1) * deviation.shape[1] + columns + 1).astype(np.int32), inner[rows, columns]


@dataclass(frozen=True)
class Landmarks:
    """Where a frame should show the maps' worst pixels, for each way in which the maps may lie."""

    sites: dict[str, Array]
    deviations: Array  # in counts, expected at the sites as given

    @classmethod
    def of(cls, sensor: CameraMaps, region: tuple[slice, slice]) -> "Landmarks":
        pattern = sensor.offset - np.median(np.nan_to_num(sensor.offset[:: len(sensor.offset) // 64 + 1]), axis=0)
        deviation = np.nan_to_num(np.sqrt(pattern**2 + sensor.variance), posinf=0)
        shape = deviation[region].shape
        if min(shape) < 16:
            return cls({}, np.empty(0))
        views = {name: turn(deviation)[region] for name, turn in _TURNS.items()}
        found = {name: _worst_sites(view) for name, view in views.items() if view.shape == shape}
        return cls({name: sites for name, (sites, _) in found.items()}, found[_AS_GIVEN][1])

    def check(self, frame: Floats) -> None:
        if not self.sites:
            return
        rows, columns = (np.linspace(1, size - 2, 24, dtype=np.int32) for size in frame.shape)
        ordinary = np.sort(_residuals(frame, (rows[:, None] * frame.shape[1] + columns).ravel()))
        if not (threshold := ordinary[int((1 - _BY_CHANCE) * len(ordinary))]) > 0:
            return
        seen = {name: _residuals(frame, sites) > threshold for name, sites in self.sites.items()}
        count, turn = len(self.deviations), max(seen, key=lambda name: seen[name].sum())
        beyond_chance = _BY_CHANCE * count + 7 * np.sqrt(_BY_CHANCE * count)
        if seen[turn].sum() > max(beyond_chance, 2 * seen[_AS_GIVEN].sum()):
            raise InputError(
                f"The camera's maps are {turn}: the frames' hot and noisy pixels lie where those of the {turn} maps "
                "do. Turn the maps to match, or record the darks with the software and settings of the images."
            )
        obvious = seen[_AS_GIVEN][self.deviations > 5 * threshold]
        if len(obvious) >= 8 and obvious.mean() < 0.25:
            raise InputError(
                "The frames lack the hot and noisy pixels of the camera's maps. Check the origin, and that the maps "
                "are of this camera, mode and exposure time. The frames must be raw: not corrected or registered."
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
