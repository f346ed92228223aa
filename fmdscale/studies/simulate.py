"""Simulated archives of any size, with their true images and noise model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize

from fmdscale.cluster.schedulers import own_cores
from fmdscale.errors import InputError, check_choice
from fmdscale.io.camera_file import Camera, as_dataset, read_maps
from fmdscale.io.lazy import Loader, Region, lazy_images
from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.simulation.detector import MAX_CORRELATION, Detector
from fmdscale.kernels.simulation.movies import MOVIES
from fmdscale.kernels.simulation.recording import FLAT, Recording
from fmdscale.kernels.simulation.scenes import SCENES
from fmdscale.kernels.simulation.sensor import draw_sensor
from fmdscale.kernels.simulation.volumes import OPTICS
from fmdscale.kernels.threads import parallel_map_in_runs
from fmdscale.kernels.types import Array
from fmdscale.lineage import Lineage, digest, hex_digest, mix
from fmdscale.schema import FOV_DIMS, SERIES_DIMS, SPECTRUM_DIMS, block_shape, check_frame_size


@dataclass(frozen=True)
class _Experiment:
    """The settings of one call to `simulate`. It draws any frame of any FOV on demand, with or without noise."""

    detector: Detector
    microscope: Recording  # all that the fields of view have in common
    drift: float
    seed: int
    sensor: Detector | None  # the detector with a value for each pixel, if they differ

    @property
    def settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in asdict(replace(self, sensor=None)).items() if name != "sensor"}
        return settings | ({"sensor": tokenize(vars(self.sensor))} if self.sensor else {})

    def _seed(self, *labels: Any) -> int:
        return digest([self.seed, *labels])

    def _frames(self, sample: str, fov: int, region: Region, record: Callable[..., Array], dtype: Any) -> Array:
        """``record(photons, plane, capture)`` for each frame of a region, as ``(z, capture, y, x)``."""
        heading = np.random.default_rng(self._seed(sample, fov, "drift")).uniform(0, 2 * np.pi)
        drift = (self.drift * np.sin(heading), self.drift * np.cos(heading))
        recording = replace(self.microscope, sample=sample, seed=self._seed(sample, fov), drift=drift)
        planes, captures = (region.get(dim, slice(0, 1)) for dim in SERIES_DIMS)
        frames = np.empty((planes.stop - planes.start, captures.stop - captures.start, *recording.shape), dtype)

        def expose(position: tuple[int, ...]) -> None:
            plane, capture = planes.start + position[0], captures.start + position[1]
            frames[position] = record(recording.frame(capture, plane), plane, capture)

        first, *others = np.ndindex(frames.shape[:2])
        expose(first)  # draws the sample, which the threads then share
        if others:
            parallel_map_in_runs(expose, others, frames[0, 0].size, own_cores())
        return frames

    def reference(self, sample: str, fov: int, region: Region) -> Array:
        return self._frames(sample, fov, region, lambda photons, *_: self.detector.expected(photons), np.float32)

    def raw(self, sample: str, fov: int, region: Region) -> Array:
        def record(photons: Array, plane: int, capture: int) -> Array:
            labels = (capture, plane) if plane else (capture,)
            return (self.sensor or self.detector).capture(
                photons, np.random.default_rng(self._seed(sample, fov, *labels))
            )

        return self._frames(sample, fov, region, record, self.detector.dtype)


def _describe(make: Any, samples: Sequence[str], stack: tuple[int, ...], region: Region) -> Loader:
    return partial(make, samples[stack[1]], stack[2] + 1, region)


def _check_range(lowest: float, highest: float, **settings: float) -> None:
    for name, value in settings.items():
        if not (lowest <= value <= highest and math.isfinite(value)):
            allowed = f"from {lowest} to {highest}" if math.isfinite(highest) else f"at least {lowest}"
            raise InputError(f"{name} is {value}, but must be {allowed}.")


def _detectors(detector: Detector, maps: CameraMaps, shape: tuple[int, int]) -> tuple[Detector, Detector]:
    """Two detectors for a camera: one whose pixels are all like its typical pixel, and one with its real pixels."""
    if maps.offset.shape != tuple(shape):
        raise InputError(f"The camera's maps have shape {maps.offset.shape}. Give that shape, not {shape}.")
    typical = {"gain": maps.typical_gain, "read_noise": maps.typical_variance**0.5, "offset": maps.typical_offset}
    own = {"gain": maps.gain, "read_noise": maps.variance**0.5, "offset": maps.offset}
    pixels: dict[str, Any] = {name: np.nan_to_num(values) for name, values in own.items()}
    return replace(detector, **typical), replace(detector, **pixels)


def simulate_camera(
    shape: tuple[int, int] = (256, 256),
    *,
    gain: float = 2.0,
    read_noise: float = 3.0,
    offset: float = 100.0,
    hot: float = 0.001,
    noisy: float = 0.003,
    dead: float = 0.0001,
    pattern: float = 1.0,
    seed: int = 0,
) -> xr.Dataset:
    """Simulate an sCMOS camera, whose pixels each have their own offset, read noise and gain.

    Args:
        shape: The sensor's rows and columns.
        gain: A typical pixel's counts per photon.
        read_noise, offset: A typical pixel's, in counts. The read noise is a standard deviation.
        hot: The share of pixels with 20 to 400 electrons of dark current, and its shot noise.
        noisy: The share with 4 to 15 times the read noise.
        dead: The share with a hundredth of the gain.
        pattern: Scales the differences among good pixels and columns. At 1, offsets differ by a third of the read
            noise, gains by 1.1% and read noise by 10%.
        seed: Another seed gives another camera.

    Returns:
        The true maps, as `open_camera` gives them, for ``simulate(camera=...)``.

    Example:
        >>> import fmdscale as fs
        >>> camera = fs.simulate_camera((64, 64))
        >>> list(camera), round(float(camera.offset.median()))
        (['offset', 'variance', 'gain'], 100)
        >>> movie = fs.simulate("blinking", captures=100, shape=(64, 64), camera=camera).raw
    """
    _check_range(0, 0.1, hot=hot, noisy=noisy, dead=dead)
    _check_range(0, math.inf, read_noise=read_noise, pattern=pattern)
    _check_range(1e-6, math.inf, gain=gain)
    check_frame_size(*shape, "simulate_camera")
    shares = {"hot": hot, "noisy": noisy, "dead": dead, "pattern": pattern}
    rng = np.random.default_rng([seed, 3])
    return as_dataset(draw_sensor(shape, rng, gain=gain, read_noise=read_noise, offset=offset, **shares))


def simulate(
    samples: str | Sequence[str] = tuple(SCENES),
    *,
    fovs: int = 1,
    captures: int = 8,
    planes: int = 1,
    shape: tuple[int, int] = (256, 256),
    photons: float = 30.0,
    background: float = 0.02,
    gain: float = 3.0,
    read_noise: float = 1.0,
    offset: float = 4.0,
    correlation: float = 0.0,
    excess_noise: float = 1.0,
    bleaching: float = 0.0,
    drift: float = 0.0,
    jitter: float = 0.0,
    warp: float = 0.0,
    optics: str = "confocal",
    attenuation: float = 0.01,
    camera: Camera | None = None,
    dtype: str | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Simulate noisy fluorescence images whose truth is known: still samples, movies or z-stacks.

    A frame depends only on the settings and its labels, so asking for more FOVs, captures or planes leaves the others
    as they are.

    Args:
        samples: The still samples are filaments, nuclei, membranes, mitochondria and puncta. The movies are calcium,
            voltage, diffusion, blinking and organelles. An empty, evenly lit field is flat.
        fovs, captures, shape: The fields of view of each sample, the time points of each, and a frame's ``(y, x)``.
        planes: More than one adds a ``z`` dimension. A still sample becomes a volume, with pixels of 0.1 um and planes
            0.3 um apart. A movie has other cells in each plane.
        photons: The mean number of photons in a pixel of the brightest structures, in one capture.
        background: As a share of ``photons``.
        gain: Counts per photon. The model's ``a`` is this times ``excess_noise``.
        read_noise, offset: In counts. The read noise is a standard deviation.
        correlation: Of the noise in neighbouring pixels, up to 0.7.
        excess_noise: The factor by which the detector multiplies the shot noise's variance: 1 for a CMOS camera, about
            1.3 for a photomultiplier and 2 for an EMCCD.
        bleaching: The share of the signal that each capture loses.
        drift: In pixels per capture.
        jitter, warp: Rigid and non-rigid motion like that of a living brain, as a root mean square in pixels.
        optics: The point-spread function of a volume, "confocal" or "widefield".
        attenuation: The share of the signal that each deeper plane loses.
        camera: Maps, as from `simulate_camera`, in place of ``gain``, ``read_noise`` and ``offset``. The reference and
            the noise model are then those of its typical pixel. For dark frames, give ``photons=0``.
        dtype: An integer type rounds and clips. By default uint8, or uint16 with a camera.
        seed: Another seed gives other cells and other noise.

    Returns:
        A lazy Dataset in counts: the noisy ``raw`` images, their noise-free ``reference``, and the true noise model
        (``a``, ``b``, ``offset`` and ``spectrum``). For a movie sample, or with ``jitter`` or ``warp``, the reference
        has every capture; otherwise it is that of the first.

    Example:
        >>> import fmdscale as fs
        >>> movie = fs.simulate("calcium", captures=500, photons=4, jitter=1.5)
        >>> dict(movie.raw.sizes)
        {'modality': 1, 'sample': 1, 'fov': 1, 'capture': 500, 'y': 256, 'x': 256}
        >>> fs.simulate("nuclei", planes=40, captures=1).raw.squeeze().dims
        ('z', 'y', 'x')
    """
    names = sorted({samples} if isinstance(samples, str) else set(samples))
    for name in names:
        check_choice("sample", name, (*SCENES, *MOVIES, FLAT))
    check_choice("optics", optics, OPTICS)
    if min(len(names), fovs, captures, planes, *shape) < 1:
        raise InputError("There must be at least one sample, FOV, capture, plane, row and column.")
    _check_range(0, math.inf, photons=photons, background=background, gain=gain, read_noise=read_noise)
    _check_range(0, math.inf, jitter=jitter, warp=warp)
    _check_range(0, 1, bleaching=bleaching, attenuation=attenuation)
    _check_range(0, MAX_CORRELATION, correlation=correlation)
    _check_range(1, math.inf, excess_noise=excess_noise)
    check_frame_size(*shape, "simulate")
    dtype = dtype or ("uint8" if camera is None else "uint16")
    detector, sensor = Detector(gain, read_noise, offset, correlation, np.dtype(dtype).name, excess_noise), None
    if camera is not None:
        detector, sensor = _detectors(detector, read_maps(camera), shape)
    microscope = Recording(
        sample="",
        shape=(shape[0], shape[1]),
        photons=photons,
        background=background,
        bleaching=bleaching,
        jitter=jitter,
        warp=warp,
        optics=optics if planes > 1 else None,
        attenuation=attenuation,
    )
    experiment = _Experiment(detector, microscope, drift, seed, sensor)
    origin = f"simulate:{hex_digest(experiment.settings)}"
    grid = {"modality": 1, "sample": len(names), "fov": fovs}
    ids = mix(
        np.array([digest([origin, name]) for name in names], np.uint64)[None, :, None],
        np.arange(fovs, dtype=np.uint64),
    )

    def images(make: Any, inside: dict[str, int], kind: Any) -> xr.Variable:
        count = inside.get("capture", 1)
        sizes = grid | ({"z": planes} if planes > 1 else {}) | inside | {"y": shape[0], "x": shape[1]}
        own_ids = xr.Variable(FOV_DIMS, mix(ids, digest([make.__name__, count, planes])))
        lineage = Lineage(own_ids, xr.Variable(FOV_DIMS, np.full(ids.shape, count)), origin)
        return lazy_images(sizes, block_shape(sizes), kind, lineage, partial(_describe, make, names))

    noise, moving = detector.noise, jitter or warp or any(name in MOVIES for name in names)
    variables = {
        "raw": images(experiment.raw, {"capture": captures}, dtype),
        "reference": images(experiment.reference, {"capture": captures} if moving else {}, np.float32),
        **{name: float(getattr(noise, name)) for name in ("a", "b", "offset")},
        "spectrum": (SPECTRUM_DIMS, noise.spectrum),
    }
    labels = {
        "modality": np.array(["Simulated"], object),
        "sample": np.array(names, object),
        "fov": np.arange(1, fovs + 1),
    }
    return xr.Dataset(variables, labels)
