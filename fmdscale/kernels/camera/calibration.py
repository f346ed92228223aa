"""A camera's maps from the moments of dark frames and flat fields."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fmdscale.errors import InputError
from fmdscale.kernels.camera.maps import robust_deviation
from fmdscale.kernels.camera.moments import Moments, sampled_pixels
from fmdscale.kernels.camera.shrinkage import shrink, shrink_map
from fmdscale.kernels.clipping import clipping_limits
from fmdscale.kernels.types import Array, Floats
from fmdscale.messages import plural

FEWEST_DARKS = 10
LEAST_GAIN = 0.01  # of the typical one: what the map holds for a pixel that does not respond

_RECORD_DARKS = "Record 200 or more with the shutter closed, at the exposure time and in the mode of the images."
_RECORD_FLATS = "Record an empty, evenly lit field out of focus, from dim to about half of the camera's range."
_TILE = 8
_LARGEST_READ_NOISE = 10  # in counts. Above it, noise that is skewed like that of light is taken for light.
_MOST_ZEROS = 0.1  # the share of dark pixels that may be clipped
_ILLUMINATION_SIGMA = 12  # in pixels. Anything smoother in a flat field is the lamp's, not the camera's.


class Dark(NamedTuple):
    """Each pixel's offset and read variance, and the number of dark frames that they come from."""

    offset: Floats
    variance: Floats
    frames: int


