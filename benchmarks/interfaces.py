"""Each interface beside its floor, the bare kernel plus bare I/O on all cores, on inputs of many shapes.

    python -m benchmarks.interfaces [denoise|operations|start] [CASE ...]

Commands run in this process, so that their start-up, which `start` times, does not hide the rest.
"""

import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
import xarray as xr
from dask.system import CPU_COUNT
from distributed import Client

import fmdscale as fs
from benchmarks.common import seconds, show
from fmdscale.cli import main
from fmdscale.kernels import averaging, clipping, metrics, registration, vst
from fmdscale.kernels.denoisers.bm3d import Bm3d
from fmdscale.kernels.noise_model import WHITE, NoiseModel
from fmdscale.schema import block_shape
from tests.services import Cluster

CASES = {
    "one 64x64": {"capture": 1, "y": 64, "x": 64},
    "one 1001x777": {"capture": 1, "y": 1001, "x": 777},
    "one 2048x2048": {"capture": 1, "y": 2048, "x": 2048},
    "8 of 2048x2048": {"capture": 8, "y": 2048, "x": 2048},
    "4 stacks of 50 512x512": {"fov": 4, "capture": 50, "y": 512, "x": 512},
    "5,000 of 64x64": {"capture": 5000, "y": 64, "x": 64},
    "z-stack of 100 400x300": {"z": 100, "y": 400, "x": 300},
    "2,000 files of 128x128": {"capture": 2000, "y": 128, "x": 128},
}
NOISE = NoiseModel(2.0, -191.0, 100.0)
POOL = ThreadPoolExecutor(CPU_COUNT)


@cache
def images(case):
    sizes = CASES[case]
    camera = {"gain": 2, "read_noise": 3, "offset": 100, "dtype": "uint16", "photons": 80, "seed": 11}
    few = fs.simulate(
        "mitochondria", captures=min(10, np.prod(list(sizes.values())[:-2])), shape=(sizes["y"], sizes["x"]), **camera
    )
    return xr.DataArray(np.resize(few.raw.values, tuple(sizes.values())), dims=list(sizes), name="raw")


def frames_of(array):
    return array.values.reshape(-1, *array.shape[-2:])


def on_all_cores(kernel, frames):
    """A lone frame counts as shared perfectly."""
    runs = np.array_split(frames, min(len(frames), CPU_COUNT))
    return (
        seconds(lambda: list(POOL.map(lambda run: [kernel(frame) for frame in run], runs)), 2) * len(runs) / CPU_COUNT
    )


def bare_bm3d(frame):
    tile = (
        np.pad(frame, [(0, -size % 16) for size in frame.shape], "symmetric")
        if any(size % 16 for size in frame.shape)
        else frame
    )
    return vst.inverse_anscombe(Bm3d().denoise(vst.anscombe(tile, NOISE), WHITE), NOISE)


def bare_io(array, folder, as_files):
    """Decoding each frame, and encoding and writing one as floats."""
    packed = imagecodecs.blosc_encode(frames_of(array)[0], 1, compressor="zstd", shuffle=1, numthreads=1)
    result, names = bare_bm3d(frames_of(array)[0]), iter(range(10**9))

    with open(folder / "bare", "wb") as file:

        def one(frame):
            if as_files:
                tifffile.imread(folder / "files/t0.tif")
                return tifffile.imwrite(folder / f"bare{next(names)}.tif", result)
            imagecodecs.blosc_decode(packed, numthreads=1)
            return file.write(imagecodecs.blosc_encode(result, 1, compressor="lz4", shuffle=1, numthreads=1))

        return on_all_cores(one, frames_of(array))


