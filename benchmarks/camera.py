"""What a camera's maps gain and cost.

    python -m benchmarks.camera [PART ...] [--methods bm3d bm4d fmdnet] [--darks 10000]

The parts are defects, sound, scenes, storm, time and memory. storm and time need FMDSCALE_DATA.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage
from scipy.spatial import KDTree

import fmdscale as fs
from benchmarks.common import data, seconds, show
from fmdscale.kernels.simulation.recording import Recording

SHAPE, FRAMES = (128, 128), 24
GAIN, OFFSET = 2.0, 100.0
IDEAL = {"hot": 0, "noisy": 0, "dead": 0, "pattern": 0}


def record(camera, photons, seed):
    """Cameras that are given one seed catch the same photons, so their scores differ by little that is chance."""
    rng = np.random.default_rng(seed)
    light, read = rng.poisson(photons), rng.standard_normal(photons.shape)
    counts = camera.offset.values + camera.gain.values * light + np.sqrt(camera.variance.values) * read
    return counts.round().clip(0).astype(np.uint16)


def calibrate(camera, darks, flats, levels=(200, 1000, 4000)):
    shape = camera.offset.shape
    lit = [record(camera, np.full((flats, *shape), level), level) for level in levels] if flats else None
    return fs.calibrate_camera(record(camera, np.zeros((darks, *shape)), 1), lit)


def scenes():
    """Spots of 60 photons that last one frame on a background of 3, and drifting cells at 5 and at 300 photons."""
    rng, grid = np.random.default_rng(0), np.mgrid[10:120:18, 10:120:18].reshape(2, -1).T
    places = [grid[t % 2 :: 2] + rng.uniform(-3, 3, grid[t % 2 :: 2].shape) for t in range(FRAMES)]
    profiles = [np.exp(-0.5 * ((np.arange(128) - frame.T[..., None]) / 1.3) ** 2) for frame in places]
    spots = 3 + 60 / (2 * np.pi * 1.3**2) * np.stack([rows.T @ columns for rows, columns in profiles])
    cells = Recording("mitochondria", SHAPE, seed=901, background=0.1, drift=(0.2, 0.1)).movie(FRAMES, mean=5.0)
    return {"spots": (spots, places), "cells": (cells, None), "bright cells": (60 * cells, None)}


def snr(counts, photons):
    return 10 * np.log10(np.mean(photons**2) / np.mean(((counts - OFFSET) / GAIN - photons) ** 2))


def recall(counts, places):
    """The share of spots found by the best of three filters, at a threshold that passes one false spot a frame."""
    shares = []
    for sigma in (0, 0.7, 1.3):
        hits, false = [], []
        for frame, true in zip(ndimage.gaussian_filter(counts, (0, sigma, sigma)), places, strict=True):
            peaks = np.argwhere((frame == ndimage.maximum_filter(frame, 5))[4:-4, 4:-4]) + 4
            (distance, nearest), heights = KDTree(true).query(peaks), frame[tuple(peaks.T)]
            hits += [heights[(nearest == i) & (distance < 2.5)].max(initial=-np.inf) for i in range(len(true))]
            false += list(heights[distance >= 2.5])
        shares.append(np.mean(hits > np.sort(false)[-len(places)]))
    return max(shares)


def defects(options):
    ideal, camera, rows = fs.simulate_camera(SHAPE, **IDEAL), fs.simulate_camera(SHAPE), []
    darks_only, with_flats = calibrate(camera, 200, 0), calibrate(camera, 200, 30)
    setups = {"ideal": (ideal, None), "no maps": (camera, None), "darks": (camera, darks_only)}
    for method in options.methods:
        for name, (photons, places) in scenes().items():
            rows.append({"method": method, "scene": name})
            for setup, (sensor, maps) in (setups | {"darks and flats": (camera, with_flats)}).items():
                result = fs.denoise(record(sensor, photons, 2), method, camera=maps)
                rows[-1][setup] = f"{snr(result, photons):.2f}" + (f" ({recall(result, places):.2f})" if places else "")
    show("SNR in dB (and spots found) with 0.1% hot, 0.3% noisy and 0.01% dead pixels, and 200 darks", rows)


def sound(options):
    camera, rows = fs.simulate_camera(SHAPE, **IDEAL), []
    maps = calibrate(camera, 50, 5, levels=(50, 200))
    for method in options.methods:
        rows.append({"method": method})
        for name, (photons, _) in scenes().items():
            raw = record(camera, photons, 2)
            without, with_maps = (snr(fs.denoise(raw, method, camera=given), photons) for given in (None, maps))
            rows[-1][name] = f"{without - with_maps:.3f}"
    show("dB lost by a sound camera with maps from 50 darks and 10 dim flats", rows)


def from_scenes(_):
    camera, rows = fs.simulate_camera((512, 512), seed=1), []
    hot, noisy = (camera.offset > OFFSET + 20).values, (camera.variance > 9 * 9).values
    is_sound = ~noisy & ~hot & (camera.gain > 1).values
    for photons in (10, 100, 1000):
        fields = fs.simulate(fovs=6, captures=1, shape=(512, 512), photons=photons, background=0.05, camera=camera).raw
        found = fs.calibrate_camera(images=fields)
        flagged = (found.hot | found.noisy).values
        columns = [np.median(maps.offset, axis=0) for maps in (found, camera)]
        rows.append(
            {
                "photons": photons,
                "hot found": f"{found.hot.values[hot].mean():.1%}",
                "noisy found": f"{flagged[noisy & ~hot].mean():.1%}",
                "sound taken": f"{flagged[is_sound].sum()} of {is_sound.sum():,}",
                "columns' correlation": float(np.corrcoef(*columns)[0, 1]),
            }
        )
    show("Defects found in 30 fields, with no darks", rows)


def storm(options):
    folder, rows = data("cameras", "storm"), []
    raw, maps = tifffile.imread(folder / "molecules.tif"), fs.open_camera(folder)
    noisiest = maps.variance.values >= np.sort(maps.variance.values, axis=None)[-200]
    light = ndimage.gaussian_filter(ndimage.median_filter(raw, (1, 3, 3)).astype(float), (0, 1.5, 1.5)).max(axis=0)
    background = light < np.percentile(light, 60)
    for method in options.methods:
        rows.append({"method": method})
        for name, given in (("no maps", None), ("maps", maps)):
            flicker = fs.denoise(raw, method, camera=given).std(axis=0)
            rows[-1][name] = float(flicker[noisiest & background].mean() / flicker[~noisiest & background].mean())
    show("Flicker of the 200 noisiest pixels over that of the rest, in the background of real frames", rows)


def timing(options):
    """The correction is timed alone, since it is smaller than the spread between two runs of a denoiser."""
    real = fs.open_camera(data("cameras", "storm")).pad(y=(0, 256), x=(0, 256), mode="wrap")
    cameras, rows = {"simulated maps": fs.simulate_camera((512, 512)), "real maps": real}, []
    photons = Recording("filaments", (512, 512), photons=30).movie(32)
    raws = {name: record(maps, photons, 0) for name, maps in cameras.items()}
    correcting = {
        name: seconds(partial(fs.correct_camera, raws[name], maps), clock=time.process_time)
        for name, maps in cameras.items()
    }
    for method in options.methods:
        fs.denoise(raws["real maps"][:4, :64, :64], method)  # loads its kernels
        start = time.process_time()
        fs.denoise(raws["real maps"], method)
        spent = time.process_time() - start
        rows.append(
            {"method": method, "CPU s": spent} | {name: f"{own / spent:.1%}" for name, own in correcting.items()}
        )
    show("Time for 32 frames of 512x512, and what the maps add to it", rows)


def memory(options):
    """The folder holds links to one file of 20 darks, so that it takes no room."""
    with tempfile.TemporaryDirectory() as name:
        (darks := Path(name, "darks")).mkdir()
        camera = fs.simulate_camera((2048, 2048))
        with tifffile.TiffWriter(Path(name, "20.tif")) as tiff:
            for seed in range(20):
                tiff.write(record(camera, np.zeros((2048, 2048)), seed), contiguous=True)
        for i in range(options.darks // 20):
            (darks / f"dark_{i}.tif").hardlink_to(Path(name, "20.tif"))
        script = (
            "import sys, time; from fmdscale.cli import main; main(sys.argv[1:]); "
            "print(time.process_time(), *(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
        )
        command = [sys.executable, "-c", script, "camera", darks, "-o", Path(name, "camera.tif")]
        cpu, peak = map(float, subprocess.check_output(command, text=True).split()[-2:])
    show(
        "`fmdscale camera` on darks of 2048x2048", [{"darks": options.darks, "CPU s": cpu, "peak MB": peak * 1.024e-3}]
    )


PARTS = {"defects": defects, "sound": sound, "scenes": from_scenes, "storm": storm, "time": timing, "memory": memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--methods", nargs="+", default=["bm3d", "bm4d", "fmdnet"])
    parser.add_argument("--darks", type=int, default=10_000)
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)
