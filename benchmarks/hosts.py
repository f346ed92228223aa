"""Runs fmdscale on real cluster parts. Needs Linux, root and iproute2.

    python -m benchmarks.hosts job

Each host is a network namespace that is made for the run, and has no route to this machine's own network. Each
subcommand prints what happened, and fails if the result is wrong.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from cyclopts import App

import fmdscale as fs
from benchmarks.archives import make_archive
from tests.services import wait_until

app = App(help=__doc__, help_format="plaintext")

_ROOT = Path(__file__).parents[1]
_HEAD = "10.77.0.1"
_SCHEDULER = f"tcp://{_HEAD}:8786"
_SLURM_CONF = """ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={name} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=cpu Nodes=ALL Default=YES State=UP
"""


def _ip(*arguments: object) -> str:
    return subprocess.run(["ip", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


class Hosts:
    """Network namespaces that share one folder, and the processes in them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.namespaces, self.processes = folder, {}, []
        self.environment = os.environ | {"PYTHONPATH": str(_ROOT), "OMP_NUM_THREADS": "1"}

    def add(self, host: str) -> None:
        _ip("netns", "add", namespace := f"fmdscale-{os.getpid()}-{host}")
        self.namespaces[host] = namespace
        self.ip(host, "link set lo up")

    def ip(self, host: str, command: str) -> None:
        _ip("-n", self.namespaces[host], *command.split())

    def inside(self, host: str, *command: object) -> list[str]:
        """Not through ``ip netns exec``, which mounts a new /sys, where slurmd would miss the cgroups."""
        return ["nsenter", f"--net=/run/netns/{self.namespaces[host]}", *map(str, command)]

    def start(self, host: str, *command: object) -> subprocess.Popen[bytes]:
        """Its output goes to the host's log."""
        inside = self.inside(host, *command)
        with (self.folder / f"{host}.log").open("ab") as log:
            self.processes.append(
                subprocess.Popen(inside, cwd=self.folder, env=self.environment, stdout=log, stderr=log)
            )
        return self.processes[-1]

    def log(self, host: str) -> str:
        return (self.folder / f"{host}.log").read_text()

    def fmdscale(self, *arguments: object) -> subprocess.Popen[bytes]:
        return self.start("head", sys.executable, "-m", "fmdscale", *arguments, "--scheduler", _SCHEDULER)

    def add_worker(self, host: str) -> None:
        """A new host on the head's bridge, with a dask worker."""
        self.add(host)
        self.ip("head", f"link add {host} type veth peer name eth0 netns {self.namespaces[host]}")
        self.ip("head", f"link set {host} master bridge0 up")
        self.ip(host, f"address add 10.77.0.{len(self.namespaces)}/24 dev eth0")
        self.ip(host, "link set eth0 up")
        flags = "--interface eth0 --no-nanny --nthreads 1 --memory-limit 0 --no-dashboard"
        self.start(host, sys.executable, "-m", "dask", "worker", _SCHEDULER, *flags.split())
        wait_until(lambda: "Registered to" in self.log(host), f"the worker on {host}")

    def cut_off(self, host: str) -> None:
        """Its packets are dropped without a word, as when a cable is pulled."""
        self.ip("head", f"link set {host} nomaster")

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
            process.wait()
        for namespace in self.namespaces.values():
            _ip("netns", "delete", namespace)


@contextmanager
def _head() -> Iterator[Hosts]:
    with tempfile.TemporaryDirectory(prefix="fmdscale-") as folder:
        hosts = Hosts(Path(folder))
        try:
            hosts.add("head")
            yield hosts
        except BaseException:
            for log in hosts.folder.glob("*.log"):
                print(f"--- {log.name}", *log.read_text().splitlines()[-30:], sep="\n", file=sys.stderr)
            raise
        finally:
            hosts.close()


@contextmanager
def _cluster() -> Iterator[Hosts]:
    """A scheduler on the head, and a worker each on node1 and node2."""
    with _head() as hosts:
        for command in ("link add bridge0 type bridge", f"address add {_HEAD}/24 dev bridge0", "link set bridge0 up"):
            hosts.ip("head", command)
        hosts.start("head", sys.executable, "-m", "dask", "scheduler", "--host", _HEAD, "--no-dashboard")
        hosts.add_worker("node1")
        hosts.add_worker("node2")
        yield hosts


def _require(condition: bool, what: str) -> None:
    print(f"{what}: {condition}", flush=True)
    if not condition:
        raise SystemExit(1)


