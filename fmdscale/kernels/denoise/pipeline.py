"""What surrounds every denoiser: holes, the change of domain, tiling, faint spots and brightness."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.denoise.brightness import restore_brightness, within_noise
from fmdscale.kernels.denoise.holes import fill_holes, find_holes, has_holes, least_possible
from fmdscale.kernels.denoise.spots import restore_spots
from fmdscale.kernels.denoise.tiling import Tile, Window, cut_tiles, middle, round_up
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.threads import available_cores, parallel_map
from fmdscale.kernels.types import Array, Floats, as_floats

_FITTING_SIDE = 1024


class _Frame:
    """A noisy frame, which hands out finished tiles and takes their results back."""

    def __init__(self, pixels: Array, noise: NoiseModel, denoiser: Denoiser) -> None:
        self.pixels, self.noise, self.denoiser = as_floats(pixels), noise, denoiser
        self.least = least_possible(noise)
        self.holed = has_holes(self.pixels, self.least)
        self.typical = self._typical_value() if self.holed else 0.0

    def _typical_value(self) -> float:
        """The mean of the measured pixels; NaN if there are none."""
        total = count = 0.0
        for rows in np.array_split(self.pixels, max(1, self.pixels.size >> 22)):
            measured = rows[~find_holes(rows, self.least)]
            total, count = total + float(measured.sum(dtype=np.float64)), count + measured.size
        return total / count if count else np.nan

    def read(self, window: Window) -> Floats:
        tile = as_floats(self.pixels[window])
        if self.holed:
            tile = tile.copy()
            fill_holes(self.pixels, self.least, tile, window[0].start, window[1].start, self.typical)
        padding = [(0, round_up(size, self.denoiser.multiple) - size) for size in tile.shape]
        if any(after for _, after in padding):
            tile = np.pad(tile, padding, mode="symmetric")
        return as_floats(self.denoiser.to_domain(tile, self.noise))

    def write(self, out: Floats, tile: Tile, values: Floats) -> None:
        denoised = self.denoiser.from_domain(values[tile.keep], self.noise)
        out[tile.write] = (
            denoised if self.denoiser.blind else within_noise(self.pixels[tile.write], denoised, self.noise)
        )
        if self.holed:
            out[tile.write][find_holes(self.pixels[tile.write], self.least)] = np.nan

    def finish(self, out: Floats, tiles: Sequence[Tile]) -> None:
        if not self.denoiser.blind:
            restore_spots(self.pixels, out, self.noise, self.denoiser.spot_threshold)
            out[...] = within_noise(self.pixels, out, self.noise)
            restore_brightness(self.pixels, out)
        for tile in tiles if self.holed else ():
            pixels = self.pixels[tile.write]
            np.copyto(out[tile.write], pixels, where=find_holes(pixels, self.least))


def fitting_sample(frame: Array, noise: NoiseModel, denoiser: Denoiser) -> Floats:
    """The middle of a frame, at most 1024 a side, as a tile: for methods that adapt to the frame."""
    return _Frame(frame, noise, denoiser).read(middle(frame.shape, _FITTING_SIDE))


def denoise_frames(
    frames: Sequence[Array], models: Sequence[NoiseModel], denoiser: Denoiser, out: Sequence[Floats]
) -> None:
    """Denoise frames of one shape as one batch, into ``out``.

    Holes keep their values. So does a frame whose model is noise-free or unknown.
    """
    work: list[tuple[_Frame, Floats, Any]] = []
    for pixels, noise, result in zip(frames, models, out, strict=True):
        frame = _Frame(pixels, noise, denoiser)
        if (noise.is_noisy or denoiser.blind) and not math.isnan(frame.typical):
            work.append((frame, result, denoiser.prepare(frame.pixels, noise)))
        else:
            result[...] = frame.pixels
    if not work:
        return

    def denoise_tile(tile: Tile) -> None:
        inputs = [frame.read(tile.read) for frame, _, _ in work]
        outputs = denoiser.denoise_batch(inputs, [prepared for _, _, prepared in work])
        for (frame, result, _), values in zip(work, outputs, strict=True):
            frame.write(result, tile, values)

    cores = available_cores() if denoiser.splits_over_cores else 1
    tiles = cut_tiles(frames[0].shape, denoiser.reach, denoiser.multiple, denoiser.largest_tile, cores)
    parallel_map(denoise_tile, tiles)
    for frame, result, _ in work:
        frame.finish(result, tiles)


def denoise_frame(frame: Array, noise: NoiseModel, denoiser: Denoiser) -> Floats:
    out = np.empty(frame.shape, np.float32)
    denoise_frames([frame], [noise], denoiser, [out])
    return out
