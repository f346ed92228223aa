"""Denoise an archive with SLURM jobs that this script submits, and cancels at its end.

    python recipes/slurm.py /scratch/raw.zarr /scratch/clean.zarr --queue cpu --jobs 20
    python recipes/slurm.py /scratch/raw.zarr /scratch/clean.zarr --queue gpu --jobs 4 --gpu

It needs dask-jobqueue, and this Python environment and both stores on a file system that the nodes share.
CPU jobs run BM3D, and GPU jobs the network fmdnet. If the jobs reach their time limit, run it again.
"""

import argparse

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

import fmdscale as fs

_QUEUE_SECONDS = 24 * 3600


def make_cluster(options: argparse.Namespace) -> SLURMCluster:
    on_gpu = {"job_extra_directives": ["--gres=gpu:1"], "worker_extra_args": ["--resources", "GPU=1"]}
    return SLURMCluster(
        queue=options.queue,
        walltime=options.walltime,
        cores=options.cores,
        processes=1,  # the kernels release the interpreter's lock, and one process holds the GPU
        memory=f"{options.cores + 2}GB",
        interface=options.interface,
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        **(on_gpu if options.gpu else {}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("archive", "result"):
        parser.add_argument(name)
    parser.add_argument("--queue", help="the partition")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--cores", type=int, default=8, help="of each job")
    parser.add_argument("--walltime", default="04:00:00")
    parser.add_argument("--interface", help="the network that the nodes share with this machine, such as ib0")
    parser.add_argument("--gpu", action="store_true", help="one GPU for each job")
    options = parser.parse_args()

    device = "cuda" if options.gpu else None
    with make_cluster(options) as cluster, Client(cluster) as client:
        cluster.scale(jobs=options.jobs)
        print(f"Submitted {options.jobs} jobs. Waiting for the first to start.")
        client.wait_for_workers(1, timeout=_QUEUE_SECONDS)
        with dask.config.set({"fmdscale.worker-timeout": 600}):
            groups = fs.open_groups(options.archive)
            print(fs.save({name: fs.denoise(ds.raw, device=device) for name, ds in groups.items()}, options.result))


if __name__ == "__main__":
    main()
