"""Memory, reading and throughput of `fmdscale denoise` on a long movie and a deep z-stack. Needs Linux.

python -m benchmarks.long_stacks [--method bm4d] [--captures 10000] [--planes 200]

The bare kernel is the method on frames that are in memory, with the noise model given, on the same cores.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import fmdscale as fs
from benchmarks.archives import peak_memory, start
from benchmarks.common import seconds, show

CAMERA = {"gain": 2, "read_noise": 3, "offset": 100, "dtype": "uint16", "photons": 10}
NOISE = 2.0, -191.0
DISTINCT = 70  # frames, which is more than any frame has neighbours


def stack(dim, length, side):
    """A moving scene of 256x256, mirrored to fill the frame, and played forwards and backwards."""
    few = fs.simulate("organelles", captures=DISTINCT, shape=(256, 256), **CAMERA).raw.values.squeeze()
    order = abs((np.arange(length) + DISTINCT - 1) % (2 * DISTINCT - 2) - DISTINCT + 1)
    order = da.from_array(order, chunks=max(2**24 // side**2, 1))
    frames = order.map_blocks(
        lambda some: np.pad(few[some], [(0, 0), *[(0, side - 256)] * 2], "symmetric"),
        new_axis=(1, 2),
        chunks=(*order.chunks, side, side),
        dtype=few.dtype,
    )
    return xr.DataArray(frames, dims=(dim, "y", "x"), name="raw")


def measure(method, dim, length, side):
    frames = stack(dim, length, side)
    some = frames[: 2**25 // side**2].compute()
    bare = len(some) / seconds(lambda: fs.denoise(some, method, noise=NOISE), 2)
    with tempfile.TemporaryDirectory() as folder:
        fs.save(frames[:2], small := Path(folder, "small.zarr"))
        fs.save(frames, source := Path(folder, "raw.zarr"))
        reads = []
        for archive in (small, source):  # the first shows what Python reads to start
            began = time.perf_counter()
            status, errors = (process := start("denoise", archive, f"{archive}.zarr", "--method", method)).communicate()
            if process.returncode:
                raise SystemExit(errors)
            reads.append(int(re.search(r"rchar: (\d+)", status)[1]))
        rate = length / (time.perf_counter() - began)
        size = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    return {
        "stack": f"{length:,} of {side}x{side} along {dim}",
        "peak GB": peak_memory(status),
        "read, over the source": (reads[1] - reads[0]) / size + 2 / length,
        "frames/s": rate,
        "of the bare kernel's": f"{rate / bare:.0%}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", default="fmdnet")
    parser.add_argument("--captures", type=int, default=10_000)
    parser.add_argument("--planes", type=int, default=200)
    options = parser.parse_args()
    cases = [("capture", options.captures, 512), ("z", options.planes, 2048)]
    show(options.method, [measure(options.method, *case) for case in cases if case[1]])
