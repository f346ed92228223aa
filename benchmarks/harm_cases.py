"""Seeded cases for the harm benchmark: a scene, a light level and a detector, with the truth and the true noise model.

A case is named by its scene and a number, such as ``crowded-7``, and depends on nothing else. So a new scene
changes no other case. A fifth of the cases, numbered from 2000, are held out: choose nothing by those.
"""

import os
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
import tifffile
import xarray as xr
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage

from benchmarks.common import data
from fmdscale.kernels.noise.model import WHITE, assumed_offset
from fmdscale.kernels.simulation.scenes import SCENES as SAMPLES
from fmdscale.kernels.simulation.scenes import draw_scene


class Case(NamedTuple):
    name: str
    detector: str
    counts: xr.DataArray  # (y, x), or a movie or volume with `capture` or `z` first
    truth: np.ndarray  # the expected counts
    noise: xr.Dataset  # the true model

    def gain(self, result):
        """In dB, how much nearer to the truth this result is than the counts."""
        before, after = (np.mean((np.asarray(image, float) - self.truth) ** 2) for image in (self.counts, result))
        return float(10 * np.log10(before / after))


def between(rng, low, high):
    """Even on a logarithmic scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def field(rng, shape, sigma):
    """Smooth Gaussian noise of variance 1."""
    values = ndimage.gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap")
    return values / values.std()


def draw_spots(side, places, brightness, sigma):
    rows, columns = (np.exp(-0.5 * ((np.arange(side) - places[:, [axis]] % side) / sigma) ** 2) for axis in (0, 1))
    return (rows.T * brightness) @ columns


def _with_background(rng, scene):
    return scene / scene.mean() + between(rng, 0.01, 2)


def cells(rng, side):
    return draw_scene(rng.choice(list(SAMPLES)), (side, side), rng, between(rng, 0.6, 3)) + between(rng, 0.002, 0.3)


def sparse(rng, side):
    count = int(between(rng, 2e-4, 5e-3) * side**2) + 1
    spots = draw_spots(side, rng.uniform(0, side, (count, 2)), rng.lognormal(0, 0.6, count), between(rng, 0.6, 2.5))
    return spots * between(rng, 2, 200) + np.exp(rng.uniform(0, 0.4) * field(rng, (side, side), 12))


def _crowd(rng, side, frames):
    """Emitters that are all different in each frame, spread evenly or in patches."""
    patches = np.exp(rng.choice([0, 0, 0.5, 1]) * field(rng, (side, side), 10))
    emitters = rng.poisson(between(rng, 0.005, 0.4) * patches / patches.mean(), (frames, side, side))
    brightness = rng.lognormal(0, rng.choice([0, 0.5]), emitters.shape)
    return _with_background(rng, ndimage.gaussian_filter(emitters * brightness, between(rng, 0.7, 2), axes=(1, 2)))


def crowded(rng, side):
    return _crowd(rng, side, 1)[0]


def texture(rng, side):
    grain = between(rng, 0.1, 0.8) * field(rng, (side, side), between(rng, 0.7, 3))
    grain = np.exp(grain) if rng.random() < 0.5 else np.maximum(1 + grain, 0)
    outline = field(rng, (side, side), 12)
    return grain * [1, np.exp(0.5 * outline), np.clip(3 * outline + 2, 0.03, 1)][rng.integers(3)]


def text(rng, side):
    page, size = Image.new("L", (side, side)), int(between(rng, 8, 30))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    for top in range(0, side, int(size * rng.uniform(1, 2))):
        pen.text((0, top), "".join(map(chr, rng.integers(48, 123, side // 3))), 255, font)
    ink = ndimage.gaussian_filter(np.asarray(page) / 255, rng.choice([0, 0.6, 1]))
    return (ink if rng.random() < 0.5 else 1 - ink) + between(rng, 0.02, 0.5)


def bright_field(rng, side):
    phase = draw_scene(rng.choice(list(SAMPLES)), (side, side), rng, between(rng, 0.6, 2))
    relief = [-phase, ndimage.sobel(phase), ndimage.laplace(phase)][rng.integers(3)]
    return np.exp(between(rng, 0.02, 0.25) * relief / relief.std()).clip(max=3)


def still(rng, side, frames):
    scene = [cells, cells, crowded, texture][rng.integers(4)](rng, side)
    return scene * np.exp(-rng.uniform(0, 0.3) * np.linspace(0, 1, frames))[:, None, None]


def drifting(rng, side, frames):
    spectrum = fft.fft2([cells, cells, cells, texture][rng.integers(4)](rng, side))
    path = np.cumsum(between(rng, 0.1, 2) * (rng.normal(size=2) + rng.normal(size=(frames, 2))), axis=0)
    return np.stack([fft.ifft2(ndimage.fourier_shift(spectrum, shift)).real for shift in path]).clip(0)


def blinking(rng, side, frames):
    crowd = _crowd(rng, side, frames)
    return crowd + rng.choice([0, 3]) * crowd.mean() * cells(rng, side)


def twinkling(rng, side, frames):
    """Undersampled spots that blink, over a still scene that is sharp and as bright as they are, or brighter."""
    emitters = rng.poisson(between(rng, 0.005, 0.3), (frames, side, side))
    brightness = rng.lognormal(0, rng.choice([0, 0.5]), emitters.shape)
    spots = ndimage.gaussian_filter(emitters * brightness, rng.uniform(0.45, 0.9), axes=(1, 2))
    scene = [cells, crowded, texture, text, grains][rng.integers(5)](rng, side)
    return spots / spots.mean() + between(rng, 1, 30) * scene / scene.mean()


def grains(rng, side):
    """Detail down to single pixels."""
    return np.exp(rng.uniform(0.2, 0.8) * field(rng, (side, side), rng.uniform(0.3, 0.8)))


def diffusing(rng, side, frames):
    count, sigma = int(between(rng, 1e-3, 3e-2) * side**2), between(rng, 0.8, 2)
    steps = rng.normal(0, between(rng, 0.3, 4), (frames, count, 2))
    places = rng.uniform(0, side, (count, 2)) + np.cumsum(steps, axis=0)
    return 1 + between(rng, 1, 20) * np.stack([draw_spots(side, frame, 1, sigma) for frame in places])


def active(rng, side, frames):
    return cells(rng, side) * np.exp(between(rng, 0.1, 0.6) * field(rng, (frames, side, side), (1.5, 4, 4)))


def volume(rng, side, frames):
    blur = between(rng, 0.8, 2.5)
    grain = field(rng, (frames, side, side), (between(rng, 0.5, 3), blur, blur))
    bodies = np.clip(2 * field(rng, (frames, side, side), (4, 8, 8)), 0.03, 1)
    return bodies * np.exp(0.4 * grain - rng.uniform(0, 1) * np.linspace(0, 1, frames)[:, None, None])


def unrelated(rng, side, frames):
    """Other parts of one sample, as when positions are saved as time points."""
    sample = cells(rng, 2 * side)
    return np.stack([np.rot90(crop(rng, sample, side), rng.integers(4)) for _ in range(frames)])


def dim(rng, side, frames):
    return [drifting, active, active, diffusing, blinking][rng.integers(5)](rng, side, frames)


def _pick(rng, pattern):
    files = sorted(data().glob(pattern))
    return files[rng.integers(len(files))]


def crop(rng, images, side):
    top, left = (rng.integers(max(size - side, 0) + 1) for size in images.shape[-2:])
    return images[..., top : top + side, left : left + side]


def photograph(rng, side):
    return crop(rng, np.asarray(Image.open(_pick(rng, "bsds/*.jpg")).convert("L"), float), side) + 2


# Each scene's function, the dimension that its frames lie along, and how many cases it has.
SCENES = {
    "cells": (cells, None, 90),
    "sparse": (sparse, None, 40),
    "crowded": (crowded, None, 60),
    "texture": (texture, None, 50),
    "text": (text, None, 30),
    "bright-field": (bright_field, None, 30),
    "still": (still, "capture", 40),
    "drifting": (drifting, "capture", 40),
    "blinking": (blinking, "capture", 40),
    "twinkling": (twinkling, "capture", 60),
    "diffusing": (diffusing, "capture", 30),
    "active": (active, "capture", 30),
    "unrelated": (unrelated, "capture", 20),
    "dim": (dim, "capture", 60),
    "volume": (volume, "z", 20),
    "photograph": (photograph, None, 20),
    "binned": (None, None, 80),
}
_LIGHT = {"bright-field": (100, 10_000), "dim": (0.2, 3), "twinkling": (10, 10_000)}  # mean photons a pixel
_FIRST_HELD_OUT = 2000  # raise it by 1000 once anything has been changed because of a held-out case
NEED_DATA = ("photograph", "binned")


def _filtered(along_y, along_x):
    """Interpolation, or an amplifier slower than the scan."""

    def spread(frames):
        for axis, side in ((-2, along_y), (-1, along_x)):
            frames = ndimage.correlate1d(frames, np.array([side, 1, side]) / (1 + 2 * side), axis, mode="wrap")
        return frames

    return spread


def _demosaiced(green):
    """One colour of a Bayer sensor, with the missing pixels interpolated."""
    taps = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]] if green else [[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 4

    def spread(frames):
        y, x = np.indices(frames.shape[-2:]) % 2
        sites = frames * (y == x if green else y + x == 0)
        return ndimage.correlate(sites, taps.reshape((1,) * (frames.ndim - 2) + taps.shape), mode="mirror")

    return spread


class Detector(NamedTuple):
    gain: float  # counts for each photon
    read_noise: float  # in photons
    offset: float
    excess: float = 0.0  # the relative variance of one photon's signal
    spread: object = None  # a linear filter that acts on signal and noise alike
    top: int = 65535


DETECTORS = {
    "sCMOS": lambda rng: Detector(between(rng, 0.5, 5), between(rng, 0.8, 3), rng.choice([100, 400, 1600])),
    "PMT": lambda rng: Detector(between(rng, 3, 100), between(rng, 0.03, 0.3), rng.choice([30, 200]), 0.25),
    "EMCCD": lambda rng: Detector(between(rng, 5, 60), between(rng, 0.05, 0.5), 500, 1.0),
    "counting": lambda rng: Detector(1, 0, 0),
    "clipped": lambda rng: Detector(between(rng, 1, 12), between(rng, 0.1, 2), rng.choice([0, 3]), top=255),
    "demosaiced": lambda rng: Detector(between(rng, 1, 6), between(rng, 2, 6), 100, 0, _demosaiced(rng.random() < 0.4)),
    "resampled": lambda rng: Detector(between(rng, 2, 8), 2, 100, 0, _filtered(*[rng.uniform(0.1, 0.4)] * 2)),
    "slow PMT": lambda rng: Detector(between(rng, 5, 60), 0.2, 100, 0.25, _filtered(0, rng.uniform(0.1, 0.45))),
}
_SHARES = np.array([4, 4, 2, 1, 2, 2, 1, 1]) / 17


def _model(a, b, offset, spectrum):
    return xr.Dataset({"a": a, "b": b, "offset": float(offset), "spectrum": (("frequency_y", "frequency_x"), spectrum)})


def record(rng, photons, detector):
    """The counts, their expected value, and the true noise model."""
    gain, read_noise, offset, excess, spread, top = detector
    gain = min(gain, (top - offset) / np.quantile(photons, 0.99 if top == 255 else 1) / (1 if top == 255 else 2))
    signal = rng.poisson(photons).astype(float)
    if excess:
        signal = rng.gamma(signal / excess + 1e-12, excess)
    signal += read_noise * rng.standard_normal(photons.shape)
    spectrum = WHITE
    if spread:
        signal, photons = spread(signal), spread(photons)
        blocks = spread(rng.standard_normal((384, 384))).reshape(48, 8, 48, 8)
        spectrum = np.mean(fft.dctn(blocks, axes=(1, 3), norm="ortho") ** 2, axis=(0, 2))
    kept = spectrum.mean()
    a = kept * gain * (1 + excess)
    b = kept * (gain * read_noise) ** 2 + (gain != 1) / 12 - a * offset
    counts = np.clip(np.rint(gain * signal + offset), 0, top).astype(np.uint16)
    return counts, np.minimum(gain * photons + offset, top), _model(a, b, offset, spectrum / kept)


@cache
def _real_pair(path):
    if path.suffix == ".tif":
        return np.stack([tifffile.imread(path), tifffile.imread(path.parents[1] / "gt" / path.name)])
    truth = path.parents[2] / "gt" / path.parent.name / "avg50.png"
    return np.stack([np.asarray(Image.open(file)) for file in (path, truth)])


def _binned(rng):
    """A real frame, summed as a binning camera would. The truth is the mean of 50 captures."""
    path = _pick(rng, "fmd-pairs/raw/*.tif" if rng.random() < 0.6 else "fmd/Confocal_BPAE_B/raw/*/*.png")
    factor = rng.integers(1, 5)
    side = min(rng.choice([96, 128, 256]), 480 // factor)
    pair = crop(rng, _real_pair(path), side * factor).astype(float)
    counts, truth = pair.reshape(2, side, factor, side, factor).sum(axis=(2, 4))
    levels, squares, weights = truth.ravel(), (counts - truth).ravel() ** 2, None
    for _ in range(4):
        a, b = np.polyfit(levels, squares, 1, w=weights)
        weights = 1 / np.maximum(a * levels + b, squares.mean() / 10)
    a, b = (a, b) if a > 0 else (0.0, squares.mean())  # a crop of bare background
    return counts.astype(np.uint16), truth, _model(a, b, assumed_offset(a, b), WHITE)


def make_case(name):
    scene = name.rpartition("-")[0]
    draw, along, _ = SCENES[scene]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if scene == "binned":
        detector, (counts, truth, noise) = "real", _binned(rng)
    else:
        sizes = (rng.choice([64, 96, 128]), rng.choice([4, 8, 16])) if along else (rng.choice([96, 128, 192, 256]),)
        photons = np.asarray(draw(rng, *map(int, sizes)), float)
        light = between(rng, *_LIGHT.get(scene, (0.5, 1000)))
        detector = str(rng.choice(list(DETECTORS), p=_SHARES))
        counts, truth, noise = record(rng, photons * light / photons.mean(), DETECTORS[detector](rng))
    return Case(name, detector, xr.DataArray(counts, dims=(along, "y", "x")[-counts.ndim :]), truth, noise)


def case_names(held_out=False):
    """Those that need real data are left out where FMDSCALE_DATA is not set."""
    scenes = [scene for scene in SCENES if scene not in NEED_DATA or "FMDSCALE_DATA" in os.environ]
    first = _FIRST_HELD_OUT if held_out else 0
    return [f"{scene}-{first + i}" for scene in scenes for i in range(SCENES[scene][2]) if (i % 5 == 4) == held_out]
