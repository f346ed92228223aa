"""The SLURM recipe, with an ``sbatch`` that runs each job script on this machine."""

import argparse
import contextlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fmdscale as fs
from tests.store.samples import write_ragged

pytest.importorskip("dask_jobqueue")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid, and the interface lo")

RECIPE = Path(__file__).parents[2] / "recipes" / "slurm.py"
SBATCH = """#!/bin/sh
cp "$1" job.sh
setsid bash job.sh >job.log 2>&1 </dev/null &
echo $! | tee job.pid
"""


def test_cpu_jobs_denoise_an_archive(tmp_path):
    for name, script in {"sbatch": SBATCH, "scancel": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    write_ragged(tmp_path / "files")
    command = [sys.executable, RECIPE, "files", "clean.zarr", "--jobs", "1", "--cores", "1", "--interface", "lo"]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    try:
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=600)
    finally:
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            os.killpg(int((tmp_path / "job.pid").read_text()), signal.SIGKILL)
    assert "--cpus-per-task=1" in (tmp_path / "job.sh").read_text()
    expected = fs.denoise(fs.open_archive(tmp_path / "files").raw)
    np.testing.assert_array_equal(fs.open_archive(tmp_path / "clean.zarr").denoised, expected)


def test_gpu_jobs_ask_for_a_device_and_carry_the_resource():
    options = argparse.Namespace(queue="gpu", walltime="01:00:00", cores=4, interface="lo", gpu=True)
    with runpy.run_path(str(RECIPE))["make_cluster"](options) as cluster:
        assert cluster.scheduler_address.startswith("tcp://127.0.0.1")
        script = cluster.job_script()
    assert "#SBATCH --gres=gpu:1" in script and "--resources GPU=1" in script
