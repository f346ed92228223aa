"""Our measurements beside xarray's and scikit-image's, on one core, and how true the calibration is.

python -m benchmarks.measurements
"""

import dask
import numpy as np
import tifffile
from scipy import fft, ndimage
from skimage.metrics import structural_similarity
from skimage.registration import phase_cross_correlation

import fmdscale as fs
from benchmarks.common import data, seconds, show
from fmdscale.kernels.simulation.scenes import SCENES, draw_scene


def their_drift(frames):
    mean = frames.mean(axis=0)
    return -np.array([phase_cross_correlation(mean, f, upsample_factor=20, normalization=None)[0] for f in frames])


def speed():
    stack = fs.open_archive(data("fmd/Confocal_BPAE_B")).raw.sel(fov=1).squeeze(drop=True).compute()
    frames, mean, noise = stack.values, fs.ground_truth(stack).values, fs.estimate_noise(stack)

    def rolling():
        return stack.pad(capture=(0, 7), mode="wrap").rolling(capture=8).mean()[7:].values

    def their_ssim():
        return [
            structural_similarity(f, mean, data_range=255, gaussian_weights=True, use_sample_covariance=False)
            for f in frames
        ]

    pairs = {
        "average of 8 / xarray's rolling mean": (lambda: fs.average(frames, 8, "circular"), rolling),
        "ssim / scikit-image": (lambda: fs.ssim(frames, mean, data_range=255), their_ssim),
        "drift / scikit-image": (lambda: fs.drift(frames), lambda: their_drift(frames)),
        "calibration / denoising": (lambda: fs.estimate_noise(frames), lambda: fs.denoise(frames, "bm3d", noise=noise)),
    }
    rows = []
    for name, (ours, theirs) in pairs.items():
        times = [1e3 * seconds(function, 3) / len(frames) for function in (ours, theirs)]
        gap = "" if "calibration" in name else float(np.abs(ours() - np.array(theirs())).max())
        rows.append(
            {
                "": name,
                "first, ms": times[0],
                "second, ms": times[1],
                "ratio": times[1] / times[0],
                "largest difference": gap,
            }
        )
    show("For each frame of a real stack of 50", rows)


def drift_accuracy():
    rng, rows = np.random.default_rng(0), []
    for photons in (10, 100):
        errors = {"ours": [], "scikit-image": []}
        for kind in SCENES:
            shifts, spectrum = rng.uniform(-0.5, 0.5, (20, 2)), fft.fft2(draw_scene(kind, (544, 544), rng))
            scenes = [fft.ifft2(ndimage.fourier_shift(spectrum, shift)).real[16:-16, 16:-16] for shift in shifts]
            frames = rng.poisson(photons * np.maximum(scenes, 0) + 0.2).astype(np.float32)
            for name, found in zip(errors, (fs.drift(frames), their_drift(frames)), strict=True):
                errors[name].append(abs(found - shifts + shifts.mean(axis=0)).max())
        rows.append({"photons": photons} | {name: float(max(worst)) for name, worst in errors.items()})
    show("The largest error of drift in pixels, over five 512x512 scenes", rows)


def accuracy():
    rows = []
    for drift, correlation in ((0, 0), (0, 0.6), (0.7, 0), (0.7, 0.6)):
        row = {"drift a capture": drift, "correlation": correlation}
        for photons in (10, 100, 1000):
            camera = {"gain": 2, "read_noise": 3, "offset": 100, "dtype": "uint16", "correlation": correlation}
            archive = fs.simulate(
                SCENES, shape=(512, 512), captures=20, photons=photons, drift=drift, bleaching=0.01, seed=7, **camera
            )
            noise, levels = (
                fs.estimate_noise(archive.raw),
                archive.reference.compute().quantile([0.02, 0.5, 0.99], ["y", "x"]),
            )
            errors = (noise.a * levels + noise.b) / (archive.a * levels + archive.b) - 1
            row[f"{photons} photons"] = f"{float(abs(errors).max().compute()):.1%}"
        rows.append(row)
    show("The variance's largest error under `auto`, over five scenes and their intensities", rows)


def other_microscopes():
    rows = []
    for file in sorted(data("other-microscopes").iterdir()):
        frames = tifffile.imread(file)
        noise = fs.estimate_noise(frames)
        checks = {m: fs.check_denoised(frames, fs.denoise(frames, m, noise=noise), noise) for m in ("bm3d", "fmdnet")}
        shifts = {f"mean's shift, {m}": f"{float(abs(found.mean_shift).max()):.4%}" for m, found in checks.items()}
        rows.append(
            {"file": file.stem, "estimator": noise.estimator.item(), "a": float(noise.a), "b": float(noise.b), **shifts}
        )
    show("Other microscopes", rows)


with dask.config.set(num_workers=1):
    speed()
drift_accuracy()
accuracy()
other_microscopes()
