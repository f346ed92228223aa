"""From image files in a bucket to a denoised archive in a bucket, with nothing on a local disk.

    python recipes/s3_to_s3.py s3://lab/microscope s3://lab/raw.zarr s3://lab/clean.zarr

It needs the `s3` extra. Each machine finds its own credentials, as the AWS command line does; for
another S3 service set AWS_ENDPOINT_URL. Run it again after a failure, or when new files have arrived.
"""

import argparse
from contextlib import nullcontext

from distributed import Client

import fmdscale as fs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("files", "archive", "result"):
        parser.add_argument(name)
    parser.add_argument("--scheduler", help="a cluster's address; by default, this machine's cores do the work")
    options = parser.parse_args()

    with Client(options.scheduler) if options.scheduler else nullcontext():
        print("Ingested:", fs.ingest(options.files, options.archive))
        clean = {name: fs.denoise(dataset.raw) for name, dataset in fs.open_groups(options.archive).items()}
        print("Denoised:", fs.save(clean, options.result))
        if damage := fs.verify(options.result):
            raise SystemExit(f"{len(damage)} shards are damaged. Run this again to mend them.")


if __name__ == "__main__":
    main()
