"""Collaborative filtering of space-time blocks, after BM4D (Maggioni, Katkovnik, Egiazarian and Foi 2013).

The paper shrinks groups of cubes in one 4-D transform. Here each block is first shrunk along time, and BM3D's two
stages then remove the noise that is left in it.
"""

from dataclasses import dataclass

from fmdscale.kernels.denoise.base import Context, ContextDenoiser
from fmdscale.kernels.methods.bm3d import Bm3d, Profile, filter_twice
from fmdscale.kernels.methods.bm4d_details import as_blocks, excess_energies, shrink_details
from fmdscale.kernels.methods.bm4d_gains import REACH, gains_of, pooling_for
from fmdscale.kernels.types import Floats

_CAUTION = 1.75  # the first stage assumes more noise, since some was mistaken for change and kept
# A second search gains nothing here. Radii of 15 and 16 lose matches, since rows then fall in step with the buckets.
_PROFILES = {"default": Profile(17, None, False, _CAUTION), "fast": Profile(7, None, True, _CAUTION)}


def shrink_along_time(tile: Floats, context: Context) -> tuple[Floats, Floats]:
    """Average each block over as much of its context as shows the same scene. See `shrink_details` for the result."""
    blocks, pooling = as_blocks(tile, context), pooling_for(context.noise.spectrum.astype(float).tobytes())
    return shrink_details(blocks, gains_of(excess_energies(blocks, pooling)))


@dataclass(frozen=True)
class _WithNeighbours(ContextDenoiser):
    """``bm4d`` for a frame that has neighbours: average it along time where the scene holds still, then run BM3D."""

    profile: Profile

    multiple = Bm3d.multiple
    largest_tile = 1024
    spot_threshold = 2.25
    brightness_threshold = 2.0

    @property
    def reach(self) -> int:
        return REACH + self.profile.reach

    def denoise(self, tile: Floats, prepared: Context) -> Floats:
        averaged, variances = shrink_along_time(tile, prepared)
        return filter_twice(averaged, prepared.noise.spectrum, self.profile, variances)


@dataclass(frozen=True)
class Bm4d(Bm3d):
    """The method ``bm4d``, for movies and z-stacks. A frame without neighbours gets BM3D."""

    @property
    def with_context(self) -> ContextDenoiser:
        return _WithNeighbours(_PROFILES[self.profile])
