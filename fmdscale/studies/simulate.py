"""Simulated archives of any size, with their true scenes and noise model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy import ndimage

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError
from fmdscale.io.lazy import Loader, Region, lazy_images
from fmdscale.kernels.simulation.detector import MAX_CORRELATION, Detector
from fmdscale.kernels.simulation.scenes import SCENES, draw_scene
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, digest, hex_digest, mix
from fmdscale.schema import FOV_DIMS, SPECTRUM_DIMS, block_shape, check_frame_size

_LARGEST_SCENE = 2048  # larger frames repeat it, mirrored


@dataclass(frozen=True)
class _Experiment:
    detector: Detector
    shape: tuple[int, int]
    photons: float
    background: float
    bleaching: float
    drift: float
    seed: int

    def _generator(self, *labels: Any) -> np.random.Generator:
        return np.random.default_rng(digest([self.seed, *labels]))

    def scene(self, sample: str, fov: int) -> Array:
        """In photons."""
        height, width = (min(size, _LARGEST_SCENE) for size in self.shape)
        scene = draw_scene(sample, (height, width), self._generator(sample, fov))
        scene = np.pad(scene, [(0, self.shape[0] - height), (0, self.shape[1] - width)], mode="symmetric")
        return np.asarray(self.photons * (scene + self.background))

    def reference(self, sample: str, fov: int, captures: slice) -> Array:
        return self.detector.expected(self.scene(sample, fov))

    def raw(self, sample: str, fov: int, captures: slice) -> Array:
        scene, heading = self.scene(sample, fov), self._generator(sample, fov, "drift").uniform(0, 2 * np.pi)
        frames = np.empty((captures.stop - captures.start, *self.shape), self.detector.dtype)

        def expose(capture: int) -> None:
            shift = self.drift * capture * np.array([np.sin(heading), np.cos(heading)])
            moved = np.maximum(ndimage.shift(scene, shift, mode="mirror"), 0) if shift.any() else scene
            frames[capture - captures.start] = self.detector.capture(
                moved * (1 - self.bleaching) ** capture, self._generator(sample, fov, capture)
            )

        parallel_map_in_runs(expose, range(captures.start, captures.stop), scene.size, own_cores())
        return frames


def _describe(make: Any, samples: Sequence[str], stack: tuple[int, ...], region: Region) -> Loader:
    return partial(make, samples[stack[1]], stack[2] + 1, region.get("capture"))


def simulate(
    samples: str | Sequence[str] = tuple(SCENES),
    *,
    fovs: int = 1,
    captures: int = 8,
    shape: tuple[int, int] = (256, 256),
    photons: float = 30.0,
    background: float = 0.02,
    gain: float = 3.0,
    read_noise: float = 1.0,
    offset: float = 4.0,
    correlation: float = 0.0,
    bleaching: float = 0.0,
    drift: float = 0.0,
    dtype: str = "uint8",
    seed: int = 0,
) -> xr.Dataset:
    """A lazy, FMD-like Dataset: ``raw``, the first capture's true ``reference``, and the true noise model.

    A frame depends only on the settings and its labels, so more FOVs or captures leave the others as they are.

    Args:
        samples: From filaments, nuclei, membranes, mitochondria and puncta.
        photons: In a pixel of the brightest structures.
        background: As a share of ``photons``.
        gain: Counts per photon, which is the model's ``a``.
        read_noise, offset: In counts.
        correlation: Of the noise in neighbouring pixels, up to 0.7.
        bleaching: The share of the signal that each capture loses.
        drift: In pixels per capture.
        dtype: An integer type rounds and clips.
    """
    names = sorted({samples} if isinstance(samples, str) else set(samples))
    if unknown := [name for name in names if name not in SCENES]:
        raise InputError(f"Unknown sample {unknown[0]!r}. Choose from: {', '.join(SCENES)}.")
    if (
        min(len(names), fovs, captures, *shape) < 1
        or min(photons, background, gain, read_noise, bleaching) < 0
        or bleaching > 1
    ):
        raise InputError(
            "Counts and sizes must be at least 1, bleaching at most 1, and nothing but the offset negative."
        )
    if not 0 <= correlation <= MAX_CORRELATION:
        raise InputError(f"correlation is {correlation}, but must be from 0 to {MAX_CORRELATION}.")
    check_frame_size(*shape, "simulate")
    detector = Detector(gain, read_noise, offset, correlation, np.dtype(dtype).name)
    experiment = _Experiment(detector, (shape[0], shape[1]), photons, background, bleaching, drift, seed)
    origin = f"simulate:{hex_digest(asdict(experiment))}"
    grid = {"modality": 1, "sample": len(names), "fov": fovs}
    ids = mix(
        np.array([digest([origin, name]) for name in names], np.uint64)[None, :, None],
        np.arange(fovs, dtype=np.uint64),
    )

    def images(make: Any, count: int, inside: dict[str, int], kind: Any) -> xr.Variable:
        sizes = grid | inside | {"y": shape[0], "x": shape[1]}
        own_ids = xr.Variable(FOV_DIMS, mix(ids, digest([make.__name__, count])))
        lineage = Lineage(own_ids, xr.Variable(FOV_DIMS, np.full(ids.shape, count)), origin)
        return lazy_images(sizes, block_shape(sizes), kind, lineage, partial(_describe, make, names))

    noise = detector.noise
    variables = {
        "raw": images(experiment.raw, captures, {"capture": captures}, dtype),
        "reference": images(experiment.reference, 1, {}, np.float32),
        **{name: float(getattr(noise, name)) for name in ("a", "b", "offset")},
        "spectrum": (SPECTRUM_DIMS, noise.spectrum),
    }
    labels = {
        "modality": np.array(["Simulated"], object),
        "sample": np.array(names, object),
        "fov": np.arange(1, fovs + 1),
    }
    return xr.Dataset(variables, labels)
