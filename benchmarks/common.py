"""What the benchmarks share. Real data is found through FMDSCALE_DATA."""

import os
import statistics
import time
from pathlib import Path

import numpy as np


def data(*parts):
    return Path(os.environ["FMDSCALE_DATA"], *parts)


def seconds(function, repeats=5, clock=time.perf_counter):
    """The median, after one call that loads and compiles."""
    function()
    times = []
    for _ in range(repeats):
        start = clock()
        function()
        times.append(clock() - start)
    return statistics.median(times)


def psnr(image, reference, peak=255):
    return 10 * np.log10(peak**2 / np.mean((np.asarray(image, float) - reference) ** 2))


def show(title, rows):
    """As a Markdown table."""
    print(f"\n{title}\n")
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(
            "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
            flush=True,
        )
