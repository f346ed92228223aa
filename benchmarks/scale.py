"""Throughput and memory at the size of real archives, with BM3D. Needs Linux.

    python -m benchmarks.scale archive --stacks 24 240

Each subcommand prints its figures. Files go to the temporary folder (TMPDIR), and are deleted.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import imagecodecs
import numpy as np
import xarray as xr
from cyclopts import App, Parameter
from dask.system import CPU_COUNT
from distributed import Client

import fmdscale as fs
from benchmarks.archives import METHOD, NOISE, Cost, make_archive, peak_memory, run, simulated
from tests.services import Cluster

app = App(help=__doc__, help_format="plaintext", default_parameter=Parameter(negative=(), consume_multiple=True))

_GIVEN_NOISE = f"--noise={NOISE[0]},{NOISE[1]}"


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fmdscale-") as folder:
        yield Path(folder)


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _denoised(archive: Path) -> xr.DataArray:
    return fs.denoise(fs.open_archive(archive).raw, "bm3d")


def _denoise(archive: Path, *flags: object) -> Cost:
    cost = run("denoise", archive, result := archive.with_name("result.zarr"), *METHOD, *flags)
    shutil.rmtree(result)
    return cost


def _denoise_new(stacks: int, captures: int, side: int, *flags: object) -> Cost:
    with _scratch() as folder:
        return _denoise(make_archive(folder / "raw.zarr", stacks, captures, side), *flags)


def _warm_up(*flags: object) -> None:
    """Compiles the kernels, and on a cluster loads them in each worker."""
    _denoise_new(8, 8, 256, *flags)


@contextmanager
def _cluster(workers: int) -> Iterator[Cluster]:
    with _scratch() as folder, Cluster(folder) as cluster:
        for _ in range(workers):
            cluster.add_worker()
        with Client(cluster.address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
        _warm_up("--scheduler", cluster.address)
        yield cluster


def _hand_written_rate(frames: int, side: int) -> float:
    """Frames a second of what one would write without fmdscale. It is given the noise model, and a frame per core."""
    import bm3d

    a, b = NOISE

    def denoise(frame: np.ndarray) -> np.ndarray:
        stabilised = 2 / a * np.sqrt(np.maximum(a * frame + 3 / 8 * a**2 + b, 0))
        return (a * (bm3d.bm3d(stabilised, 1.0) ** 2 / 4 - 1 / 8) - b / a).astype(np.float32)

    # Processes, since the package is not documented as safe on threads.
    with _scratch() as folder, _cluster(CPU_COUNT) as cluster:
        raw = xr.open_zarr(make_archive(folder / "raw.zarr", frames, 1, side)).raw
        cores = {"input_core_dims": [["y", "x"]], "output_core_dims": [["y", "x"]]}
        clean = xr.apply_ufunc(denoise, raw, **cores, vectorize=True, dask="parallelized", output_dtypes=[np.float32])
        with Client(cluster.address) as client:
            client.run(denoise, np.full((32, 32), 50.0))
            return frames / _seconds(lambda: clean.drop_encoding().to_zarr(folder / "clean.zarr", consolidated=False))


@app.command
def archive(stacks: tuple[int, ...] = (24, 240), captures: int = 50, side: int = 512, peer_frames: int = 4) -> None:
    """`fmdscale denoise --method bm3d` on all cores, against `apply_ufunc` around the bm3d package."""
    _warm_up()
    peer = _hand_written_rate(peer_frames, side) if peer_frames else np.nan
    print(f"hand-written pipeline, {peer_frames} frames on {CPU_COUNT} cores: {peer:.3g} frames/s")
    costs = []
    for count in stacks:
        costs.append(cost := _denoise_new(count, captures, side))
        rate = count * captures / cost.seconds
        print(
            f"{count} stacks of {captures}x{side}x{side}: {cost.seconds:.1f} s, {rate:.1f} frames/s, "
            f"{rate / peer:.0f}x that pipeline; peak {cost.gigabytes:.2f} GB for {CPU_COUNT} threads"
        )
    print(f"peak memory, last over first: {costs[-1].gigabytes / costs[0].gigabytes:.2f}")


@app.command
def workers(stacks: int = 24, captures: int = 50, side: int = 512) -> None:
    """One worker of one thread against two, from opening the archive to the finished result."""
    seconds = {}
    with _scratch() as folder:
        source = make_archive(folder / "raw.zarr", stacks, captures, side)
        for count in (1, 2):
            with _cluster(count) as cluster, Client(cluster.address):
                seconds[count] = _seconds(lambda: fs.save(_denoised(source), folder / "a.zarr"))
                peak = max(peak_memory(Path(f"/proc/{p.pid}/status").read_text()) for p in cluster.processes[1:])
            shutil.rmtree(folder / "a.zarr")
            print(f"{count} worker(s): {stacks * captures / seconds[count]:.1f} frames/s; peak {peak:.2f} GB each")
    print(f"two over one: {seconds[1] / seconds[2]:.2f}x")


@app.command
def movie(captures: int = 10_000, side: int = 512) -> None:
    """Peak memory for one long stack."""
    cost = _denoise_new(1, captures, side)
    print(f"{captures}x{side}x{side}: {cost.seconds:.1f} s; peak {cost.gigabytes:.2f} GB for {CPU_COUNT} threads")


@app.command
def frame(side: int = 16_384, quick: bool = False) -> None:
    """Peak memory for one large frame. With --quick, the noise is given and the profile is the fast one."""
    cost = _denoise_new(1, 1, side, *([_GIVEN_NOISE, "--profile=fast"] if quick else []))
    print(f"{side}x{side}: {cost.seconds:.1f} s; peak {cost.gigabytes:.2f} GB for {CPU_COUNT} threads")


@app.command
def many(stacks: tuple[int, ...] = (10_000, 100_000), side: int = 8, workers: int = 0, quick: bool = False) -> None:
    """Very many stacks of two tiny frames, on threads or on that many workers. With --quick, the noise is given."""
    per_stack = []
    for count in stacks:
        with ExitStack() as stack:
            source = make_archive(stack.enter_context(_scratch()) / "raw.zarr", count, 2, side)
            building = _seconds(lambda source=source: _denoised(source))
            cluster = stack.enter_context(_cluster(workers)) if workers else None
            flags = ["--scheduler", cluster.address] if cluster else []
            cost = _denoise(source, *flags, *[_GIVEN_NOISE] * quick)
            memory = f"client {cost.gigabytes:.2f} GB"
            if cluster:
                memory += f", scheduler {peak_memory(Path(f'/proc/{cluster.scheduler.pid}/status').read_text()):.2f} GB"
        per_stack.append(cost.seconds / count)
        print(f"{count} stacks: open and build {building:.2f} s; {1e3 * per_stack[-1]:.2f} ms a stack; peak {memory}")
    print(f"time for a stack, last over first: {per_stack[-1] / per_stack[0]:.2f}")


def _write_pngs(root: Path, stacks: int, captures: int, side: int) -> list[Path]:
    few = [[imagecodecs.png_encode(frame) for frame in stack] for stack in simulated(captures, side)]
    for fov in range(stacks):
        (folder := root / "Confocal_cells" / "raw" / str(fov + 1)).mkdir(parents=True)
        for capture, content in enumerate(few[fov % len(few)]):
            (folder / f"frame{capture:04}.png").write_bytes(content)
    return list(root.rglob("*.png"))


@app.command
def ingest(stacks: int = 48, captures: int = 50, side: int = 512, repeats: int = 3) -> None:
    """Ingest of PNG stacks against decoding and compressing them on all cores, with nothing written."""

    def recode(path: Path) -> int:
        pixels = imagecodecs.png_decode(path.read_bytes())
        return len(imagecodecs.blosc_encode(pixels, 1, compressor="zstd", shuffle=1, numthreads=1))

    with _scratch() as folder, ThreadPoolExecutor(CPU_COUNT) as pool, dask.config.set(num_workers=CPU_COUNT):
        files, bare, ours = _write_pngs(folder / "files", stacks, captures, side), [], []
        os.sync()
        for _ in range(repeats):
            bare.append(_seconds(lambda: list(pool.map(recode, files))))
            ours.append(_seconds(lambda: fs.ingest(folder / "files", folder / "raw.zarr")))
            shutil.rmtree(folder / "raw.zarr")
    rates = [len(files) / min(seconds) for seconds in (bare, ours)]
    print(f"best of {repeats}: bare {rates[0]:.0f} frames/s, ingest {rates[1]:.0f}, which is {rates[1] / rates[0]:.0%}")


if __name__ == "__main__":
    app()