def _tiles(image: Array) -> Array:
    """``(tile, pixel)`` for the whole tiles of an image."""
    rows, columns = (size // _TILE for size in image.shape)
    tiles = image[: rows * _TILE, : columns * _TILE].reshape(rows, _TILE, columns, _TILE)
    return tiles.swapaxes(1, 2).reshape(-1, _TILE**2)


def _scene_in(mean: Floats, variance: Floats, noise: float) -> str:
    """What the maps of the dark frames show of a lit scene, or an empty string."""
    levels, variances = (np.median(_tiles(image), axis=1) for image in (mean, variance))
    if len(levels) >= 16:
        bright = levels > np.percentile(levels, 10) + noise
        # Light adds variance where it adds counts, unlike a step in the offset between two halves of a sensor.
        if bright.mean() > 0.03 and variances[bright].mean() > 1.25 * variances[~bright].mean():
            return "they show a scene"
    # Hot pixels come alone, and glow is smooth. A spot of light raises a small patch, and its variance.
    patches = ndimage.minimum_filter(mean, 3) - ndimage.uniform_filter(mean, 15) > noise
    has_spots = patches.sum() > max(8, 1e-4 * mean.size) and np.median(variance[patches]) > 1.25 * noise**2
    return "they show spots" if has_spots else ""


def _changing_light(levels: Floats, sample: Floats) -> str:
    """How the frames' median ``levels`` change, if by enough to pass for read noise. One lit frame is enough."""
    steady_noise = np.sqrt(np.median((sample - np.median(sample, axis=1, keepdims=True)).var(axis=0)))
    if levels.std() <= 0.6 * steady_noise + 0.5:
        return ""
    return (
        f"their brightness changes, from {levels.min():.4g} to {levels.max():.4g} counts in frame "
        f"{levels.argmax():,}. If the shutter closed late, leave out the first frames"
    )


def _even_light(mean: Floats, sample: Floats, noise: float, frames: int) -> str:
    """What shows that the frames are evenly lit, or an empty string. Faint light cannot be told from offset."""
    scores = np.clip((sample - sample.mean(axis=0)) / noise, -4, 4)
    is_skewed = noise > _LARGEST_READ_NOISE and 6 * np.sqrt(6 / scores.size) < np.mean(scores**3) < 0.5
    # Bright light is hardly skewed. It shows the pixels' differences in gain, which a camera with as much read noise
    # lacks, since it reads all its pixels through one amplifier.
    level, step = float(np.median(mean)), max(int(np.gcd.reduce(np.diff(sample[0]).astype(int))), 1)
    pattern = robust_deviation(np.diff(mean.ravel()[: 2**16])) ** 2 / 2 - 1.5 * noise**2 / frames
    is_bright = noise > 2 * _LARGEST_READ_NOISE * step and level > 20 * noise and pattern > (0.002 * level) ** 2
    return f"their noise of {noise:.3g} counts is that of light" if is_skewed or is_bright else ""


def _finite_columns(sample: Floats) -> Floats:
    return sample[:, np.isfinite(sample).all(axis=0)]


def dark_maps(moments: Moments) -> Dark:
    """The offset and the variance of each pixel, NaN where it has under two values."""
    if (frames := int(moments.counts.max())) < FEWEST_DARKS:
        raise InputError(f"{plural(frames, 'dark frame')} cannot show each pixel's noise. {_RECORD_DARKS}")
    levels, sample = np.nanmedian(moments.sample, axis=1), _finite_columns(moments.sample[:: -(-frames // 1000)])
    if not sample.size or not (rough := float(np.median(sample.var(axis=0)))) > 0:
        raise InputError(f"The dark frames have no noise, so they are copies of one, or clipped at 0. {_RECORD_DARKS}")
    if sample.min() == 0 and (zeros := np.mean(sample == 0)) > _MOST_ZEROS:
        raise InputError(
            f"{zeros:.0%} of the dark frames' pixels are 0, so their noise is cut off. Raise the camera's offset "
            "(black level), or switch off any subtraction of it, and record them again."
        )
    counts, mean, variance = moments.statistics(max(rough, 1 / 12 if (sample % 1 == 0).all() else 0))
    unknown = counts < 2
    counts[unknown], mean[unknown], variance[unknown] = frames, np.median(sample), rough
    noise = float(np.sqrt(np.median(variance)))
    sign = _scene_in(mean, variance, noise) or _changing_light(levels, sample)
    if sign := sign or _even_light(mean, sample, noise, frames):
        raise InputError(f"The dark frames are lit: {sign}. {_RECORD_DARKS}")
    # The cube root of a sample variance is close to normal (Wilson and Hilferty 1931).
    spread, roots = 2 / (9 * (frames - 1)), np.cbrt(variance)
    typical = np.median(roots)
    smoothed = ((typical + shrink(roots - typical, spread * typical**2)) / np.float32(1 - spread)) ** 3
    variance = np.where(variance > 0, smoothed, 0) if typical**3 > 0.5 else smoothed  # a stuck pixel stays one
    offset = shrink_map(mean, variance / counts)
    offset[unknown] = variance[unknown] = np.nan
    return Dark(offset, variance, frames)


def _counts_per_photon(light: Floats, read_variance: Floats) -> float:
    """The mean gain, by photon transfer: from the differences of successive frames, scaled to one brightness."""
    levels = light.mean(axis=1, dtype=np.float64)
    usable = np.minimum(levels[1:], levels[:-1]) > 0.25 * levels.mean()
    first, second, level = light[:-1][usable], light[1:][usable], levels[:-1][usable]
    ratio = level / levels[1:][usable]
    variance = np.mean((first - ratio[:, None] * second) ** 2, axis=1) - read_variance.mean() * (1 + ratio**2)
    return float(np.median(variance / (level * (1 + ratio)))) if usable.any() else np.nan


def _illumination(light: Floats) -> Floats:
    """The smooth part of a flat field. A polynomial goes first, since a blur is biased at the border of a slope."""
    along_y, along_x = (np.linalg.qr(np.vander(np.linspace(-1, 1, n), min(n, 5)))[0] for n in light.shape)
    smooth = np.full_like(light, np.median(light))
    for limit in (1.0, 0.3, 0.1):  # dead pixels must not drag it down
        clipped = np.clip(light, (1 - limit) * smooth, smooth / max(1 - limit, 0.1))
        smooth = (along_y @ (along_y.T @ clipped @ along_x) @ along_x.T).astype(np.float32)
    smooth = np.maximum(smooth, np.float32(0.01 * smooth.max()))
    ratio = light / smooth
    ratio[ratio < 0.3] = 1
    return np.asarray(smooth * ndimage.gaussian_filter(ratio.clip(0.5, 1.5), _ILLUMINATION_SIGMA, truncate=3))


def _shows_structure(relative: Floats) -> bool:
    """Whether pixels vary together with their diagonal neighbours, as a sample's do and a sensor's do not."""
    if min(relative.shape) < 2:
        return False
    step = len(relative) // 512 + 1
    values = relative - np.median(relative)
    limit = 5 * robust_deviation(values[::step])
    values = values.clip(-limit, limit)
    shared = np.mean(values[:-1:step, :-1] * values[1::step, 1:])
    return bool(shared > max(0.3 * values[::step].var(), 0.01**2))


def gain_map(moments: Moments, dark: Dark) -> Floats:
    """Each pixel's counts per photon.

    The noise gives the sensor's mean gain. A pixel's share is its response against that of the pixels around it, which
    takes thousands of times fewer frames than its own noise would.
    """
    if (frames := int(moments.counts.max())) < 2:
        raise InputError(f"The gain takes at least 2 flat frames, and there is {frames}. {_RECORD_FLATS}")
    sample, at = moments.sample, sampled_pixels(dark.offset.shape)
    if np.mean(sample == clipping_limits(sample)[1], axis=1).max() > 0.02:
        raise InputError(f"Some flat frames are saturated: leave out the brightest. {_RECORD_FLATS}")
    read_variance = float(np.nanmedian(dark.variance))
    sound = np.isfinite(sample).all(axis=0) & (dark.variance[at] < 4 * read_variance)
    light = (sample - dark.offset[at])[:, sound]
    if not (level := float(light.mean())) > 3 * np.sqrt(read_variance):
        if level < -3 * np.sqrt(read_variance):
            raise InputError(f"The flat frames are {-level:.4g} counts darker than the dark ones. Swap the two.")
        raise InputError(f"The flat frames are only {level:.3g} counts brighter than the dark ones. {_RECORD_FLATS}")
    if not (gain := _counts_per_photon(light, dark.variance[at][sound])) > 0:
        raise InputError(
            f"The flat frames give a gain of {gain:.3g}, since they vary no more than the dark ones. "
            "Give the frames as the camera recorded them, several at each level, and not copies or means."
        )
    counts, response, _ = moments.statistics(gain * light.mean(axis=1).max() + read_variance)
    response -= dark.offset
    unknown = ~np.isfinite(response)
    response[unknown], counts[unknown] = level, frames
    lamp = _illumination(response)
    if _shows_structure(relative := response / lamp):
        raise InputError(f"The flat frames show structure, which would be taken for the camera's. {_RECORD_FLATS}")
    variance = np.nan_to_num(dark.variance)
    errors = ((gain * lamp + variance) / counts + variance / dark.frames) / lamp**2
    return np.where(unknown, np.nan, gain * np.maximum(shrink_map(relative, errors), LEAST_GAIN)).astype(np.float32)
