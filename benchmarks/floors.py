"""Inputs of many shapes, and the least that work on them can cost: bare kernels and bare I/O, on all cores."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import imagecodecs
import numpy as np
import tifffile
import xarray as xr
from dask.system import CPU_COUNT

import fmdscale as fs
from benchmarks.common import seconds
from fmdscale.kernels import averaging, clipping, metrics, registration
from fmdscale.kernels.denoise.pipeline import denoise_frame
from fmdscale.kernels.denoise.series import denoise_series
from fmdscale.kernels.estimators.fitting import fit_noise
from fmdscale.kernels.estimators.series import measure_noise
from fmdscale.kernels.estimators.subset import sampled_captures
from fmdscale.kernels.methods.bm3d import Bm3d
from fmdscale.kernels.noise import vst
from fmdscale.kernels.noise.model import WHITE, NoiseModel
from fmdscale.ops.methods import make_denoiser

SIZES = {
    "one 64x64": {"capture": 1, "y": 64, "x": 64},
    "one 1001x777": {"capture": 1, "y": 1001, "x": 777},
    "one 2048x2048": {"capture": 1, "y": 2048, "x": 2048},
    "8 of 2048x2048": {"capture": 8, "y": 2048, "x": 2048},
    "4 stacks of 50 512x512": {"fov": 4, "capture": 50, "y": 512, "x": 512},
    "5,000 of 64x64": {"capture": 5000, "y": 64, "x": 64},
    "z-stack of 100 400x300": {"z": 100, "y": 400, "x": 300},
    "12 volumes of 20 200x200": {"z": 20, "capture": 12, "y": 200, "x": 200},
    "plate of 384 300x300": {"fov": 384, "capture": 1, "y": 300, "x": 300},
    "2,000 files of 128x128": {"capture": 2000, "y": 128, "x": 128},
}
CAMERA = {"gain": 2, "read_noise": 3, "offset": 100, "dtype": "uint16", "photons": 80, "seed": 11}
NOISE = NoiseModel(2.0, -191.0, 100.0)
_POOL = ThreadPoolExecutor(CPU_COUNT)


def on_all_cores(kernel, items):
    """Seconds. A lone item counts as shared perfectly, and where threads only hinder each other, one does all."""
    runs = [items[first::CPU_COUNT] for first in range(min(len(items), CPU_COUNT))]

    def run(some):
        for item in some:
            kernel(item)

    shared = seconds(lambda: list(_POOL.map(run, runs)), 2) * len(runs) / CPU_COUNT
    return min(shared, seconds(lambda: run(runs[0]), 1) * len(items) / len(runs[0]))


def _bm3d(frame):
    padding = [(0, -size % 16) for size in frame.shape]
    tile = np.pad(frame, padding, "symmetric") if np.any(padding) else frame
    return vst.inverse_anscombe(Bm3d().denoise(vst.anscombe(tile, NOISE), WHITE), NOISE)


def _blosc(frame):
    codec = "lz4" if frame.dtype.kind == "f" else "zstd"
    return imagecodecs.blosc_encode(frame, 1, compressor=codec, shuffle=1, numthreads=1)


class Input:
    """uint16 frames, in memory and at `source`. The times are in seconds, for all of them."""

    def __init__(self, name, folder):
        sizes, self.folder, self.is_files = SIZES[name], folder, "files" in name
        self.shape, self.captures = (sizes["y"], sizes["x"]), sizes.get("capture", 1)
        few = fs.simulate("mitochondria", captures=min(70, np.prod([*sizes.values()][:-2])), shape=self.shape, **CAMERA)
        self.array = xr.DataArray(np.resize(few.raw.values, [*sizes.values()]), dims=list(sizes), name="raw")
        self.frames = self.array.values.reshape(-1, *self.shape)
        self.stacks = self.array.values.reshape(-1, sizes.get("z", 1), self.captures, *self.shape)
        self.truth = few.reference.values.squeeze()
        self.source = folder / ("files" if self.is_files else "raw.zarr")
        if self.is_files:
            self.source.mkdir()
            for i, frame in enumerate(self.frames):
                tifffile.imwrite(self.source / f"t{i}.tif", frame)
        else:
            fs.save(self.array, self.source)

    def each_frame(self, kernel):
        return on_all_cores(kernel, self.frames)

    @cached_property
    def reading(self):
        if self.is_files:
            return on_all_cores(tifffile.imread, list(self.source.iterdir()))
        packed = _blosc(self.frames[0])
        return self.each_frame(lambda _: imagecodecs.blosc_decode(packed, numthreads=1))

    def writing(self, dtype, as_tiff):
        frame = self.frames[0] if dtype == np.uint16 else _bm3d(self.frames[0])
        if as_tiff and self.is_files:
            names = itertools.count()
            return self.each_frame(lambda _: tifffile.imwrite(self.folder / f"bare{next(names)}.tif", frame))
        with open(self.folder / "bare", "wb") as file:
            return self.each_frame(lambda _: file.write(frame if as_tiff else _blosc(frame)))

    @cached_property
    def denoising(self):
        return self.each_frame(_bm3d)

    def with_neighbours(self, method):
        """The method's kernel, alignment included, with one short clip for each core."""
        lines = self.stacks if self.captures > 1 else self.stacks.swapaxes(1, 2)
        denoiser, frames = make_denoiser(method, {}), lines[0, 0][:64]
        if len(frames) == 1:
            return self.each_frame(lambda frame: denoise_frame(frame, NOISE, denoiser))
        wanted, out = (range(1), range(len(frames))), np.empty((1, *frames.shape), np.float32)
        clip = partial(denoise_series, frames[None], [[NOISE] * len(frames)], wanted, 31, denoiser, out)
        return on_all_cores(lambda _: clip(), range(CPU_COUNT)) * len(self.frames) / (CPU_COUNT * len(frames))

    @cached_property
    def calibrating(self):
        return on_all_cores(lambda stack: fit_noise([measure_noise(stack, "auto")]), self.stacks)

    @cached_property
    def means_of_four(self):
        return self.each_frame(lambda _: averaging.mean_frame(self.frames[:4]))

    @cached_property
    def summing(self):
        return on_all_cores(averaging.mean_frame, self.stacks[:, 0])

    @cached_property
    def registering(self):
        if self.captures < 2:
            return 0
        sample = self.frames[sampled_captures(self.captures)]
        template = registration.make_template(sample)
        building = on_all_cores(registration.make_template, [sample] * len(self.stacks))
        return building + self.each_frame(lambda frame: registration.find_shift(frame, template))

    @cached_property
    def surveying(self):
        exposure = self.each_frame(lambda frame: (clipping.clipped_share(frame), averaging.finite_mean(frame)))
        return self.calibrating + self.registering + exposure

    def scoring(self, name):
        return self.each_frame(lambda frame: getattr(metrics, name)(frame, self.truth, 255))
