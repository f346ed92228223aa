"""Choosing a frame's neighbours, and how to shift and scale each onto it.

Duplicates, and frames that share the frame's own noise, are left out: averaging them would remove no noise.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmdscale.kernels.averaging import finite_mean
from fmdscale.kernels.denoise.holes import LEAST_FINITE, fill_holes, with_holes_marked
from fmdscale.kernels.neighbours.alignment import Alignment
from fmdscale.kernels.neighbours.displacement import SMALLEST_SIDE, thumbnail
from fmdscale.kernels.neighbours.groups import GROUPS, UNSHIFTED, Neighbour, group_of
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.noise.vst import anscombe
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array, Floats

_ZONES = 8  # along each axis; brightness is compared zone by zone, so that local activity is not taken for flicker
_LEAST_FLICKER = 0.01
_MOST_FLICKER = 2.0  # a neighbour that is this many times brighter or darker has other noise, and is left out
_DETAILS = 4096  # of the finest scale, that are compared to find noise which frames share
_SHARED_NOISE = 0.8


class Shot(NamedTuple):
    """A frame, with the summaries by which it is compared with its neighbours."""

    pixels: Array
    noise: NoiseModel
    fingerprint: bytes
    light: Array  # each zone's mean
    details: Floats  # in deviations of the noise, so mostly noise themselves
    thumbnail: Floats | None


def _zone_means(pixels: Floats) -> Array:
    (rows, columns) = (min(_ZONES, size) for size in pixels.shape)
    height, width = len(pixels) // rows, pixels.shape[1] // columns
    lines = pixels[: rows * height, : columns * width].reshape(rows, height, -1).sum(1, dtype=float)
    return np.asarray(lines.reshape(rows * columns, width).sum(1) / (height * width))


def _details(stabilised: Floats, noise: NoiseModel) -> Floats:
    """The diagonal Haar coefficients of some pairs of rows."""
    height, width = (size // 2 * 2 for size in stabilised.shape)
    step = 2 * max(height * width // (4 * _DETAILS), 1)
    down = stabilised[0:height:step, :width] - stabilised[1:height:step, :width]
    return np.asarray((down[:, ::2] - down[:, 1::2]).ravel() / np.float32(2 * np.sqrt(noise.spectrum[4:, 4:].mean())))


def _shot(frame: Array, noise: NoiseModel) -> Shot | None:
    marked, has_holes = with_holes_marked(frame, noise)
    if not noise.is_noisy or (has_holes and np.isnan(marked).all()):
        return None
    filled = marked
    if has_holes:
        filled = marked.copy()
        fill_holes(marked, LEAST_FINITE, filled, 0, 0, finite_mean(marked))
    stabilised, light = anscombe(filled, noise), _zone_means(filled)
    details = _details(stabilised, noise)
    # Small integers are kept as they are, since a float copy of every neighbour would double the memory.
    is_small = not has_holes and frame.dtype.kind == "u" and frame.dtype.itemsize <= 2
    return Shot(
        np.require(frame, np.uint16, ["C", "W", "A", "E"]) if is_small else marked,
        noise,
        hashlib.blake2b(light.tobytes() + details.tobytes()).digest(),
        light,
        details,
        thumbnail(stabilised) if min(frame.shape) >= SMALLEST_SIDE else None,
    )


def _middle(values: Array) -> Array:
    """The median along the last axis. On a few values, numpy's own takes ten times as long."""
    ordered, count = np.sort(values), values.shape[-1]
    return np.asarray((ordered[..., count // 2] + ordered[..., (count - 1) // 2]) / 2)


def _gains(own: Shot, others: Sequence[Shot]) -> Array:
    """The factor that scales each neighbour to the frame's brightness, to undo bleaching or flicker.

    It is 1 unless the zones agree on a change, and NaN if the change is so large that the neighbour should be left out.
    """
    light = np.array([own.light, *(other.light for other in others)]) - own.noise.offset
    # Zones without light say nothing, and their ratios are wild.
    usual = light.mean(axis=0)
    least = 0.05 * max(usual.mean(), 0) + 1e-3 * np.sqrt(own.noise.a**2 + own.noise.read_variance)
    light = np.maximum(light, least)[:, usual >= _middle(usual)]
    changes, zones = np.log(light[0] / light[1:]), light.shape[1]
    typical, level = _middle(changes), _middle(light[0])
    # A change must stand out of the zones' disagreement, and of what noise alone would give.
    scatter = 1.48 * _middle(abs(changes - typical[:, None]))
    noise = np.sqrt(2 * (own.noise.a * level + own.noise.read_variance) * len(usual) / own.pixels.size) / level
    error = 1.25 * np.maximum(scatter, noise) / np.sqrt(zones)
    is_flicker = (abs(typical) > np.maximum(4 * error, _LEAST_FLICKER)) & (zones >= _ZONES)
    return np.where(is_flicker, np.where(abs(typical) < np.log(_MOST_FLICKER), np.exp(typical), np.nan), 1.0)


def _independent_step(own: Shot, others: dict[int, Shot]) -> int:
    """How far apart frames must be to have noise of their own: 1, unless they were averaged or interpolated."""

    def difference(distance: int) -> float:
        sides = [others[lag].details for lag in (-distance, distance) if lag in others]
        return max(float(np.mean(np.square(side - own.details))) / 2 for side in sides)

    distances = sorted({abs(lag) for lag in others})
    if len(own.details) < _DETAILS // 8 or not distances or difference(distances[0]) >= _SHARED_NOISE:
        return 1
    # Either test alone can fail: the noise model may be too high, and motion also grows with distance.
    independent = _SHARED_NOISE * min(difference(distances[-1]), 1)
    return next(distance for distance in distances if difference(distance) >= independent) - distances[0] + 1


def as_shots(frames: Sequence[Array], models: Sequence[NoiseModel]) -> list[Shot | None]:
    """None stands for a frame that is missing, or whose noise is nil or unknown."""
    return parallel_map_in_runs(lambda pair: _shot(*pair), list(zip(frames, models, strict=True)), frames[0].size)


class Clip:
    """A run of frames along time or depth, in which a frame takes ``reach`` neighbours on each side."""

    def __init__(self, shots: Sequence[Shot | None], shape: tuple[int, ...], reach: int) -> None:
        self.shots, self.reach = shots, reach
        self.alignment = Alignment([shot and shot.thumbnail for shot in shots], shape, reach)

    def neighbours(self, frame: int, beside: Sequence[Shot | None] = ()) -> list[Neighbour]:
        """The usable neighbours of one frame. ``beside`` has the frames before and after it along a second axis."""
        if (own := self.shots[frame]) is None:
            return []
        first, stop = max(frame - self.reach, 0), min(frame + self.reach + 1, len(self.shots))
        seen, others = {own.fingerprint}, {}
        for lag in sorted(range(first - frame, stop - frame), key=abs):
            if (shot := self.shots[frame + lag]) and shot.fingerprint not in seen:
                seen.add(shot.fingerprint)
                others[lag] = shot
        step = _independent_step(own, others)
        shifts = self.alignment.shifts(frame, first, stop)
        chosen = [(shot, group_of(lag), shifts[frame + lag - first]) for lag, shot in others.items() if lag % step == 0]
        for side, shot in enumerate(beside):
            if shot and shot.fingerprint not in seen:
                chosen.append((shot, GROUPS - 2 + side, UNSHIFTED))
        gains = _gains(own, [shot for shot, _, _ in chosen]).tolist()
        return [
            Neighbour(shot.pixels, group, shift, gain)
            for (shot, group, shift), gain in zip(chosen, gains, strict=True)
            if not np.isnan(gain)
        ]
