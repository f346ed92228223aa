"""How long commands take to start, against the imports that they cannot do without.

python -m benchmarks.startup
"""

import subprocess
import sys
import tempfile
from functools import partial

import tifffile

import fmdscale as fs
from benchmarks.common import seconds, show

COMMANDS = {
    "import dask.array, xarray, zarr, numba": ["-c", "import dask.array, xarray, zarr, numba"],
    "fmdscale --help": ["-m", "fmdscale", "--help"],
    "fmdscale denoise, one 512x512 TIFF": ["-m", "fmdscale", "denoise", "one.tif", "out.tif", "--overwrite"],
    "fmdscale demo": ["-m", "fmdscale", "demo"],
}

with tempfile.TemporaryDirectory() as folder:
    tifffile.imwrite(f"{folder}/one.tif", fs.simulate("mitochondria", captures=1, shape=(512, 512)).raw.squeeze())
    run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    times = {name: seconds(partial(run, [sys.executable, *command])) for name, command in COMMANDS.items()}
imports = next(iter(times.values()))
show("Start-up", [{"": name, "s": taken, "over the imports": taken / imports} for name, taken in times.items()])
