"""fmdnet on a 512x512 movie from memory to memory on a GPU, and how far that result is from the CPU's.

python benchmarks/gpu_movie.py
"""

import time

import numpy as np
from scipy import ndimage

import fmdscale as fs

FRAMES, SIDE = 2000, 512


def main():
    rng = np.random.default_rng(0)
    scene = np.exp(8 * ndimage.gaussian_filter(rng.standard_normal((SIDE, SIDE)), 3))
    movie = np.tile(100 + 2 * rng.poisson(2 * scene, (100, SIDE, SIDE)).astype(np.uint16), (FRAMES // 100, 1, 1))
    truth, noise = 100 + 4 * scene, (2, -200)
    for neighbours in (None, 0):
        cpu, gpu = (fs.denoise(movie[:40], noise=noise, neighbours=neighbours, device=name) for name in ("cpu", "cuda"))
        apart = 10 * np.log10(np.mean((gpu - truth) ** 2) / np.mean((cpu - truth) ** 2))
        fs.denoise(movie[:200], neighbours=neighbours)
        start = time.perf_counter()
        fs.denoise(movie, neighbours=neighbours)
        rate = FRAMES / (time.perf_counter() - start)
        print(f"neighbours={neighbours}: {rate:.0f} frames/s; the GPU's error is {apart:+.4f} dB from the CPU's")


if __name__ == "__main__":
    main()
