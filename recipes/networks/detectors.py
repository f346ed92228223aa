"""Simulated captures from photomultipliers, sCMOS, EMCCD and demosaiced colour cameras."""

import math
from functools import cache

import torch
from scenes import filter_each, gaussian, random_scenes
from torch.nn import functional

from fmdscale.kernels.transforms import DCT
from fmdscale.nets.fmdnet import NoiseBatch


def _outer(down, across):
    return down.transpose(-1, -2) * across


def _optics(dice, side, colour):
    """How much each site of a 2x2 mosaic counts, and the kernel that mixes neighbouring pixels."""
    taps = torch.arange(-3, 4, device=dice.device).abs().view(1, 1, 1, 7)
    point, beside = (taps == 0).float(), (taps == 1).float()
    # A scanner's electronics smear along the line, and resampling in both directions.
    leaks = [dice.chance(0.5) * dice.uniform(0, 0.4) ** 2 + dice.chance(0.05) * dice.uniform(0, 0.3) for _ in "yx"]
    plain = _outer(*(point + leak * beside for leak in leaks))
    tent = point + beside * dice.uniform(0.3, 0.55)
    bell = gaussian(dice.uniform(0.5, 1.0), 3)
    shape = torch.lerp(tent, bell, dice.chance(0.5)) - dice.chance(0.3) * dice.uniform(0, 0.06) * (taps == 2)
    y, x = torch.arange(side, device=dice.device)[:, None], torch.arange(side, device=dice.device)
    y, x = y + dice.chance(0.5), x + dice.chance(0.5)
    green, red = ((y + x) % 2 == 1).float(), ((y % 2 == 0) & (x % 2 == 0)).float()
    others = dice.chance(0.6) * dice.uniform(0, 1)
    mosaic = torch.lerp(torch.lerp(red.expand_as(green), green, dice.chance(0.4)), torch.ones_like(green), others)
    sites = torch.lerp(torch.ones_like(mosaic), mosaic, colour * dice.chance(0.65))
    return sites, torch.lerp(plain / plain.sum((2, 3), keepdim=True), _outer(shape, shape).expand_as(plain), colour)


def _clipped_mean(mean, deviation, low, high):
    def beyond(z):
        return deviation * (torch.exp(-z * z / 2) / math.sqrt(2 * math.pi) + z * torch.special.ndtr(z))

    return mean + beyond((low - mean) / deviation) - beyond((mean - high) / deviation)


@cache
def _dct(device):
    return torch.tensor(DCT, dtype=torch.float32, device=device)


def _spectrum(noise):
    dct, blocks = _dct(noise.device), noise[:, 0].unfold(1, 8, 8).unfold(2, 8, 8)
    return (dct @ blocks @ dct.T).square().mean((1, 2)) + 1e-6


def _as_estimated(gain, floor, noise, variance, dice, doubt):
    """The model with an estimator's errors, among them missed correlation and a missed slope.

    ``doubt`` is the share of models that are far off.
    """
    spectrum = _spectrum(noise / variance.sqrt())
    total, fine = (part.mean((1, 2)).view(-1, 1, 1, 1) for part in (spectrum, spectrum[:, 4:, 4:]))
    as_white = torch.lerp(dice.chance(doubt / 2), dice.chance(0.75), (fine > 0.6 * total).float())
    ramp = torch.linspace(1, -1, 8, device=dice.device)
    spectrum = spectrum * torch.exp(0.06 * dice.normal()[:, 0] * (ramp[:, None] + ramp))
    spectrum = torch.lerp(spectrum / spectrum.mean((1, 2), keepdim=True), torch.ones_like(spectrum), as_white[:, 0])
    scale = torch.lerp(total, fine, as_white) * torch.exp((0.05 + 0.25 * dice.chance(doubt)) * dice.normal())
    flat = dice.chance(0.02)
    b = scale * torch.lerp(floor * torch.exp(0.1 * dice.normal()), variance.mean((2, 3), keepdim=True), flat)
    a = torch.maximum(scale * gain * torch.exp(0.04 * dice.normal()) * (1 - flat), b.sqrt() / 500)
    # At low light the offset cannot be placed to better than a few hundredths of a photon.
    return NoiseBatch(a, b + 0.02 * a * a * dice.normal(), spectrum)


