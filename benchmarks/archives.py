"""Archives for the benchmarks, made quickly by repeating a few simulated stacks, and commands to run on them."""

import re
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

import fmdscale as fs
from fmdscale.io.lazy import lazy_images
from fmdscale.lineage import Lineage, digest, mix
from fmdscale.schema import FOV_DIMS, block_shape

METHOD = ("--method", "bm3d")  # takes each frame alone, so the figures show the cost of storage and scheduling
NOISE = (3.0, -11.0)  # of `simulate` with its defaults
_LARGEST_SIDE, _MOST_CAPTURES = 512, 50  # beyond these, frames are tiled and captures repeat

# The kernel's own record: a child's `ru_maxrss` starts from its parent's.
_REPORTING_MEMORY = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), open("/proc/self/io").read()))
from fmdscale.cli import main
main(sys.argv[1:])
"""


@cache
def simulated(captures: int, side: int) -> np.ndarray:
    """Three stacks, as ``(stack, capture, y, x)``."""
    shape = (min(side, _LARGEST_SIDE),) * 2
    raw = fs.simulate(["filaments", "mitochondria", "nuclei"], captures=min(captures, _MOST_CAPTURES), shape=shape).raw
    return raw.values[0, :, 0]


def _frames(stack: np.ndarray, span: slice, side: int) -> np.ndarray:
    frames = stack.take(range(span.start, span.stop), axis=0, mode="wrap")
    return np.pad(frames, [(0, 0), *[(0, side - frames.shape[-1])] * 2], mode="symmetric")


def make_archive(path: Path | str, stacks: int, captures: int, side: int) -> Path | str:
    few, grid = simulated(captures, side), (1, 1, stacks)
    ids = mix(np.arange(stacks, dtype=np.uint64).reshape(grid), digest([captures, side]))
    lineage = Lineage(xr.Variable(FOV_DIMS, ids), xr.Variable(FOV_DIMS, np.full(grid, captures)), "repeated")
    sizes = dict(zip((*FOV_DIMS, "capture", "y", "x"), (*grid, captures, side, side), strict=True))

    def describe(stack: tuple[int, ...], region: dict[str, slice]) -> partial:
        return partial(_frames, few[stack[2] % len(few)], region["capture"], side)

    raw = lazy_images(sizes, block_shape(sizes), few.dtype, lineage, describe)
    labels = {"modality": ["Simulated"], "sample": ["cells"], "fov": np.arange(1, stacks + 1)}
    fs.save(xr.Dataset({"raw": raw}, labels), path)
    return path


def peak_memory(status: str) -> float:
    """In GB, from the text of a process's ``/proc/PID/status``."""
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9


class Cost(NamedTuple):
    seconds: float  # from the process's start to its end
    gigabytes: float


def start(*arguments: object) -> subprocess.Popen[str]:
    """An fmdscale command in a process of its own."""
    command = [sys.executable, "-c", _REPORTING_MEMORY, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run(*arguments: object) -> Cost:
    began = time.perf_counter()
    status, errors = (process := start(*arguments)).communicate()
    if process.returncode:
        raise SystemExit(errors)
    return Cost(time.perf_counter() - began, peak_memory(status))
