"""Train the bundled judge, which tells from a frame's residual whether denoising made the frame worse.

    FMDSCALE_DATA=... python -m recipes.train_judge judge.npz

It learns from the harm benchmark's kinds of scene, under seeds that the benchmark never uses, and from low-noise
fluorescence images. Each is denoised with true and wrong noise models, by methods that use one frame or several.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import tifffile
import torch
import xarray as xr
from scipy import fft, ndimage, special

from benchmarks.common import data
from benchmarks.harm_cases import DETECTORS, SCENES, between, make_case, record
from benchmarks.wrong_models import MODELS, block_power, scaled
from fmdscale.kernels.denoise.pipeline import denoise_frame
from fmdscale.kernels.denoise.residual import measure_residual
from fmdscale.kernels.denoise.series import denoise_series
from fmdscale.kernels.neighbours.groups import MOST_NEIGHBOURS
from fmdscale.kernels.noise.model import WHITE, NoiseModel
from fmdscale.ops.methods import make_denoiser
from fmdscale.schema import SPECTRUM_DIMS

FIRST_SEED = 100_000  # past the benchmark's
METHODS = {"fmdnet": 0.45, "bm3d": 0.35, "bm4d": 0.1, "nlm": 0.05, "purelet": 0.05}
WIDTHS = 96, 48


def colour_camera(rng, photons):
    """Counts, truth and model. Noise is smoothed and then rounded, so it falls to a white floor, as a scene does."""
    frequency = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, photons.shape[-2:]), indexing="ij"))
    response = np.exp(-((frequency / rng.uniform(0.25, 0.45)) ** rng.uniform(2, 5)))
    blotches = rng.choice([0, 1]) * rng.uniform(0, 1) * np.exp(-((frequency / rng.uniform(0.04, 0.15)) ** 2))
    read_noise = between(rng, 2, 30)
    warm_pixels = rng.exponential(read_noise * between(rng, 0.3, 4), photons.shape)
    warm_pixels *= rng.random(photons.shape) < between(rng, 1e-4, 0.03)
    signal = fft.ifft2(fft.fft2(photons) * response).real
    noise = rng.poisson(photons) - photons + read_noise * rng.standard_normal(photons.shape) + warm_pixels
    noise = fft.ifft2(fft.fft2(noise - noise.mean()) * (response + blotches)).real
    gain = between(rng, 0.7, 12) / noise.std()
    counts = np.rint(gain * (signal + noise + between(rng, 0.02, 0.35) * noise.std() * rng.normal(size=noise.shape)))
    power = block_power(counts - gain * signal)
    a = power.mean() / (gain * (photons.mean() + read_noise**2))
    spectrum = (SPECTRUM_DIMS, power / power.mean())
    return counts, gain * signal, xr.Dataset({"a": a, "b": a * gain * read_noise**2, "offset": 0, "spectrum": spectrum})


def recording(number, rng):
    """Frames of counts, their truth and their model."""
    counts = np.array([count for *_, count in SCENES.values()])
    case = make_case(f"{rng.choice(list(SCENES), p=counts / counts.sum())}-{FIRST_SEED + number}")
    truth, kind = case.truth, rng.random()
    if kind < 0.12:
        files = sorted(data("clean").glob("*.[tT][iI][fF]"))
        image = np.squeeze(tifffile.imread(files[rng.integers(len(files))])).astype(float)
        if image.ndim == 2:
            top, left = (rng.integers(max(size - 256, 1)) for size in image.shape)
            truth = ndimage.gaussian_filter(image[top : top + 256, left : left + 256], 0.8)[::2, ::2]
    if kind < 0.3 and case.detector != "real" and np.ptp(truth):
        photons = truth - truth.min() + between(rng, 0.002, 0.2) * np.ptp(truth)
        photons *= between(rng, 0.3, 1000) / photons.mean()
        if kind > 0.06:
            counts, truth, noise = colour_camera(rng, photons)
        else:
            counts, truth, noise = record(rng, photons, DETECTORS[rng.choice(list(DETECTORS))](rng))
    else:
        counts, truth, noise = case.counts.values, case.truth, case.noise
    counts, truth = (np.array(values, np.float32, ndmin=3) for values in (counts, truth))
    if rng.random() < 0.1:  # what the pixels of a row share in a CMOS sensor
        counts += between(rng, 0.05, 0.3) * np.median(abs(counts - truth)) * rng.normal(size=(*counts.shape[:2], 1))
    if rng.random() < 0.2:  # registered, by whole pixels or with interpolation, which leaves a border of zeros
        shift = 0, *np.round(rng.uniform(-15, 15, 2), rng.choice([0, 2, 2]))
        style = {"order": rng.choice([1, 1, 3]), "mode": rng.choice(["constant", "grid-constant"])}
        before = block_power(counts - truth)
        counts, truth = (ndimage.shift(frames[:4], shift, **style) for frames in (counts, truth))
        spectrum = noise.spectrum.values * block_power(counts - truth) / before
        noise = scaled(noise, spectrum.mean(), spectrum)
    return counts, truth, noise


def denoised(frames, at, noise, rng):
    """One of the frames, by a method that takes the others as its neighbours if it can."""
    model = NoiseModel(float(noise.a), float(noise.b), float(noise.offset), noise.spectrum.values)
    denoiser = make_denoiser(rng.choice(list(METHODS), p=list(METHODS.values())), {})
    if denoiser.with_context is None:
        return denoise_frame(frames[at], model, denoiser)
    out, wanted = np.empty((1, 1, *frames.shape[1:]), np.float32), (range(1), range(at, at + 1))
    denoise_series(frames[None], [[model] * len(frames)], wanted, MOST_NEIGHBOURS, denoiser, out)
    return out[0, 0]


def results(counts, truth, at, noise, rng):
    """Results for one frame."""
    for make in MODELS.values():
        yield denoised(counts, at, make(rng, noise, counts[at]), rng)
    yield denoised(counts, at, scaled(noise, between(rng, 0.05, 2), WHITE if rng.random() < 0.5 else None), rng)
    yield ndimage.gaussian_filter(counts[at], between(rng, 0.4, 3))
    if len(counts) > 1:
        weights = np.exp(-abs(np.arange(len(counts)) - at) / between(rng, 0.5, 20))
        weights /= weights.sum()
        yield denoised(np.tensordot(weights, counts, 1)[None], 0, scaled(noise, weights @ weights), rng)
    if rng.random() < 0.3:  # nearly perfect, as from a long movie
        left = ndimage.gaussian_filter(counts[at] - truth[at], between(rng, 0.3, 2))
        yield truth[at] + between(rng, 0.02, 0.5) * left


def examples(number):
    """Features and the gain in dB, for each result of one recording and for its transpose."""
    rng = np.random.default_rng(number)
    counts, truth, noise = recording(number, rng)
    at = int(rng.integers(len(counts)))
    for result in results(counts, truth, at, noise, rng):
        gain = 10 * np.log10(np.mean((counts[at] - truth[at]) ** 2) / np.mean((result - truth[at]) ** 2))
        for found in (measure_residual(counts[at], result), measure_residual(counts[at].T, result.T)):
            if found.tiles and np.isfinite(gain):
                yield np.append(found.features, gain).astype(np.float32)


def fit(table, steps=20_000):
    """The layers' tables. Beside harm the network learns the gain itself, which steadies it."""
    torch.manual_seed(0)
    features, gains = table[:, :-1], table[:, -1]
    mean, deviation = features.mean(axis=0), features.std(axis=0) + 1e-3
    inputs = torch.from_numpy((features - mean) / deviation)
    harm, gains = torch.from_numpy(special.expit(-(gains + 0.5) / 0.15)), torch.from_numpy(np.arcsinh(gains))
    sizes = features.shape[1], *WIDTHS, 2
    layers = [torch.nn.Linear(*pair) for pair in pairwise(sizes)]
    network = torch.nn.Sequential(layers[0], torch.nn.SiLU(), layers[1], torch.nn.SiLU(), layers[2])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        batch = torch.randint(len(inputs), (256,))
        out = network(inputs[batch] + 0.05 * torch.randn(256, sizes[0]))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(out[:, 0], harm[batch])
        optimiser.zero_grad()
        (loss + torch.nn.functional.smooth_l1_loss(out[:, 1], gains[batch], beta=0.2)).backward()
        optimiser.step()
        schedule.step()
    weights, biases = ([getattr(layer, part).detach().numpy() for layer in layers] for part in ("weight", "bias"))
    weights[0], biases[0] = weights[0] / deviation, biases[0] - weights[0] @ (mean / deviation)
    weights[-1], biases[-1] = weights[-1][:1], biases[-1][:1]
    return [np.column_stack(layer) for layer in zip(weights, biases, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--recordings", type=int, default=6000)
    options = parser.parse_args()
    np.savez(options.output, *fit(np.stack([row for number in range(options.recordings) for row in examples(number)])))


if __name__ == "__main__":
    main()
