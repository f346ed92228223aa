"""Our denoisers beside their peers: white Gaussian noise, 512x512 images, CPU time on one thread.

    python -m benchmarks.peers VAPOURSYNTH_PYTHON [--skip-reference]

This environment needs the `bm3d` package. VAPOURSYNTH_PYTHON is a Python 3.12 with numpy,
vapoursynth==77, vapoursynth-bm3dcpu and vapoursynth-nlm-ispc. BM3D was tuned on `cell` and the FMD images.
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import dask
import numpy as np
import tifffile
from skimage import color, data

import fmdscale as fs
from benchmarks import common
from benchmarks.common import psnr, show

IMAGES = {
    "camera": data.camera(),
    "astronaut": 255 * color.rgb2gray(data.astronaut()),
    "brick": data.brick(),
    "cell": data.cell()[:512, :512],
}
TIMED = tuple(IMAGES)
IMAGES |= {  # means of 50 captures
    f"FMD {name}": tifffile.imread(common.data("fmd-pairs", "gt", f"{name}.tif")).squeeze()
    for name in ("BPAE_G", "BPAE_R", "fish", "mice")
}
RNG = np.random.default_rng(0)
CASES = [
    (name, sigma, IMAGES[name] * 1.0, IMAGES[name] + RNG.normal(0, sigma, (512, 512)))
    for name, sigma in product(IMAGES, (10, 25, 50))
]
AT_25 = [case for case in CASES if case[0] in TIMED and case[1] == 25]


def measure(denoise, cases):
    times, scores = [], []
    for _, sigma, clean, noisy in cases:
        start = time.process_time()
        denoised = denoise(noisy, sigma)
        times.append(time.process_time() - start)
        scores.append(psnr(denoised, clean))
    return {"seconds": times, "psnr": scores}


def ours(method, cases, **options):
    def denoise(noisy, sigma):
        return fs.denoise(noisy, method, noise=(0, sigma**2), **options)

    denoise(cases[0][3], 25)
    return measure(denoise, cases)


def vapoursynth(name, settings, cases):
    with tempfile.TemporaryDirectory() as folder:
        arrays = {f"{kind}{i}": case[at] for i, case in enumerate(cases) for kind, at in (("clean", 2), ("noisy", 3))}
        np.savez(images := f"{folder}/images.npz", **arrays)
        job = json.dumps(
            {"images": images, "filter": name, "settings": settings, "sigmas": [case[1] for case in cases]}
        )
        command = [sys.argv[1], str(Path(__file__).with_name("vapoursynth_peer.py")), job]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def summary(result):
    return {"dB": f"{np.mean(result['psnr']):.2f}", "ms": 1e3 * np.median(result["seconds"])}


def against_reference():
    import bm3d

    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    theirs, default = measure(lambda noisy, sigma: bm3d.bm3d(noisy, sigma, profile), CASES), ours("bm3d", CASES)
    gaps = np.subtract(default["psnr"], theirs["psnr"]).reshape(len(IMAGES), -1)
    rows = [
        {"image": name} | {f"sigma {s}": f"{gap:+.2f}" for s, gap in zip((10, 25, 50), row, strict=True)}
        for name, row in zip(IMAGES, gaps, strict=True)
    ]
    show(f"Our default BM3D less the bm3d package, in dB; {gaps.mean():+.2f} on average", rows)
    at_25 = {key: values[1::3][: len(TIMED)] for key, values in theirs.items()}
    results = {"bm3d package": at_25} | {
        m: ours(m, AT_25) for m in ("bm3d", "nlm", "purelet", "ksvd-dct", "ksvd-global", "ksvd", "epll", "wnnm")
    }
    rows = [
        {"method": name, **summary(result), "times faster": np.median(theirs["seconds"]) / np.median(result["seconds"])}
        for name, result in results.items()
    ]
    show("Every method at sigma 25, against the bm3d package's time", rows)


def against_bm3dcpu():
    shapes = [(8, 4), (8, 9), (6, 9), (6, 16), (4, 9), (4, 12), (4, 16), (3, 19)]
    settings = [
        {"step": step, "radius": radius, "stages": 2, "scale": scale}
        for (step, radius), scale in product(shapes, (1.3, 1.5, 1.7, 2.0))
    ]
    settings += [{"step": 4, "radius": 12, "stages": 1, "scale": scale} for scale in (1.3, 1.5)]
    theirs = list(zip(settings, vapoursynth("bm3d", settings, AT_25), strict=True))
    show("vapoursynth-bm3dcpu at sigma 25", [setting | summary(result) for setting, result in theirs])
    rows = []
    for profile in ("default", "fast"):
        own = ours("bm3d", AT_25 * 3, profile=profile)
        # Where no setting is as good, its best stands in.
        goal = min(np.mean(own["psnr"]), max(np.mean(result["psnr"]) for _, result in theirs))
        equal = min(
            (result for _, result in theirs if np.mean(result["psnr"]) >= goal),
            key=lambda result: np.median(result["seconds"]),
        )
        peer = {f"peer's {key}": value for key, value in summary(equal).items()}
        rows.append(
            {
                "profile": profile,
                **summary(own),
                **peer,
                "times faster": np.median(equal["seconds"]) / np.median(own["seconds"]),
            }
        )
    show("Against its fastest setting that is as good", rows)


def against_nlm_ispc():
    settings = [{"h": h} for h in (13, 15, 17, 19, 21, 24)]
    best = max(vapoursynth("nlm", settings, AT_25), key=lambda result: np.mean(result["psnr"]))
    show(
        "Non-local means at sigma 25",
        [{"": "ours", **summary(ours("nlm", AT_25 * 3))}, {"": "vapoursynth-nlm-ispc at its best h", **summary(best)}],
    )


if __name__ == "__main__":
    dask.config.set(num_workers=1)
    if "--skip-reference" not in sys.argv:
        against_reference()
    against_bm3dcpu()
    against_nlm_ispc()
