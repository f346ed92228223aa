"""Small sources whose pixels the tests know, and ways to look at a store without fmdscale."""

import threading
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import xarray as xr

from fmdscale.io.lazy import lazy_images
from fmdscale.lineage import Lineage, digest
from fmdscale.schema import block_shape

FRAME = (16, 20)
NOISE = (2.0, 1.0)


def frames(seed, captures=3):
    rng = np.random.default_rng(seed)
    scene = np.linspace(5, 60, FRAME[1]) * np.ones((FRAME[0], 1))
    return (2 * rng.poisson(scene, (captures, *FRAME))).astype(np.uint8)


def write_stack(root, sample, fov, pixels, modality="Confocal"):
    """In the FMD layout."""
    folder = Path(root, f"{modality}_{sample}", "raw", str(fov))
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    for i, frame in enumerate(pixels):
        (folder / f"frame{i:04}.png").write_bytes(imagecodecs.png_encode(frame))
    return pixels


def write_ragged(root):
    """Three of four cells, with different lengths. Gives the pixels by sample and FOV."""
    lengths = {("B", 1): 5, ("B", 2): 3, ("C", 2): 4}
    return {key: write_stack(root, *key, frames(seed, length)) for seed, (key, length) in enumerate(lengths.items())}


def plain(store, **options):
    return xr.open_zarr(store, **options).load()


def assert_holds(images, stacks):
    """These pixels, and nothing anywhere else."""
    images = images.compute().squeeze("modality")
    for sample in images["sample"].values:
        for fov in images["fov"].values:
            stored = images.sel(sample=sample, fov=fov).values
            expected = np.full(stored.shape, np.nan if stored.dtype.kind == "f" else 0)
            if (pixels := stacks.get((sample, fov))) is not None:
                expected[: len(pixels)] = pixels
            np.testing.assert_array_equal(stored, expected)
    assert all(sample in images["sample"] and fov in images["fov"] for sample, fov in stacks)


def shards(store, name="raw"):
    return sorted(path for path in Path(store, name, "c").rglob("*") if path.is_file() and path.name[0] != ".")


def versions(paths):
    """What changes when a file is written again, even with the same bytes."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


class Camera:
    """A lazy source that counts its reads, and calls ``on_read(sample, fov)`` in each. For threads only."""

    def __init__(self, on_read=lambda sample, fov: None):
        self.on_read, self.reads, self.lock = on_read, Counter(), threading.Lock()
        self.alive, self.most_alive = [], 0

    def __reduce__(self):
        raise TypeError("a camera stays in its process")

    def _read(self, sample, fov, length, span):
        self.on_read(sample, fov)
        pixels = np.array(self.pixels(sample, fov, length)[span], np.float32)
        with self.lock:
            self.reads[sample, fov] += 1
            self.alive = [*(block for block in self.alive if block() is not None), weakref.ref(pixels)]
            self.most_alive = max(self.most_alive, len(self.alive))
        return pixels

    @staticmethod
    def pixels(sample, fov, length):
        return frames(digest([sample, int(fov)]), length)

    def images(self, lengths):
        """``lengths`` gives the captures of each sample and FOV."""
        samples, fovs = (sorted(set(labels)) for labels in zip(*lengths, strict=True))
        counts = np.array([[[lengths.get((sample, fov), 0) for fov in fovs] for sample in samples]])
        ids = [[[digest([sample, fov, lengths.get((sample, fov))]) for fov in fovs] for sample in samples]]
        dims = ("modality", "sample", "fov")
        lineage = Lineage(xr.Variable(dims, np.array(ids, np.uint64)), xr.Variable(dims, counts), "camera")
        sizes = dict(zip((*dims, "capture", "y", "x"), (*counts.shape, int(counts.max()), *FRAME), strict=True))

        def describe(stack, region):
            return partial(self._read, samples[stack[1]], fovs[stack[2]], counts[stack], region["capture"])

        variable = lazy_images(sizes, block_shape(sizes), np.float32, lineage, describe)
        return xr.DataArray(variable, {"modality": ["Confocal"], "sample": samples, "fov": fovs}, name="raw")
