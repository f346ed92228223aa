"""The papers' networks: DnCNN and Noise2Noise as denoising methods, and the CNN that estimates noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.io.storage.location import Source
from fmdscale.io.weights_file import WeightsFile, read_bundled
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.estimators.evidence import Evidence
from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.types import Array, Floats
from fmdscale.learned.devices import device_here, wants_gpu
from fmdscale.nets.devices import find_device
from fmdscale.nets.inference import Runner, runner_for
from fmdscale.nets.noise_estimator import measure_with_network
from fmdscale.nets.weights import decode_weights
from fmdscale.runtime.spec import Spec

_GPU_BATCH_FACTOR = 32


@dataclass(frozen=True)
class _Network(Denoiser):
    """DnCNN or Noise2Noise as a denoising method. It takes no noise model."""

    weights: WeightsFile
    spec: Spec
    device: str | None
    needs_gpu: bool = field()
    data_range: float | None

    blind = True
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
        device = find_device(device_here(self.device))
        return runner_for(self.weights.sha256, device, lambda: decode_weights(self.weights.read(), self.weights))

    def denoise(self, tile: Floats, prepared: Any) -> Floats:
        return self.denoise_batch([tile], [prepared])[0]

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
        return {"weights": self.weights.sha256, "data_range": self.data_range}


@cache
def _spec_of(weights: WeightsFile) -> Spec:
    return decode_weights(weights.read(), weights)[1]


def checked_spec(weights: WeightsFile, model: str, any_variant: bool = False) -> Spec:
    spec = _spec_of(weights)
    if (spec.architecture.partition("-")[0] if any_variant else spec.architecture) != model:
        raise InputError(f"{weights} holds weights of {spec.architecture}, not of {model}.")
    return spec


def _blind(method: str, weights: Source, device: str | None, data_range: float | None) -> Denoiser:
    if data_range is not None and not data_range > 0:
        raise InputError(f"data_range is {data_range}, but must be positive.")
    file = WeightsFile.of(weights)
    network = _Network(file, checked_spec(file, method, any_variant=True), device, wants_gpu(device), data_range)
    if data_range and not network.spec.eight_bit:
        raise InputError(f"{network.weights} takes images in the units that it was trained on, and no data_range.")
    return network


def dncnn(weights: Source, device: str | None = None, data_range: float | None = None) -> Denoiser:
    return _blind("dncnn", weights, device, data_range)


def n2n(weights: Source, device: str | None = None, data_range: float | None = None) -> Denoiser:
    return _blind("n2n", weights, device, data_range)


@cache
def _noise_network() -> Any:
    return decode_weights(read_bundled("noise-cnn.safetensors"), "noise-cnn")[0].eval()


def measure_cnn(stack: Array) -> Evidence:
    return measure_with_network(stack, _noise_network())
