"""The interface of a denoising method. A method is a frozen dataclass whose fields are its options.

Its *domain* is the units that it works in, by default those of the variance-stabilising transform (VST).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, Protocol

import numpy as np

from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.noise.vst import anscombe, inverse_anscombe
from fmdscale.kernels.types import Array, Floats


class Prior(Protocol):
    """A learned dictionary or mixture. Each worker reads its tables from the file when it needs them."""

    @property
    def sha256(self) -> str: ...

    def __hash__(self) -> int: ...

    def tables(self) -> Mapping[str, Array]: ...


class Denoiser(ABC):
    """A denoising method. It gets tiles that are finite, contiguous, float32 and in its own domain."""

    multiple = 1  # tiles start at, and are padded to, multiples of this
    largest_tile = 2048
    splits_over_cores = True  # a lone frame is cut into a tile for each core
    blind = False  # True for a method that takes no noise model, and whose mean is left as it is
    needs_gpu = False
    # In standard deviations of the noise: where the residual starts to be put back (see `restore_spots`).
    spot_threshold = 2.2
    brightness_threshold = 0.0  # likewise, for the residual's coarse structure (see `restore_brightness`)

    @property
    @abstractmethod
    def reach(self) -> int:
        """How far away an input pixel can change an output pixel."""

    @property
    def with_context(self) -> "ContextDenoiser | None":
        """The form of the method for a frame that has neighbours, or None if it takes each frame alone."""
        return None

    @property
    def fallback(self) -> "Denoiser | None":
        """The method that takes over where this one removes more than noise (see `mend_misfit`), if any."""
        return None

    def batch_size(self, pixels: int) -> int:
        """How many frames of this size `denoise_batch` takes at once."""
        return min(max(2**16 // pixels, 1), 256)

    def check_input(self, dtype: np.dtype[Any]) -> None:  # noqa: B027
        """Refuse pixels of a type that the method cannot take."""

    def to_domain(self, pixels: Floats, noise: NoiseModel) -> Floats:
        """Convert counts to the method's units, pixel by pixel. By default, so that the noise has variance 1."""
        return anscombe(pixels, noise)

    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return inverse_anscombe(values, noise)

    def prepare(self, frame: Array, noise: NoiseModel) -> Any:
        """Compute once what `denoise` needs for all tiles of a frame. `fitting_sample` gives pixels to fit it on."""
        return noise.spectrum

    @abstractmethod
    def denoise(self, tile: Floats, prepared: Any) -> Floats: ...

    def denoise_batch(self, tiles: Sequence[Floats], prepared: Sequence[Any]) -> Sequence[Floats]:
        """Tiles of one shape, each from another frame."""
        return [self.denoise(*pair) for pair in zip(tiles, prepared, strict=True)]

    def parameters(self) -> dict[str, Any]:
        """JSON values that identify the result: they go into its recipe and its id."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]


class Context(NamedTuple):
    """A tile's aligned neighbours, averaged in groups (see `GroupMeans`), and the noise of one frame."""

    means: Floats
    counts: Floats
    noise: NoiseModel


class ContextDenoiser(Denoiser):
    """Denoises a tile with the help of its neighbours in time or depth: ``prepared`` is the tile's `Context`.

    Its domain is intensity, since means of stabilised values would be biased in dim light. The offset is taken off,
    and the unit is about one photon, or the read noise if that is larger.
    """

    multiple = 2
    brightness_threshold = 2.5

    @staticmethod
    def unit(noise: NoiseModel) -> float:
        return math.sqrt(noise.a**2 + noise.read_variance)

    def to_domain(self, pixels: Floats, noise: NoiseModel) -> Floats:
        return (pixels - np.float32(noise.offset)) / np.float32(self.unit(noise))

    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return values * np.float32(self.unit(noise)) + np.float32(noise.offset)

    @classmethod
    def noise_in_domain(cls, noise: NoiseModel) -> NoiseModel:
        unit = cls.unit(noise)
        return NoiseModel(noise.a / unit, (noise.b + noise.a * noise.offset) / unit**2, 0.0, noise.spectrum)

    def prepare(self, frame: Array, noise: NoiseModel) -> NoiseModel:
        return self.noise_in_domain(noise)