def capture(scenes, peak, camera, colour, dice, counts=None):
    """Noisy images, their expected values, and their noise as it would be estimated. In photons.

    Args:
        scenes: ``(n, plane, y, x)``. The planes share a detector, and the noise model is that of the first.
        peak: The photons that a scene's value of 1 stands for.
        camera, colour: 1 for a camera in place of a photomultiplier, and for one that is demosaiced.
        counts: For a movie, how many captures each pixel is the mean of.
    """
    side, photons, is_movie = scenes.shape[-1], peak * scenes, counts is not None
    counts = counts if is_movie else torch.ones_like(peak)

    def normal(height=side, width=side):
        return torch.randn(*scenes.shape[:2], height, width, device=dice.device) / counts.sqrt()

    # What repeats in every capture is kept, as in a mean of them: a fixed pattern, and hot pixels.
    pattern = dice.chance(0.3 if is_movie else 0.6) * dice.uniform(0, 1) * (0.07 - 0.04 * camera)
    hot = camera * dice.chance(0.3) * (torch.rand_like(photons[:, :1]) < dice.log_uniform(2e-5, 1e-3))
    photons = photons * torch.exp(pattern * dice.normal(side, side)) + hot * peak * torch.rand_like(hot) ** 3

    # Multiplication adds noise: an EMCCD doubles the variance, and a photomultiplier adds up to as much.
    excess = torch.lerp(dice.chance(0.85) * dice.uniform(0, 1) ** 2, dice.chance(0.25), camera) * (1 - colour) + 1e-3
    signal = torch._standard_gamma(torch.poisson(photons * counts) / excess + 1e-9) * (excess / counts)
    read = torch.lerp(dice.log_uniform(0.02, 0.6), dice.log_uniform(0.3, 4), camera)
    read = torch.maximum(read, colour * dice.log_uniform(0.05, 3) * peak.sqrt())
    uneven = torch.exp(camera * dice.chance(0.4) * dice.uniform(0, 0.35) * dice.normal(side, side))
    lines = dice.chance(0.15) * dice.uniform(0, 0.2) * torch.lerp(normal(side, 1), normal(1, side), dice.chance(0.5))
    signal = signal + read * (uneven * normal() + lines)

    # In bright or averaged frames, a share of what looks like noise is the same in every capture.
    frozen = dice.chance(0.15 if is_movie else 0.6) * dice.uniform(0, 0.8) * peak / (peak + 300 * (1 + 3 * colour))
    fixed = (frozen * ((1 + excess) * photons + read**2)).sqrt() * dice.normal(side, side)
    signal, photons = signal + fixed, photons + fixed

    sites, kernel = _optics(dice, side, colour)
    cover = filter_each(sites, kernel)
    noisy, clean = (filter_each(image * sites, kernel) / cover for image in (signal, photons))
    kept = (filter_each(sites**2, kernel**2) / cover**2).mean((2, 3), keepdim=True)
    gain, floor = kept * (1 + excess), kept * read**2

    step = dice.chance(0.6) * peak / dice.log_uniform(60, 300) + 1e-4
    step = torch.minimum(step, 2 * (floor + 0.15 * gain * peak).sqrt())
    white = colour * dice.chance(0.4) * dice.uniform(0, 0.4) * floor.sqrt()
    shift, noisy = step * dice.uniform(), noisy + white * normal()
    rounded = torch.round((noisy + shift) / step) * step - shift
    floor = floor + white**2 + step**2 / 12
    variance = gain * clean.clamp(min=0) + floor
    seen = 1 + frozen * dice.chance(0.3 if is_movie else 0.8)  # one frame cannot tell that share from noise
    doubt = 0.15 if is_movie else 0.03
    noise = _as_estimated(seen * gain, seen * floor, (rounded - clean)[:, :1], variance[:, :1], dice, doubt)

    high = peak * (dice.uniform(0.6, 2) + 100 * dice.chance(0.7)) + 4 * (gain + read)
    low = torch.lerp(dice.uniform(-1.5, 0.3) * floor.sqrt(), -100 * (read + step), 1 - camera * dice.chance(0.2))
    expected = _clipped_mean(clean, variance.sqrt(), low, high)
    if not is_movie:
        return rounded.clamp(low, high), expected, noise
    # A mean of several captures is rounded and clipped before it is taken, which is approximated here.
    unclipped = torch.special.ndtr((high - clean) / variance.sqrt()) - torch.special.ndtr(
        (low - clean) / variance.sqrt()
    )
    averaged = expected + unclipped.clamp(min=0) ** 0.75 * (noisy - clean + step / 12**0.5 * normal())
    return torch.where(counts > 1, averaged, rounded.clamp(low, high)), expected, noise


def noisy_frames(scenes, dice, side):
    """A batch of lone frames, as `capture` gives it."""
    colour = dice.chance(0.33)
    camera = torch.maximum(colour, dice.chance(0.3))
    soft = torch.lerp(dice.chance(0.12), dice.chance(0.8), camera)
    peak = torch.lerp(dice.log_uniform(4, 1000), dice.log_uniform(0.3, 20000), dice.chance(0.25)) * (1 + 3 * colour)
    return capture(random_scenes(scenes, dice, side, soft), peak, camera, colour, dice)


def smooth_variance(images, noise):
    """The noise's variance around each pixel."""
    local = functional.interpolate(functional.avg_pool2d(images, 8), scale_factor=8, mode="bilinear")
    return (noise.a * local + noise.b).clamp(min=0) + 0.375 * noise.a**2
