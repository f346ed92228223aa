"""Simulated frames and movies with a known noise spectrum, as the judge sees them.

The scenes are of the harm benchmark's kinds and some more, from other seeds. The detectors are more varied than the
benchmark's. No image of FMD or BSDS is among them.
"""

from functools import cache

import numpy as np
import skimage.data
import tifffile
from scipy import fft, ndimage

from benchmarks import harm_cases as scenes
from benchmarks.common import data
from benchmarks.harm_cases import between
from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.estimators.field import field_of
from fmdscale.kernels.estimators.single import level_ends, observe

FILTERS = 600
RECORDINGS = 6  # of each scene


def _binned(image, factor):
    rows, columns = (size // factor for size in image.shape)
    return image[: rows * factor, : columns * factor].reshape(rows, factor, columns, factor).mean(axis=(1, 3))


@cache
def _real_images():
    cells = [tifffile.imread(path).astype(float) for path in sorted(data().glob("clean/*"))]
    names = ["camera", "astronaut", "brick", "grass", "gravel", "coins", "moon", "page", "text", "cell"]
    everyday = [getattr(skimage.data, name)().astype(float) for name in names]
    images = [image.mean(axis=-1) if image.ndim == 3 else image for image in cells + everyday * 2]
    return [image - image.min() for image in images]


def real(rng, side):
    """Blurred or binned, so that little of the image's own noise is left."""
    image = _real_images()[rng.integers(len(_real_images()))]
    factor = rng.integers(1, 5)
    image = np.pad(image, [(0, max(side * factor - size, 0)) for size in image.shape], mode="symmetric")
    image = scenes.crop(rng, image, side * factor)
    image = _binned(ndimage.gaussian_filter(image, rng.uniform(0.7, 1.3) if factor < 3 else 0.5), factor)
    return image + between(rng, 0.01, 1) * (image.mean() + 1)


def undersampled(rng, side):
    return _binned([scenes.cells, scenes.cells, scenes.crowded][rng.integers(3)](rng, 2 * side), 2)


def grainy(rng, side):
    """Tissue with detail at every scale, down to single pixels."""
    frequency = np.hypot(*np.ix_(fft.fftfreq(side), fft.rfftfreq(side)))
    amplitude = (between(rng, 0.01, 0.2) ** 2 + frequency**2) ** -rng.uniform(0.35, 1)
    grain = fft.irfft2(fft.rfft2(rng.standard_normal((side, side))) * amplitude)
    outline = [scenes.cells, real, undersampled][rng.integers(3)](rng, side)
    return outline * np.exp(between(rng, 0.04, 0.5) * grain / grain.std())


def blank(rng, side):
    return np.exp(rng.uniform(0, 0.3) * scenes.field(rng, (side, side), 10))


def any_frame(rng, side):
    kinds = {scenes.cells: 5, real: 5, scenes.crowded: 5, scenes.texture: 3.5, scenes.sparse: 1.5, scenes.text: 1.5}
    kinds |= {scenes.bright_field: 1, undersampled: 1.5, grainy: 3, blank: 0.3}
    shares = np.array(list(kinds.values()))
    return list(kinds)[rng.choice(len(kinds), p=shares / shares.sum())](rng, side)


def unrelated(rng, side, frames):
    scene = any_frame(rng, side)
    return np.stack([np.roll(np.rot90(scene, t), rng.integers(side, size=2), (0, 1)) for t in range(frames)])


def shaking(rng, side, frames):
    spectrum, shifts = fft.rfft2(any_frame(rng, side)), rng.normal(0, between(rng, 0.03, 2), (frames, 2))
    return np.stack([fft.irfft2(ndimage.fourier_shift(spectrum, shift, side)) for shift in shifts]).clip(0)


def flickering(rng, side, frames):
    return any_frame(rng, side) * np.exp(rng.normal(0, between(rng, 0.002, 0.1), (frames, 1, 1)))


def any_movie(rng, side, frames):
    kinds = [flickering] * 3 + [scenes.blinking] * 3 + [scenes.diffusing, shaking] * 2
    kinds += [scenes.drifting, scenes.active, scenes.volume, unrelated]
    return kinds[rng.integers(len(kinds))](rng, side, frames)


def _taps(rng):
    """Along one axis: interpolation, a slow amplifier or a light blur."""
    at, side = np.arange(-3, 4), rng.uniform(0.08, 0.5)
    kinds = [
        (at == 0) + side * (abs(at) == 1),
        (at == 0) + side * (abs(at) == 1),
        (at == 0) + 2 * side * (at == 1),
        (at >= 0) * (1.3 * side) ** abs(at),
        np.exp(-0.5 * (at / rng.uniform(0.45, 0.8)) ** 2),
    ]
    return kinds[rng.integers(len(kinds))]


def _colour_camera(rng):
    """How much each site of a Bayer mosaic counts, and the kernel that fills in between them."""
    at = np.arange(-3, 4)
    red, green, tent = np.array([[1.0, 0], [0, 0]]), np.eye(2), np.maximum(2 - abs(at), 0)
    if rng.random() < 0.2:
        return green, np.maximum(4 - 3 * np.add.outer(abs(at), abs(at)), 0)
    if rng.random() < 0.25:
        return red, np.outer(tent, tent)
    taps = (at == 0) + rng.uniform(0.3, 0.55) * (abs(at) == 1) - rng.choice([0, rng.uniform(0, 0.06)]) * (abs(at) == 2)
    taps = taps if rng.random() < 0.6 else np.exp(-0.5 * (at / rng.uniform(0.55, 0.9)) ** 2)
    sites = [red, green][rng.integers(2)]
    return sites + rng.choice([0, rng.random()]) * (1 - sites), np.outer(taps, taps)


def _spread(frames, sites, kernel):
    weights = np.tile(sites, (frames.shape[-2] // 2, frames.shape[-1] // 2))
    response = fft.rfft2(kernel.astype(np.float32), weights.shape)
    spread, cover = (fft.irfft2(fft.rfft2(part.astype(np.float32)) * response) for part in (frames * weights, weights))
    return spread / cover


@cache
def _filter(number):
    """A detector's sites and kernel, the spectrum that they give unit white noise, and whether it is a camera."""
    rng, point, even = np.random.default_rng([1, number]), np.arange(-3, 4) == 0, np.ones((2, 2))
    kind = rng.choice(["colour", "scan", "resampled", "faint"], p=[0.48, 0.18, 0.2, 0.14])
    if kind == "colour":
        sites, kernel = _colour_camera(rng)
    elif kind == "faint":
        leaks = [_taps(rng) * ~point * rng.uniform(-0.1, 0.4) for _ in "yx"]
        sites, kernel = even, np.outer(point + leaks[0] * rng.integers(2), point + leaks[1])
    else:
        taps = _taps(rng)
        down = point if kind == "scan" else taps if rng.random() < 0.7 else _taps(rng)
        sites, kernel = even, np.outer(down, taps)
    kernel = kernel.T if rng.random() < 0.3 else kernel
    blocks = _spread(rng.standard_normal((4, 256, 256), np.float32), sites, kernel).reshape(-1, 8, 32, 8)
    return sites, kernel, np.mean(fft.dctn(blocks, axes=(1, 3), norm="ortho") ** 2, axis=(0, 2)), kind == "colour"


def record(rng, scene, is_mixed):
    """Counts of ``(frame, y, x)``, and a function that gives the noise's 64 energies at each of some levels.

    With ``is_mixed``, correlated noise has a white part too, as after demosaicing that follows edges. Without such
    examples, the judge would take any white floor as proof that all above it is the scene.
    """
    is_white = rng.random() < (0.2 if is_mixed else 0.6)
    sites, kernel, spectrum, is_colour = (
        (None, None, np.ones((8, 8)), False) if is_white else _filter(rng.integers(FILTERS))
    )
    is_camera = is_colour or rng.random() < 0.45
    photons = scene * np.float32(between(rng, 1 if is_colour else 0.15, 4000) / scene.mean())
    excess = 0 if is_colour else rng.choice([0, 0, 0, 1]) if is_camera else rng.uniform(0, 0.5)
    read = between(rng, 1, 12) if is_colour else between(rng, 0.3, 4) if is_camera else between(rng, 0.02, 0.6)
    is_counting = is_white and rng.random() < 0.08
    excess, read = (0, 0) if is_counting else (excess, read)
    if (len(scene) > 1 or (is_mixed and is_colour)) and rng.random() < 0.3:  # a fixed pattern
        photons = photons * np.exp(rng.normal(0, between(rng, 0.003, 0.05), scene.shape[1:]))
    if rng.random() < 0.1:
        photons = photons + (rng.random(scene.shape[1:]) < between(rng, 1e-4, 2e-3)) * 20 * (photons.std() + read)
    if photons.min() > 30:  # as good as Gaussian, and quicker
        signal = photons + np.sqrt(photons * (1 + excess)) * rng.standard_normal(scene.shape, np.float32)
    else:
        signal = rng.poisson(photons).astype(np.float32)
        signal = rng.standard_gamma(signal / excess + 1e-12, dtype=np.float32) * excess if excess else signal
    uneven = np.exp(rng.normal(0, 0.3, scene.shape[1:]) - 0.09) if is_camera and rng.random() < 0.3 else 1
    signal += read * uneven * rng.standard_normal(scene.shape, np.float32)
    if not is_white:
        is_sharp = not is_colour and rng.random() < 0.25
        signal = photons + _spread(signal - photons, sites, kernel) if is_sharp else _spread(signal, sites, kernel)
    floor = (rng.uniform(0, 0.3) * read) ** 2 * spectrum.mean() if not is_white and rng.random() < 0.25 else 0
    if floor:
        signal = signal + np.sqrt(floor) * rng.standard_normal(scene.shape, np.float32)
    if is_mixed and not is_white:
        white = between(rng, 0.01, 0.25) * spectrum.mean()
        follows = rng.choice([0, 1, 1])  # the light, or not
        floor += (extra := white * (1 - follows) * (read**2 + np.quantile(photons[0, ::4], 0.3)))
        variance = extra + white * follows * (photons * (1 + excess) + read**2)
        # The filter has moved the scene by half its width.
        variance = variance if is_sharp else np.roll(variance, (3, 3), (1, 2))
        signal = signal + np.sqrt(variance) * rng.standard_normal(scene.shape, np.float32)
        spectrum = spectrum + white * follows
    if is_mixed and is_camera and rng.random() < 0.2:  # noise shared along rows, which counts as the scene's
        signal = signal + rng.normal(0, rng.uniform(0, 0.15) * read * spectrum.mean() ** 0.5, (*scene.shape[:2], 1))
    deviation = np.sqrt(spectrum.mean() * (read**2 + np.quantile(photons[0, ::4], 0.3)))
    gain = 1 if is_counting else between(rng, 0.8, 60) / deviation
    offset, top = rng.choice([0, 2, 1000, 1000, 1000]) * gain * read, np.inf
    if rng.random() < 0.15:
        top = offset + gain * (np.quantile(photons[0, ::4], rng.uniform(0.95, 1)) + 3 * deviation)
    counts, is_rounded = np.clip(gain * signal + offset, 0, top), rng.random() < 0.85

    def energies(levels):
        shot = gain * (1 + excess) * np.maximum(levels - offset, 0) + (gain * read) ** 2
        return np.outer(shot, spectrum) + gain**2 * floor + (1e-4 if is_counting else is_rounded / 12)

    return (np.rint(counts) if is_rounded else counts).astype(np.float32), energies


def _example(rng, scene, is_mixed):
    counts, energies = record(rng, scene, is_mixed)
    runs = [list(counts[start : start + 4]) for start in range(0, len(counts), 4)]
    field = field_of(runs, clipping_limits(counts[:2]))
    if field is None or (seen := observe(field, runs)) is None:
        return None
    dark, bright = (
        np.log(energies(field.levels[part]).mean(axis=0) / seen.variance[part].mean()) for part in level_ends(field)
    )
    return seen.signs.features, np.append(dark, min(np.mean(bright - dark), 0)).astype(np.float32)


def examples(seed, is_mixed):
    """Pairs of the judge's features and the logarithms of its 65 figures, for some recordings of one scene."""
    rng = np.random.default_rng([2 + is_mixed, seed])
    if rng.random() < 0.5:
        scene = any_frame(rng, int(rng.choice([48, 64, 96, 96, 96, 128, 128, 128, 192, 256])))[None]
    else:
        scene = any_movie(rng, int(rng.choice([48, 64, 64, 64, 96, 128])), int(rng.choice([2, 3, 4, 4, 4, 4, 8, 12])))
    scene = np.asarray(scene, np.float32)
    for number in range(RECORDINGS):
        view = scene[:1] if number % 3 == 2 else scene[:, ::-1] if number % 2 else scene
        if view.size <= 2**16 and rng.random() < (0.1 if is_mixed else 0.05):  # large frames, whose figures are precise
            view = np.pad(view, [(0, 0), (0, view.shape[1] + 6), (0, view.shape[1] + 6)], mode="symmetric")
        if found := _example(rng, view, is_mixed):
            yield found