def _is_as_on_threads(archive: Path, result: Path, method: str) -> bool:
    expected = fs.denoise(fs.open_archive(archive).raw, method)
    return bool((fs.open_archive(result).denoised.variable == expected.variable).all())


@app.command
def job(stacks: int = 48, captures: int = 8, side: int = 256) -> None:
    """`fmdscale denoise` on two hosts, of which one is cut off a quarter of the way in."""
    with _cluster() as hosts:
        archive, result = make_archive(hosts.folder / "raw.zarr", stacks, captures, side), hosts.folder / "clean.zarr"
        process = hosts.fmdscale("denoise", archive, result, "--method", "bm3d")
        shards = lambda: sum(path.is_file() for path in result.glob("denoised/c/**/[!.]*"))  # noqa: E731
        wait_until(lambda: shards() >= stacks // 4 or process.poll() is not None, "the first shards", 600)
        hosts.cut_off("node2")
        began, finished = time.monotonic(), shards()
        process.wait(1200)
        print(f"cut off after {finished} of {stacks} shards; ended {time.monotonic() - began:.0f} s later")
        _require(process.returncode == 0, "the job finished")
        _require(_is_as_on_threads(archive, result, "bm3d"), "same pixels as on threads")


@app.command
def training(steps: int = 400) -> None:
    """Two ranks on two hosts. One is cut off a quarter of the way in, and a third host takes its place."""
    with _cluster() as hosts:
        fs.save(fs.simulate("nuclei", fovs=3, captures=4, shape=(64, 64)).raw, archive := hosts.folder / "raw.zarr")
        flags = f"--model n2n --steps {steps} --batch 2 --crop 32 --workers 2 --device cpu".split()
        process, log = hosts.fmdscale("train", archive, "run", *flags), hosts.folder / "run/log.csv"
        step = lambda: pd.read_csv(log).step.max() if log.exists() else 0  # noqa: E731
        wait_until(lambda: step() >= steps // 4 or process.poll() is not None, "the first steps", 600)
        hosts.cut_off("node2")
        began = time.monotonic()
        process.wait(1200)
        errors = [line for line in hosts.log("head").splitlines() if line.startswith("fmdscale:")]
        print(f"cut off at step {step()}; {time.monotonic() - began:.0f} s later:", *errors)
        _require(process.returncode == 1, "the run ended with an error")
        hosts.add_worker("node3")
        began = time.monotonic()
        _require(hosts.fmdscale("train", archive, "run", *flags).wait(1200) == 0, "the same command finished")
        print(f"after {time.monotonic() - began:.0f} s")
        _require(pd.read_csv(log).step.is_unique and step() == steps, "each step was taken once")


@app.command
def slurm(stacks: int = 8, captures: int = 8, side: int = 128) -> None:
    """recipes/slurm.py with two jobs, on a SLURM of one node. Needs Debian's slurmctld, slurmd and munge."""
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        raise SystemExit(f"{missing[0]} is not installed.")
    with _head() as hosts:
        folder, name = hosts.folder, socket.gethostname().partition(".")[0]
        hosts.ip("head", "address add 127.0.0.2/8 dev lo")  # SLURM resolves nothing on a host with 127.0.0.1 alone
        folder.chmod(0o755)  # munged insists
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder, name=name))
        hosts.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        hosts.start("head", "mungekey", "--create", f"--keyfile={folder}/munge.key").wait()
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        hosts.start("head", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged", 20)
        for daemon in ("slurmctld", "slurmd"):
            hosts.start("head", daemon, "-D")

        def ask(*command: str) -> str:
            inside = hosts.inside("head", *command)
            return subprocess.run(inside, env=hosts.environment, capture_output=True, text=True).stdout.strip()

        wait_until(lambda: ask("sinfo", "-h", "-o%t") == "idle", "the node", 60)
        archive, result = make_archive(folder / "raw.zarr", stacks, captures, side), folder / "clean.zarr"
        flags = ["--queue", "cpu", "--jobs", "2", "--cores", "1", "--interface", "lo"]
        try:
            status = hosts.start("head", sys.executable, _ROOT / "recipes/slurm.py", archive, result, *flags).wait(600)
            wait_until(lambda: not ask("squeue", "-h"), "the recipe's jobs to be cancelled", 60)
        finally:
            ask("scancel", "--partition=cpu")
        print(ask("sinfo", "--version"), ask("squeue", "--states=all", "-o%i %j %T %M"), sep="\n")
        _require(status == 0, "the recipe finished")
        _require(_is_as_on_threads(archive, result, "bm3d"), "same pixels as on threads")


if __name__ == "__main__":
    app()
