"""What `train` gains on moving scenes of a kind that the bundled weights never saw.

python -m benchmarks.fine_tuning [--minutes 10] [--scenes muscle rings]

It trains on one movie, with no truth, and scores both weights on another movie of the same kind.
"""

import argparse
import tempfile

import numpy as np
from scipy import ndimage

import fmdscale as fs
from benchmarks.common import show
from benchmarks.movies_cases import CAMERA

PHOTONS = 2


def _field(rng, side, scale):
    values = ndimage.gaussian_filter(rng.standard_normal((side, side)), scale, mode="wrap")
    return values / values.std()


def muscle(rng, frames, side):
    """Curved stripes that contract and relax, as the sarcomeres of a beating heart cell do."""
    y, x = np.mgrid[:side, :side]
    bend, pull, fibres = 4 * _field(rng, side, 30), 3 * _field(rng, side, 40), _field(rng, side, (2, 25)).clip(-1, 1)
    beat = np.sin(np.arange(frames) * 2 * np.pi / 17)[:, None, None]
    return 0.2 + (1.2 + fibres) * np.cos(np.pi * (x + 0.3 * y + bend + beat * pull) / 6) ** 4


def rings(rng, frames, side):
    """Hollow vesicles of one size that diffuse."""
    places = rng.uniform(0, side, (side**2 // 300, 2)) + np.cumsum(rng.normal(0, 0.8, (frames, side**2 // 300, 2)), 0)
    movie, (y, x) = np.full((frames, side + 16, side + 16), 0.15), np.mgrid[-8:9, -8:9]
    for frame, centres in zip(movie, places % side, strict=True):
        for (top, left), (down, across) in zip(centres.astype(int), centres % 1, strict=True):
            frame[top : top + 17, left : left + 17] += np.exp(-((np.hypot(y - down, x - across) - 3.5) ** 2) / 1.5)
    return movie[:, 8:-8, 8:-8]


SCENES = {"muscle": muscle, "rings": rings}


def record(scene, seed, frames, side):
    """Counts, and their expected value."""
    photons = SCENES[scene](rng := np.random.default_rng(seed), frames, side)
    photons *= PHOTONS / photons.mean()
    return np.stack([CAMERA.capture(frame, rng) for frame in photons]), CAMERA.expected(photons)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    options, rows = parser.parse_args(), []
    for scene in options.scenes:
        counts, truth = record(scene, 1, 64, 128)
        with tempfile.TemporaryDirectory() as run:
            log = fs.train(record(scene, 0, 120, 256)[0], run, minutes=options.minutes, steps=options.steps)
            before, after = (
                fs.psnr(fs.denoise(counts, weights=weights), truth, data_range=np.ptp(truth)).mean()
                for weights in (None, f"{run}/best.safetensors")
            )
        validated = log.psnr.max() - log.psnr[0]
        rows.append({"scene": scene, "steps": log.step.max(), "validation's gain": validated, "gain": after - before})
    show("Fine-tuned against bundled weights, in dB", rows)


if __name__ == "__main__":
    main()
