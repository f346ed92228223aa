"""fmdnet as a denoising method. It runs through ONNX Runtime on a CPU, and through torch on a GPU."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import safetensors.numpy

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Source
from fmdscale.io.weights_file import WeightsFile, read_bundled
from fmdscale.kernels.denoise.base import Context, ContextDenoiser, Denoiser
from fmdscale.kernels.methods.bm3d import Bm3d
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.noise.vst import counts_photons, inverse_anscombe
from fmdscale.kernels.types import Array, Floats
from fmdscale.learned.devices import device_here, wants_gpu
from fmdscale.runtime.onnx_runner import OnnxRunner
from fmdscale.runtime.spec import check_tensors, description_of, is_safetensors, reading_weights

FMDNET_WEIGHTS = "fmdnet.safetensors"

_CONTEXT = "context."  # the names of that branch's weights start with this
_FLIPS: dict[str, list[tuple[int, ...]]] = {"default": [()], "best": [(), (-1,), (-2,), (-2, -1)]}
_GPU_BATCH_PIXELS = 2**20
_loading = threading.Lock()

Runner = Callable[..., list[Floats]]


@cache
def _shapes() -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in safetensors.numpy.load(read_bundled(FMDNET_WEIGHTS)).items()}


def _tensors(weights: WeightsFile) -> dict[str, Array]:
    """Read the weights by name. A file that does not hold fmdnet's, with or without its context branch, is refused."""
    data = weights.read()
    with reading_weights(weights):
        if not is_safetensors(data):
            raise ValueError("it is no safetensors file")
        tensors, architecture = safetensors.numpy.load(data), description_of(data)["architecture"]
        if architecture not in ("fmdnet", "fmdnet-context"):
            raise ValueError(f"it holds weights of {architecture}, not of fmdnet")
        names = [name for name in _shapes() if architecture == "fmdnet-context" or not name.startswith(_CONTEXT)]
        check_tensors(tensors, {name: _shapes()[name] for name in names})
    return tensors


@cache
def has_context(weights: WeightsFile) -> bool:
    """Whether these weights of fmdnet can use a frame's neighbours."""
    return any(name.startswith(_CONTEXT) for name in _tensors(weights))


@lru_cache(maxsize=8)
def _cpu_runner(weights: WeightsFile, branch: str) -> Runner:
    tensors = {
        name: value for name, value in _tensors(weights).items() if name.startswith(_CONTEXT) == (branch == "context")
    }
    return OnnxRunner(read_bundled(f"fmdnet-{branch}.onnx"), tensors)


@dataclass(frozen=True)
class _Branch(Denoiser):
    """What fmdnet's two branches share: loading the weights, batching, and averaging over flips."""

    weights: WeightsFile
    device: str | None
    profile: str
    needs_gpu: bool = field()

    multiple = 16
    largest_tile = 1024
    splits_over_cores = False  # the runtimes do that themselves, with no halo

    def batch_size(self, pixels: int) -> int:
        on_cpu = device_here(self.device) == "cpu"
        return super().batch_size(pixels) if on_cpu else min(max(_GPU_BATCH_PIXELS // pixels, 1), 256)

    def _runner(self, branch: str) -> Runner:
        if (device := device_here(self.device)) != "cpu":
            inference = import_module("fmdscale.nets.inference")
            runner: Runner = inference.fmdnet_runner(self.weights.sha256, self.weights.read, branch, device)
            return runner
        with _loading:
            return _cpu_runner(self.weights, branch)

    @abstractmethod
    def _run(self, tiles: Sequence[Floats], prepared: Sequence[Any], flipped: tuple[int, ...]) -> list[Floats]:
        """One pass over tiles that are flipped along these axes."""

    def denoise_batch(self, tiles: Sequence[Floats], prepared: Sequence[Any]) -> Sequence[Floats]:
        passes = [
            [np.flip(result, axes) for result in self._run([np.flip(tile, axes) for tile in tiles], prepared, axes)]
            for axes in _FLIPS[self.profile]
        ]
        return passes[0] if len(passes) == 1 else list(np.mean(passes, axis=0))

    def denoise(self, tile: Floats, prepared: Any) -> Floats:
        return self.denoise_batch([tile], [prepared])[0]

    def parameters(self) -> dict[str, Any]:
        return {"weights": self.weights.sha256, "profile": self.profile}


@dataclass(frozen=True)
class _InContext(_Branch, ContextDenoiser):
    """fmdnet's branch for a frame that has neighbours in time or depth."""

    reach = 96  # it sees twice as far, but a pixel beyond this changes a result by a thousandth of the noise

    def _run(self, tiles: Sequence[Floats], prepared: Sequence[Context], flipped: tuple[int, ...]) -> list[Floats]:
        # A flip also swaps the pixels inside each 2x2 block, which lie along the second axis.
        swapped = np.flip(np.arange(4).reshape(2, 2), flipped).ravel() if flipped else slice(None)
        return self._runner("context")(
            tiles,
            [np.flip(context.means, flipped)[:, swapped] for context in prepared],
            [np.flip(context.counts, flipped) for context in prepared],
            [np.full((1, 1, 1), context.noise.a) for context in prepared],
            [np.full((1, 1, 1), context.noise.b) for context in prepared],
            [context.noise.spectrum for context in prepared],
        )


@dataclass(frozen=True)
class _Alone(_Branch):
    """fmdnet's branch for a frame alone, which works on the stabilised image."""

    takes_context: bool

    reach = 208

    @property
    def with_context(self) -> ContextDenoiser | None:
        return _InContext(self.weights, self.device, self.profile, self.needs_gpu) if self.takes_context else None

    @property
    def fallback(self) -> Denoiser:
        return Bm3d()

    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return inverse_anscombe(values, noise, "algebraic")  # it was trained to be unbiased through this

    def prepare(self, frame: Array, noise: NoiseModel) -> NoiseModel:
        return noise

    def _run(self, tiles: Sequence[Floats], prepared: Sequence[NoiseModel], flipped: tuple[int, ...]) -> list[Floats]:
        has_level = [np.full((1, 1, 1), counts_photons(noise)) for noise in prepared]
        return self._runner("frame")(tiles, [noise.spectrum for noise in prepared], has_level)


def fmdnet(weights: Source | None = None, device: str | None = None, profile: str = "default") -> Denoiser:
    """With no ``device``, each task uses a GPU if it finds one. ``profile="best"`` averages four flipped passes."""
    if profile not in _FLIPS:
        raise InputError(
            f"Unknown profile {profile!r}. fmdnet has: {', '.join(_FLIPS)}. For 'fast', choose the method bm3d."
        )
    file = WeightsFile.of(weights, FMDNET_WEIGHTS)
    return _Alone(file, device, profile, device is not None and wants_gpu(device), has_context(file))
