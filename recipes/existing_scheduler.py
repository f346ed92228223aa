"""Denoise an archive on a dask cluster that is running already, with one noise model for each sample.

    python recipes/existing_scheduler.py tcp://head:8786 /data/raw.zarr /data/clean.zarr

fmdscale computes on the current client, wherever that comes from. With Dask Gateway or Kubernetes, put
``cluster.get_client()`` in place of ``Client(...)``. The scheduler and the workers need the same version
of fmdscale as this machine, and the workers must reach both stores under the same names.
"""

import argparse

from distributed import Client

import fmdscale as fs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("scheduler", "archive", "result"):
        parser.add_argument(name)
    options = parser.parse_args()

    with Client(options.scheduler):
        clean = {
            name: fs.denoise(dataset.raw, noise=fs.estimate_noise(dataset.raw, dim=["fov", "z", "capture"]))
            for name, dataset in fs.open_groups(options.archive).items()
        }
        print(fs.save(clean, options.result))


if __name__ == "__main__":
    main()
