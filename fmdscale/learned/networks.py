"""Networks as denoising methods."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from fmdscale.cluster.placement import has_gpu_worker, may_use_gpu
from fmdscale.cluster.schedulers import current_client
from fmdscale.errors import InputError
from fmdscale.io.storage.location import Source
from fmdscale.io.weights_file import WeightsFile, read_bundled
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.noise.vst import counts_photons, inverse_anscombe
from fmdscale.kernels.types import Array, Floats
from fmdscale.nets.devices import Device, find_device
from fmdscale.nets.inference import Runner, runner_for
from fmdscale.nets.noise_estimator import measure_with_network
from fmdscale.nets.weights import Spec, decode_weights

FMDNET_WEIGHTS = "fmdnet.safetensors"
_GPU_BATCH_FACTOR = 32


def device_here(device: str | None) -> Device:
    """The device asked for, or else the best one that this process may use."""
    return find_device(device or (None if may_use_gpu() else "cpu"))


@dataclass(frozen=True)
class _Network(Denoiser):
    weights: WeightsFile
    spec: Spec
    device: str | None
    needs_gpu: bool = field()

    largest_tile = 1024
    splits_over_cores = False  # torch does that itself, with no halo

    @property
    def reach(self) -> int:
        return self.spec.halo

    @property
    def multiple(self) -> int:  # type: ignore[override]
        return self.spec.multiple

    def batch_size(self, pixels: int) -> int:
        return super().batch_size(-(-pixels // _GPU_BATCH_FACTOR) if self.needs_gpu else pixels)

    @property
    def _runner(self) -> Runner:
        device = device_here(self.device)
        return runner_for(self.weights.sha256, device, lambda: decode_weights(self.weights.read(), self.weights))

    def denoise(self, tile: Floats, prepared: Any) -> Floats:
        return self.denoise_batch([tile], [prepared])[0]

    def parameters(self) -> dict[str, Any]:
        return {"weights": self.weights.sha256}


@dataclass(frozen=True)
class _FmdNet(_Network):
    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return inverse_anscombe(values, noise, "algebraic")  # it was trained to be unbiased through this

    def prepare(self, frame: Array, noise: NoiseModel) -> NoiseModel:
        return noise

    def denoise_batch(self, tiles: Sequence[Floats], prepared: Sequence[NoiseModel]) -> Sequence[Floats]:
        has_level = np.reshape([counts_photons(noise) for noise in prepared], (-1, 1, 1, 1))
        return self._runner(tiles, np.array([noise.spectrum for noise in prepared]), has_level)


@dataclass(frozen=True)
class _BlindNetwork(_Network):
    data_range: float | None

    blind = True

    def to_domain(self, pixels: Floats, noise: NoiseModel) -> Floats:
        return pixels * np.float32(255 / self.data_range) if self.data_range else pixels

    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return values * np.float32(self.data_range / 255) if self.data_range else values

    def prepare(self, frame: Array, noise: NoiseModel) -> None:
        if not self.spec.eight_bit or self.data_range:
            return
        low, high = np.fmin.reduce(frame, axis=None), np.fmax.reduce(frame, axis=None)
        if low < 0 or high > 255 or (low < high <= 1 and (frame % 1 > 0).any()):
            raise self._not_eight_bit(f"a frame goes from {low:g} to {high:g}")

    def check_input(self, dtype: np.dtype[Any]) -> None:
        if self.spec.eight_bit and not self.data_range and dtype.kind != "f" and dtype != np.uint8:
            raise self._not_eight_bit(f"the images are {dtype}")

    def _not_eight_bit(self, found: str) -> InputError:
        return InputError(
            f"{self.weights} expects 8-bit counts, but {found}. "
            "Give the value that stands for 255 as data_range (--data-range)."
        )

    def denoise_batch(self, tiles: Sequence[Floats], prepared: Sequence[None]) -> Sequence[Floats]:
        return self._runner(tiles)

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"data_range": self.data_range}


def wants_gpu(device: str | None) -> bool:
    """Without a cluster, a GPU that is asked for and missing is an error at once."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"Unknown device {device!r}. Choose from: cpu, cuda, cuda:N.")
    if current_client() is None:
        return find_device(device).type == "cuda"
    return has_gpu_worker(current_client()) if device is None else device != "cpu"


@cache
def _spec_of(weights: WeightsFile) -> Spec:
    return decode_weights(weights.read(), weights)[1]


def checked_spec(weights: WeightsFile, model: str, any_variant: bool = False) -> Spec:
    spec = _spec_of(weights)
    if (spec.architecture.partition("-")[0] if any_variant else spec.architecture) != model:
        raise InputError(f"{weights} holds weights of {spec.architecture}, not of {model}.")
    return spec


def _checked(method: str, weights: WeightsFile, device: str | None) -> tuple[WeightsFile, Spec, str | None, bool]:
    return weights, checked_spec(weights, method, any_variant=True), device, wants_gpu(device)


def _blind(method: str, weights: Source, device: str | None, data_range: float | None) -> Denoiser:
    if data_range is not None and not data_range > 0:
        raise InputError(f"data_range is {data_range}, but must be positive.")
    network = _BlindNetwork(*_checked(method, WeightsFile.of(weights), device), data_range)
    if data_range and not network.spec.eight_bit:
        raise InputError(f"{network.weights} takes images in the units that it was trained on, and no data_range.")
    return network


def fmdnet(weights: Source | None = None, device: str | None = None) -> Denoiser:
    return _FmdNet(*_checked("fmdnet", WeightsFile.of(weights, FMDNET_WEIGHTS), device))


def dncnn(weights: Source, device: str | None = None, data_range: float | None = None) -> Denoiser:
    return _blind("dncnn", weights, device, data_range)


def n2n(weights: Source, device: str | None = None, data_range: float | None = None) -> Denoiser:
    return _blind("n2n", weights, device, data_range)


@cache
def _noise_network() -> Any:
    return decode_weights(read_bundled("noise-cnn.safetensors"), "noise-cnn")[0].eval()


def measure_cnn(stack: Array) -> Evidence:
    return measure_with_network(stack, _noise_network())
