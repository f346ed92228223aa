"""Collaborative filtering of space-time blocks, after BM4D (Maggioni, Katkovnik, Egiazarian and Foi 2013).

The paper shrinks groups of cubes in one 4-D transform. Here the time axis is shrunk first (`shrink_along_time`), and
BM3D's two stages then remove the noise that is left in each block.
"""

from dataclasses import dataclass

from fmdscale.kernels.denoise.base import Context, ContextDenoiser
from fmdscale.kernels.methods import bm4d_time
from fmdscale.kernels.methods.bm3d import Bm3d, Profile, filter_twice
from fmdscale.kernels.types import Floats

# A wider or a second search gains under 0.05 dB here. The caution is for noise that passed for change.
_PROFILES = {
    "default": Profile(9, None, sparse=False, caution=1.45),
    "fast": Profile(7, None, sparse=True, caution=1.45),
}


@dataclass(frozen=True)
class _WithNeighbours(ContextDenoiser):
    profile: Profile

    multiple = Bm3d.multiple
    largest_tile = 1024
    spot_threshold = 2.25

    @property
    def reach(self) -> int:
        return bm4d_time.REACH + self.profile.reach

    def denoise(self, tile: Floats, prepared: Context) -> Floats:
        averaged, variances = bm4d_time.shrink_along_time(tile, prepared)
        return filter_twice(averaged, prepared.noise.spectrum, self.profile, variances)


@dataclass(frozen=True)
class Bm4d(Bm3d):
    """BM3D for movies and z-stacks. A frame without neighbours gets BM3D itself."""

    @property
    def with_context(self) -> ContextDenoiser:
        return _WithNeighbours(_PROFILES[self.profile])
