"""Every kind of target: how a user writes it, and how it is read back."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
import zarr

import fmdscale as fs
from tests.guarantees.recordings import numbers_of


def _archive_stacks(path, skipped):
    """Plain Zarr readers cannot tell a lost shard from a blank one, so this one reader is fmdscale's own."""
    with contextlib.suppress(fs.FmdscaleError):
        for group, dataset in fs.open_groups(path).items():
            (images,) = (array for array in dataset.data_vars.values() if "y" in array.dims)
            is_stored = dataset.captures.values if "captures" in dataset.coords else np.ones(images.shape[:-3])
            for index in map(tuple, np.argwhere(is_stored)):
                with contextlib.suppress(fs.StoreError):
                    stack = images.data[index].compute(scheduler="sync", optimize_graph=False)
                    yield (group, *index), stack[~np.isnan(stack).all((-2, -1))]


def _tiff_stacks(path, skipped):
    for file in sorted(path.rglob("*.tif")) if path.is_dir() else [path]:
        name = file.relative_to(path).as_posix()
        if file.exists() and file not in skipped and "/." not in f"/{name}".rstrip("."):
            with tifffile.TiffFile(file) as tiff:
                for i, series in enumerate(tiff.series):
                    yield name if path.is_dir() else i, series.asarray()


def _ome_zarr_stacks(path, skipped):
    for file in sorted([*path.glob("zarr.json"), *path.glob("[!.]*/zarr.json")]):
        for multiscale in json.loads(file.read_text()).get("attributes", {}).get("ome", {}).get("multiscales", ()):
            stack = zarr.open_array(file.parent / multiscale["datasets"][0]["path"], mode="r")[:]
            yield file.parent.name, stack[np.nan_to_num(stack).any((-2, -1))]  # a lost chunk reads as blank


def _fmd_stacks(path, skipped):
    for folder in sorted(path.glob("[!.]*/raw/*")):
        files = [file for file in sorted(folder.glob("*.png")) if file not in skipped]
        yield folder.relative_to(path).as_posix(), [imagecodecs.png_decode(file.read_bytes()) for file in files]


class Kind(NamedTuple):
    name: str
    read: Callable
    pixel_files: str  # a regular expression for the paths of the files that hold the sources' frames
    options: tuple[tuple[str, str], ...] = ()
    grows: bool = True  # whether a later run adds stacks without `overwrite`


KINDS = {
    "archive": Kind("raw.zarr", _archive_stacks, r"raw\.zarr/raw/c/[\d/]+"),
    "result": Kind("out.zarr", _archive_stacks, r"out\.zarr/average/c/[\d/]+"),
    "tiff": Kind("out.tif", _tiff_stacks, r"out\.tif", grows=False),
    "ome-tiff": Kind("out.ome.tif", _tiff_stacks, r"out\.ome\.tif", grows=False),
    "ome-zarr": Kind("out.ome.zarr", _ome_zarr_stacks, r"out\.ome\.zarr/([^./][^/]*/)?0/c/[\d/]+", grows=False),
    "mirror": Kind("out", _tiff_stacks, r"out/([^./][^/]*/)*[^./][^/]*\.tif"),
    "fmd": Kind("out", _fmd_stacks, r"out/[^./][^/]*/raw/\d+/\d+\.png", (("format", "fmd"), ("dtype", "uint16"))),
}


class Target:
    """The job is an ingest for the archive. For the others it is an average of one capture, which changes no value."""

    def __init__(self, kind, place):
        self.kind, self.place, self.details = kind, place, KINDS[kind]
        self.name, self.url = self.details.name, f"{place.url}/{self.details.name}"

    def source_in(self, folder):
        """A plain TIFF holds one field of view, so it gets only the folder's first file."""
        return min(Path(folder).rglob("*.tif"), default=folder) if self.kind == "tiff" else folder

    def run(self, folder, **options):
        if self.kind == "archive":
            return fs.ingest(folder, self.url, **options)
        groups = fs.open_groups(self.source_in(folder))
        return self.save({name: fs.average(dataset.raw, 1) for name, dataset in groups.items()}, **options)

    def save(self, result, **options):
        return fs.save(result, self.url, **dict(self.details.options) | options)

    def command(self, folder):
        """The arguments that do what `run` does."""
        if self.kind == "archive":
            return ["ingest", folder, self.url, "--cores", 1]
        options = [f"--{name}={value}" for name, value in self.details.options]
        return ["average", self.source_in(folder), self.url, "-n", 1, "--cores", 1, *options]

    def named_stacks(self, skipped=()):
        """The frames' numbers in each stack that can be read, leaving out the files with these relative paths."""
        folder = self.place.local_copy()
        stacks = self.details.read(folder / self.name, {folder / name for name in skipped})
        return {name: numbers_of(stack) for name, stack in stacks if len(stack)}

    def stacks(self, skipped=()):
        return sorted(self.named_stacks(skipped).values())

    def frames(self, skipped=()):
        return {number for stack in self.stacks(skipped) for number in stack}

    def pixel_files(self):
        pattern = re.compile(self.details.pixel_files)
        return {name: content for name, content in self.place.files().items() if pattern.fullmatch(name)}

    def says_unfinished(self):
        """Whether a user who looks at it can tell, because it is absent, marked, or refused on opening."""
        path = self.place.local_copy() / self.name
        if self.kind in ("archive", "result"):
            try:
                fs.open_archive(path)
            except fs.FmdscaleError:
                return True
        is_blank = not path.is_file() and not any(path.glob("[!.]*"))
        return is_blank or (path / "UNFINISHED.txt").exists()
