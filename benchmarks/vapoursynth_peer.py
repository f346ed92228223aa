"""Runs a VapourSynth plugin on one thread, in an environment of its own. `peers.py` calls it.

Reads a JSON job from its argument, and prints each setting's CPU seconds and PSNR on each image.
"""

import json
import sys
import time

import numpy as np
import vapoursynth as vs

core = vs.core
core.num_threads = 1
job = json.loads(sys.argv[1])
images = np.load(job["images"])


def clip_of(image):
    def fill(n, f):
        frame = f.copy()
        np.asarray(frame[0])[:] = image / 255
        return frame

    blank = core.std.BlankClip(width=image.shape[1], height=image.shape[0], format=vs.GRAYS, length=1)
    return blank.std.ModifyFrame(blank, fill)


def bm3d(clip, sigma, step, radius, stages, scale):
    options = {"sigma": scale * sigma, "block_step": step, "bm_range": radius}
    basic = core.bm3dcpu.BM3D(clip, **options)
    return core.bm3dcpu.BM3D(clip, ref=basic, **options) if stages == 2 else basic


def nlm(clip, sigma, h):
    return core.nlm_ispc.NLMeans(clip, d=0, a=10, s=3, h=h * sigma / 25)


results = []
for setting in job["settings"]:
    seconds, scores = [], []
    for i, sigma in enumerate(job["sigmas"]):
        clip = {"bm3d": bm3d, "nlm": nlm}[job["filter"]](clip_of(images[f"noisy{i}"]), sigma, **setting)
        start = time.process_time()
        denoised = np.asarray(clip.get_frame(0)[0]) * 255.0
        seconds.append(time.process_time() - start)
        scores.append(float(10 * np.log10(255**2 / np.mean((denoised - images[f"clean{i}"]) ** 2))))
    results.append({"seconds": seconds, "psnr": scores})
print(json.dumps(results))
