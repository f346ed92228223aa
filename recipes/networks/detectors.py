"""Simulated captures from photomultipliers, sCMOS, EMCCD and demosaiced colour cameras."""

import math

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


class Microscopes:
    def __init__(self, scenes, dice, side):
        self.scenes, self.dice, self.side = scenes, dice, side
        self.dct = torch.tensor(DCT, dtype=torch.float32, device=dice.device)

    def _spectrum(self, noise):
        blocks = noise.reshape(len(noise), self.side // 8, 8, self.side // 8, 8).transpose(2, 3)
        return (self.dct @ blocks @ self.dct.T).square().mean((1, 2)) + 1e-6

    def _as_estimated(self, gain, floor, noise, variance):
        """The model with an estimator's errors, among them missed correlation and a missed slope."""
        dice = self.dice
        spectrum = self._spectrum(noise / variance.sqrt())
        total, fine = (part.mean((1, 2)).view(-1, 1, 1, 1) for part in (spectrum, spectrum[:, 4:, 4:]))
        as_white = torch.lerp(dice.chance(0.015), dice.chance(0.75), (fine > 0.6 * total).float())
        ramp = torch.linspace(1, -1, 8, device=dice.device)
        spectrum = spectrum * torch.exp(0.06 * dice.normal()[:, 0] * (ramp[:, None] + ramp))
        spectrum = torch.lerp(spectrum / spectrum.mean((1, 2), keepdim=True), torch.ones_like(spectrum), as_white[:, 0])
        scale = torch.lerp(total, fine, as_white) * torch.exp((0.05 + 0.2 * dice.chance(0.03)) * dice.normal())
        flat = dice.chance(0.02)
        b = scale * torch.lerp(floor * torch.exp(0.1 * dice.normal()), variance.mean((2, 3), keepdim=True), flat)
        a = torch.maximum(scale * gain * torch.exp(0.04 * dice.normal()) * (1 - flat), b.sqrt() / 500)
        # At low light the offset cannot be placed to better than a few hundredths of a photon.
        return NoiseBatch(a, b + 0.02 * a * a * dice.normal(), spectrum)

    def batch(self):
        """Noisy images, their expected values, and their noise as it would be estimated. In photons."""
        dice, side = self.dice, self.side
        colour = dice.chance(0.33)
        camera = torch.maximum(colour, dice.chance(0.3))
        soft = torch.lerp(dice.chance(0.12), dice.chance(0.8), camera)
        peak = torch.lerp(dice.log_uniform(4, 1000), dice.log_uniform(0.3, 20000), dice.chance(0.25)) * (1 + 3 * colour)
        photons = peak * random_scenes(self.scenes, dice, side, soft)

        # What repeats in every capture is kept, as in a mean of them: a fixed pattern, and hot pixels.
        pattern = dice.chance(0.6) * dice.uniform(0, 1) * (0.07 - 0.04 * camera)
        hot = camera * dice.chance(0.3) * (torch.rand_like(photons) < dice.log_uniform(2e-5, 1e-3))
        photons = photons * torch.exp(pattern * dice.normal(side, side)) + hot * peak * torch.rand_like(photons) ** 3

        # Multiplication adds noise: an EMCCD doubles the variance, and a photomultiplier adds up to half.
        excess = (1 - colour) * torch.lerp(dice.chance(0.85) * dice.uniform(0, 0.5), dice.chance(0.4), camera) + 1e-3
        counted = torch.poisson(photons)
        signal = torch._standard_gamma(counted / excess + 1e-9) * excess
        read = torch.lerp(dice.log_uniform(0.02, 0.6), dice.log_uniform(0.3, 4), camera)
        read = torch.maximum(read, colour * dice.log_uniform(0.05, 3) * peak.sqrt())
        uneven = torch.exp(camera * dice.chance(0.4) * dice.uniform(0, 0.35) * dice.normal(side, side))
        lines = dice.chance(0.15) * dice.uniform(0, 0.2) * dice.normal(side, 1)
        lines = torch.lerp(lines, lines.transpose(-1, -2), dice.chance(0.5))
        signal = signal + read * (uneven * dice.normal(side, side) + lines)

        # In bright or averaged frames, a share of what looks like noise is the same in every capture.
        frozen = dice.chance(0.6) * dice.uniform(0, 0.8) * peak / (peak + 300 * (1 + 3 * colour))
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
        shift = step * dice.uniform()
        noisy = torch.round((noisy + white * dice.normal(side, side) + shift) / step) * step - shift
        floor = floor + white**2 + step**2 / 12
        variance = gain * clean.clamp(min=0) + floor
        seen = 1 + frozen * dice.chance(0.8)  # one frame cannot tell that share from noise
        noise = self._as_estimated(seen * gain, seen * floor, noisy - clean, variance)

        high = peak * (dice.uniform(0.6, 2) + 100 * dice.chance(0.7)) + 4 * (gain + read)
        low = torch.lerp(dice.uniform(-1.5, 0.3) * floor.sqrt(), -100 * (read + step), 1 - camera * dice.chance(0.2))
        return noisy.clamp(low, high), _clipped_mean(clean, variance.sqrt(), low, high), noise


def smooth_variance(images, noise):
    """The noise's variance around each pixel."""
    local = functional.interpolate(functional.avg_pool2d(images, 8), scale_factor=8, mode="bilinear")
    return (noise.a * local + noise.b).clamp(min=0) + 0.375 * noise.a**2