def writing(action, target):
    """The better of two runs, without clearing the target."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):
            action()
        times.append(time.perf_counter() - start)
        shutil.rmtree(target)
    return min(times)


def against(time_taken, floor):
    return f"{time_taken:.2f} s, {time_taken / floor:.2f}x"


def denoise_row(case, folder, address):
    array, as_files = images(case), "files" in case
    source, target = (folder / "files", folder / "clean") if as_files else (folder / "raw.zarr", folder / "clean.zarr")
    if as_files:
        source.mkdir()
        for i, frame in enumerate(frames_of(array)):
            tifffile.imwrite(source / f"t{i}.tif", frame)
    else:
        fs.save(array, source)
    kernel = on_all_cores(bare_bm3d, frames_of(array))
    floor, command = kernel + bare_io(array, folder, as_files), ["denoise", str(source), str(target)]

    def lazy():
        fs.save(fs.denoise(fs.open_archive(source).raw), target)

    row = {
        "input": case,
        "kernel, s": kernel,
        "with I/O, s": floor,
        "numpy": against(seconds(lambda: fs.denoise(array), 2), kernel),
    }
    row |= {
        "lazy": against(writing(lazy, target), floor),
        "command": against(writing(lambda: main(command), target), floor),
    }
    with Client(address):
        return row | {"cluster": against(writing(lazy, target), floor)}


def denoise(cases):
    rows = []
    with tempfile.TemporaryDirectory() as home, Cluster(home) as cluster:
        for _ in range(CPU_COUNT):
            cluster.add_worker()
        for case in cases:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(denoise_row(case, Path(folder), cluster.address))
    show(f"Denoising with calibration, on {CPU_COUNT} cores; the cluster has a one-thread worker for each", rows)


def operations(cases):
    rows = []
    for case in cases:
        array = images(case).astype(np.float32)
        frames, first = frames_of(array), array[(0,) * (array.ndim - 2)]
        template, reference = registration.make_template(frames[:4]), first.values
        pairs = {
            "anscombe": (lambda x: fs.anscombe(x, NOISE[:2]), lambda f: vst.anscombe(f, NOISE)),
            "psnr": (lambda x, r=first: fs.psnr(x, r, data_range=255), lambda f, r=reference: metrics.psnr(f, r, 255)),
            "ssim": (lambda x, r=first: fs.ssim(x, r, data_range=255), lambda f, r=reference: metrics.ssim(f, r, 255)),
            "clipping": (fs.clipping, clipping.clipped_share),
            "drift": (fs.drift, lambda f, t=template: registration.find_shift(f, t)),
            "average": (lambda x: fs.average(x, 4), lambda f, s=frames[:4]: averaging.mean_frame(s)),
        }
        row = {"input": case}
        for name, (function, kernel) in pairs.items():
            row[name] = ""
            if name not in ("drift", "average") or array.sizes.get("capture", 1) > 4:
                slower = max(
                    seconds(lambda x=x, f=function: f(x).compute(), 1)
                    for x in (array, array.chunk(block_shape(array.sizes)))
                )
                row[name] = against(slower, on_all_cores(kernel, frames))
        rows.append(row)
    show("The slower of numpy and lazy input", rows)


def start(cases):
    with tempfile.TemporaryDirectory() as folder:
        tifffile.imwrite(f"{folder}/one.tif", frames_of(images("4 stacks of 50 512x512"))[0])
        commands = {
            "import dask.array, xarray, zarr, numba": ["-c", "import dask.array, xarray, zarr, numba"],
            "fmdscale --help": ["-m", "fmdscale", "--help"],
            "fmdscale denoise, one 512x512 TIFF": ["-m", "fmdscale", "denoise", "one.tif", "out.tif", "--overwrite"],
        }
        times = {
            name: seconds(
                lambda c=command: subprocess.run([sys.executable, *c], cwd=folder, check=True, capture_output=True)
            )
            for name, command in commands.items()
        }
    show(
        "Start-up",
        [
            {"": name, "s": value, "over the imports": value / next(iter(times.values()))}
            for name, value in times.items()
        ],
    )


if __name__ == "__main__":
    chosen = [case for case in CASES if any(word in case for word in sys.argv[2:] or [""])]
    for part in sys.argv[1:2] or ["denoise", "operations", "start"]:
        {"denoise": denoise, "operations": operations, "start": start}[part](chosen)
