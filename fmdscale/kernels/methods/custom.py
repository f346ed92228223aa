"""Running a user's own function as a denoising method. It must remove Gaussian noise of variance 1."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.types import Array, Floats, as_floats
from fmdscale.schema import MAX_FRAME_PIXELS


@dataclass(frozen=True)
class Custom(Denoiser):
    """A user's function as a method.

    ``halo`` is how many pixels away it looks; without that it gets whole frames, never tiles. Without a ``version``, a
    saved result is never resumed, since nothing shows that the function is the same as before.
    """

    function: Callable[[Array], Array]
    halo: int | None = None
    version: str = field(default_factory=lambda: f"unversioned-{uuid.uuid4().hex}")

    @property
    def reach(self) -> int:
        return MAX_FRAME_PIXELS if self.halo is None else self.halo

    @property
    def largest_tile(self) -> int:  # type: ignore[override]
        return MAX_FRAME_PIXELS if self.halo is None else Denoiser.largest_tile

    def denoise(self, tile: Floats, prepared: Any) -> Floats:
        result = np.asarray(self.function(tile))
        if result.shape != tile.shape:
            raise InputError(
                f"The denoiser was given a frame of shape {tile.shape}, but returned shape {result.shape}."
            )
        if not np.isfinite(result).all():
            raise InputError("The denoiser returned NaN or infinity for a finite frame.")
        return as_floats(result)

    def parameters(self) -> dict[str, Any]:
        name = getattr(getattr(self.function, "func", self.function), "__qualname__", type(self.function).__name__)
        return {"function": name, "halo": self.halo, "version": self.version}
