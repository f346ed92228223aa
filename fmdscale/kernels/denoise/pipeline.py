"""Running a method on whole frames.

Missing pixels (holes) are filled, and each tile is converted to the method's domain, denoised and converted back. Then
faint spots and the frame's brightness are restored, and the holes get their original values.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fmdscale.kernels.averaging import finite_mean
from fmdscale.kernels.denoise.base import Context, ContextDenoiser, Denoiser
from fmdscale.kernels.denoise.brightness import restore_brightness, within_noise
from fmdscale.kernels.denoise.holes import LEAST_FINITE, fill_holes, with_holes_marked
from fmdscale.kernels.denoise.misfit import mend_misfit
from fmdscale.kernels.denoise.spots import restore_spots
from fmdscale.kernels.denoise.tiling import Tile, Window, cut_tiles, middle, round_up
from fmdscale.kernels.neighbours.groups import Neighbour, group_means
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.threads import available_cores, parallel_map
from fmdscale.kernels.types import Array, Floats, as_floats

_FITTING_SIDE = 1024


class _Frame:
    """A noisy frame. It cuts out tiles that are ready for the method, and assembles their results."""

    def __init__(self, raw: Array, noise: NoiseModel, denoiser: Denoiser, neighbours: Sequence[Neighbour] = ()) -> None:
        self.raw, self.noise, self.denoiser, self.neighbours = raw, noise, denoiser, neighbours
        self.pixels, self.has_holes = with_holes_marked(raw, noise)
        self.typical = finite_mean(self.pixels) if self.has_holes else 0.0

    def read(self, window: Window) -> Floats:
        tile = as_floats(self.pixels[window])
        if self.has_holes:
            tile = tile.copy()
            fill_holes(self.pixels, LEAST_FINITE, tile, window[0].start, window[1].start, self.typical)
        padding = [(0, round_up(size, self.denoiser.multiple) - size) for size in tile.shape]
        if any(after for _, after in padding):
            tile = np.pad(tile, padding, mode="symmetric")
        return as_floats(self.denoiser.to_domain(tile, self.noise))

    def in_window(self, prepared: Any, window: Window, shape: tuple[int, ...]) -> Any:
        """What the method prepared for the frame, with the neighbours of one tile if it takes any."""
        if not isinstance(self.denoiser, ContextDenoiser):
            return prepared
        means = group_means(self.neighbours, window, shape, self.noise.offset, self.denoiser.unit(self.noise))
        return Context(*means, prepared)

    def write(self, out: Floats, tile: Tile, values: Floats) -> None:
        denoised = self.denoiser.from_domain(values[tile.keep], self.noise)
        out[tile.write] = (
            denoised if self.denoiser.blind else within_noise(self.pixels[tile.write], denoised, self.noise)
        )
        if self.has_holes:
            out[tile.write][np.isnan(self.pixels[tile.write])] = np.nan

    def finish(self, out: Floats) -> None:
        if not self.denoiser.blind:
            restore_spots(self.pixels, out, self.noise, self.denoiser.spot_threshold)
            out[...] = within_noise(self.pixels, out, self.noise)
            restore_brightness(self.pixels, out, self.noise, self.denoiser.brightness_threshold)
        if fallback := self.denoiser.fallback:
            cautious = partial(denoise_frame, self.raw, self.noise, fallback)
            mend_misfit(self.pixels, out, self.noise, cautious, trusts_model=True)
        if self.has_holes:
            np.copyto(out, self.raw, where=np.isnan(self.pixels))


def fitting_sample(frame: Array, noise: NoiseModel, denoiser: Denoiser) -> Floats:
    """The middle of a frame, at most 1024 a side, as a tile: for methods that adapt to the frame."""
    return _Frame(frame, noise, denoiser).read(middle(frame.shape, _FITTING_SIDE))


def denoise_frames(
    frames: Sequence[Array],
    models: Sequence[NoiseModel],
    denoiser: Denoiser,
    out: Sequence[Floats],
    neighbours: Sequence[Sequence[Neighbour]] = (),
) -> None:
    """Denoise frames of one shape as one batch, into ``out``.

    Holes keep their values. So does a frame whose model is noise-free or unknown.
    A `ContextDenoiser` needs the ``neighbours`` of each frame.
    """
    work: list[tuple[_Frame, Floats, Any]] = []
    for pixels, noise, result, beside in zip(frames, models, out, neighbours or [()] * len(frames), strict=True):
        frame = _Frame(pixels, noise, denoiser, beside)
        if (noise.is_noisy or denoiser.blind) and not math.isnan(frame.typical):
            work.append((frame, result, denoiser.prepare(frame.pixels, noise)))
        else:
            result[...] = pixels
    if not work:
        return

    def denoise_tile(tile: Tile) -> None:
        inputs = [frame.read(tile.read) for frame, _, _ in work]
        given = [frame.in_window(prepared, tile.read, inputs[0].shape) for frame, _, prepared in work]
        outputs = denoiser.denoise_batch(inputs, given)
        for (frame, result, _), values in zip(work, outputs, strict=True):
            frame.write(result, tile, values)

    cores = available_cores() if denoiser.splits_over_cores else 1
    tiles = cut_tiles(frames[0].shape, denoiser.reach, denoiser.multiple, denoiser.largest_tile, cores)
    parallel_map(denoise_tile, tiles)
    for frame, result, _ in work:
        frame.finish(result)


def denoise_frame(frame: Array, noise: NoiseModel, denoiser: Denoiser) -> Floats:
    out = np.empty(frame.shape, np.float32)
    denoise_frames([frame], [noise], denoiser, [out])
    return out
