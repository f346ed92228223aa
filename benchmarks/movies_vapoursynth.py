"""Runs V-BM3D (radius 3, step 4, both stages) on one thread, in an environment of its own. `movies.py` calls it.

    python movies_vapoursynth.py NOISY.npy CLEAN.npy SIGMA

Prints its CPU seconds.
"""

import sys
import time

import numpy as np
import vapoursynth as vs

core = vs.core
core.num_threads = 1
movie, sigma = np.load(sys.argv[1]), float(sys.argv[3])


def fill(n, f):
    frame = f.copy()
    np.asarray(frame[0])[:] = movie[n] / 255
    return frame


blank = core.std.BlankClip(width=movie.shape[2], height=movie.shape[1], format=vs.GRAYS, length=len(movie))
clip, settings = blank.std.ModifyFrame(blank, fill), {"sigma": sigma, "block_step": 4, "radius": 3}
clip = core.bm3dcpu.BM3Dv2(clip, ref=core.bm3dcpu.BM3Dv2(clip, **settings), **settings)
start = time.process_time()
clean = [np.asarray(clip.get_frame(n)[0]) * 255 for n in range(len(movie))]  # `frames()` hangs on one thread
print(time.process_time() - start)
np.save(sys.argv[2], clean)
