"""Breaks a running `fmdscale denoise`, runs it again, and compares the result with a clean run's. Needs Linux.

    python -m benchmarks.faults sigkill

Each subcommand prints its figures, and fails if a pixel differs or a finished shard was written again.
"""

import os
import random
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import xarray as xr
from cyclopts import App, Parameter
from distributed import Client

import fmdscale as fs
from benchmarks.archives import METHOD, make_archive, run, start
from fmdscale.io.storage.location import Location, is_temporary
from tests.services import Cluster, s3_server, wait_until

app = App(help=__doc__, help_format="plaintext")


@Parameter(name="*")
@dataclass(frozen=True)
class Size:
    stacks: int = 48
    captures: int = 8
    side: int = 128


_DEFAULT = Size()


class Trial:
    def __init__(self, folder: Path, size: Size) -> None:
        self.folder, self.size, self.target = folder, size, str(folder / "result.zarr")
        self.source = make_archive(folder / "raw.zarr", size.stacks, size.captures, size.side)
        process = self.begin(shards=1)
        began = time.monotonic()
        wait_until(lambda: (folder / "result.zarr" / "zarr.json").exists() or process.poll() is not None, "a clean run")
        self.seconds = time.monotonic() - began
        process.communicate()
        self.clean = fs.open_archive(self.target).compute()
        shutil.rmtree(self.target)
        print(f"clean run: {self.seconds:.1f} s after its first shard", flush=True)

    def begin(self, *flags: object, shards: int = 0) -> Popen[str]:
        """Returns when the job has claimed its target, and written that many shards."""
        process = start("denoise", self.source, self.target, *METHOD, *flags)
        claim = Location.of(self.target) / ".fmdscale/job.json"
        wait_until(lambda: (claim.exists() and len(self.shards()) >= shards) or process.poll() is not None, "shards")
        return process

    def shards(self) -> dict[str, object]:
        """With when each was written."""
        files = (Location.of(self.target) / "denoised/c").files()
        return {name: info.modified for name, info in files.items() if not is_temporary(name)}

    def finish(self, fault: str, finished: dict[str, object]) -> None:
        run("denoise", self.source, self.target, *METHOD)
        now = self.shards()
        again = sum(now[name] != written for name, written in finished.items())
        same = fs.open_archive(self.target).compute().equals(self.clean)
        same &= xr.open_zarr(self.target).denoised.variable.equals(self.clean.denoised.variable)
        print(
            f"{fault}: {len(finished)} of {len(now)} shards were finished, {again} redone; same pixels: {same}",
            flush=True,
        )
        if again or not same:
            raise SystemExit(1)
        Location.of(self.target).remove()


@contextmanager
def _trial(size: Size) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory(prefix="fmdscale-") as folder:
        yield Trial(Path(folder), size)


def _ending(process: Popen[str]) -> str:
    errors = process.communicate()[1].strip().replace("\n", " ")
    return f"exit status {process.returncode}: {errors}"


@app.command
def sigkill(kills: int = 20, seed: int = 0, size: Size = _DEFAULT) -> None:
    """SIGKILL at random moments from a run's first shard to its end, and once before that shard."""
    moments = random.Random(seed)
    with _trial(size) as trial:
        for share in (0, *(moments.random() for _ in range(kills - 1))):
            process = trial.begin(shards=1 if share else 0)
            time.sleep(trial.seconds * share)
            process.kill()
            process.communicate()
            trial.finish(f"killed at {share:4.0%}", trial.shards())


@app.command
def worker(size: Size = _DEFAULT) -> None:
    """SIGKILL of one of two workers, a quarter of the way in."""
    with _trial(size) as trial, Cluster(trial.folder) as cluster:
        victim, _ = cluster.add_worker(), cluster.add_worker()
        with Client(cluster.address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        process = trial.begin("--scheduler", cluster.address, shards=size.stacks // 4)
        victim.kill()
        print(f"killed after {len(trial.shards())} shards", flush=True)
        print(_ending(process))
        trial.finish("killed worker", trial.shards())


@app.command
def disk(size: Size = _DEFAULT) -> None:
    """A quarter of the way in, the kernel starts to refuse writes in mid-file, as on a full disk."""
    with _trial(size) as trial:
        process = trial.begin(shards=size.stacks // 4)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (512, 512))
        print(_ending(process))
        trial.finish("full disk", trial.shards())


@app.command
def s3(outages: tuple[float, ...] = (2, 60), size: Size = _DEFAULT) -> None:
    """The S3 server is down for these seconds, or until the job gives up. FMDSCALE_TEST_S3 chooses it."""
    with _trial(size) as trial, s3_server(trial.folder) as server:
        os.environ.update(server.environment, AWS_MAX_ATTEMPTS="1")
        trial.source = make_archive("s3://lab/raw.zarr", size.stacks, size.captures, size.side)
        trial.target = "s3://lab/result.zarr"
        for seconds in outages:
            process = trial.begin(shards=size.stacks // 4)
            server.stop()
            end = time.monotonic() + seconds
            while time.monotonic() < end and process.poll() is None:
                time.sleep(0.1)
            server.start()
            print(_ending(process))
            trial.finish(f"down for up to {seconds:g} s", trial.shards())


if __name__ == "__main__":
    app()
