"""What a denoising method declares. A method is a frozen dataclass whose fields are its options."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Protocol

import numpy as np

from fmdscale.kernels.noise.model import NoiseModel
from fmdscale.kernels.noise.vst import anscombe, inverse_anscombe
from fmdscale.kernels.types import Array, Floats


class Prior(Protocol):
    """Learned tables, which are read where they are used."""

    @property
    def sha256(self) -> str: ...

    def __hash__(self) -> int: ...

    def tables(self) -> Mapping[str, Array]: ...


class Denoiser(ABC):
    """Denoises tiles that are finite, contiguous, float32 and in the method's own domain."""

    multiple = 1  # tiles start at, and are padded to, multiples of this
    largest_tile = 2048
    splits_over_cores = True  # a lone frame is cut into a tile for each core
    blind = False  # True for a method that takes no noise model, and whose mean is left as it is
    needs_gpu = False
    # In standard deviations of the noise: where the residual starts to be put back (see `restore_spots`).
    # A method that leaves under a fiftieth of the noise's variance loses least with 2.75.
    spot_threshold = 2.0

    @property
    @abstractmethod
    def reach(self) -> int:
        """How far away an input pixel can change an output pixel."""

    def batch_size(self, pixels: int) -> int:
        """How many frames of this size `denoise_batch` takes at once."""
        return min(max(2**16 // pixels, 1), 256)

    def check_input(self, dtype: np.dtype[Any]) -> None:  # noqa: B027
        """Refuse pixels of a type that the method cannot take."""

    def to_domain(self, pixels: Floats, noise: NoiseModel) -> Floats:
        """Map each pixel alone. By default, to noise of unit variance."""
        return anscombe(pixels, noise)

    def from_domain(self, values: Floats, noise: NoiseModel) -> Floats:
        return inverse_anscombe(values, noise)

    def prepare(self, frame: Array, noise: NoiseModel) -> Any:
        """What all tiles of a frame share. ``denoising.fitting_sample`` gives pixels to fit it on."""
        return noise.spectrum

    @abstractmethod
    def denoise(self, tile: Floats, prepared: Any) -> Floats: ...

    def denoise_batch(self, tiles: Sequence[Floats], prepared: Sequence[Any]) -> Sequence[Floats]:
        """Tiles of one shape, each from another frame."""
        return [self.denoise(*pair) for pair in zip(tiles, prepared, strict=True)]

    def parameters(self) -> dict[str, Any]:
        """JSON values that identify the result: they go into its recipe and its id."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
