"""BM3D (Dabov, Foi, Katkovnik and Egiazarian 2007), with a variance for each coefficient."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fmdscale.errors import InputError
from fmdscale.kernels.denoise.base import Denoiser
from fmdscale.kernels.methods.collaborative import GROUP, filter_groups
from fmdscale.kernels.methods.matching import match_blocks
from fmdscale.kernels.methods.patches import correlatedness, whitened
from fmdscale.kernels.noise.model import in_basis
from fmdscale.kernels.transforms import BLOCK, HAAR
from fmdscale.kernels.types import Array, Floats, as_floats


class Profile(NamedTuple):
    """A trade of quality against speed: how far each stage searches for similar blocks, in pixels."""

    first_radius: int
    second_radius: int | None  # None: keep the first stage's matches
    sparse: bool  # filter only every other group
    caution: float = 1.0  # multiplies the variance in the first stage

    @property
    def reach(self) -> int:
        return 2 * self.first_radius + 2 * (self.second_radius or self.first_radius) + 2 * BLOCK


_PROFILES = {"default": Profile(19, 17, sparse=False), "fast": Profile(9, None, sparse=True)}


class _Settings(NamedTuple):
    """How hard the two stages shrink, and how the images that they match blocks on are made."""

    mean_threshold: float  # in standard deviations, for a group's mean block
    threshold: float
    mean_wiener: float  # times the variance
    wiener: float
    # Matching on the basic estimate alone favours overlapping blocks, whose noise does not average out.
    noise_in_guide: float
    whitening: float  # share of the 3x3 mean that is taken from the guide


# Correlated noise has few degrees of freedom in a block, so matching finds blocks with like noise,
# which then passes for signal. Matching on a whitened guide and shrinking harder gains about 2 dB.
_WHITE = _Settings(3.3, 3.05, 0.4, 0.5, 0.58, 0.0)
_CORRELATED = _Settings(4.6, 3.2, 3.0, 1.5, 0.55, 0.85)

_LEAST_VARIANCE = 1e-4


class _Tuning(NamedTuple):
    """The settings for one spectrum, as the kernels take them."""

    settings: _Settings
    in_haar: Floats
    thresholds: Floats
    in_dct: Floats
    strengths: Floats


@lru_cache(maxsize=64)
def _tuning(spectrum_bytes: bytes) -> _Tuning:
    spectrum = np.frombuffer(spectrum_bytes).reshape(BLOCK, BLOCK)
    share, variance = correlatedness(spectrum), np.maximum(spectrum, _LEAST_VARIANCE).T
    settings = _Settings(*(white + share * (other - white) for white, other in zip(_WHITE, _CORRELATED, strict=True)))
    thresholds = np.array([settings.mean_threshold**2, settings.threshold**2], np.float32)
    strengths = np.array([settings.mean_wiener, settings.wiener], np.float32)
    in_haar, in_dct = as_floats(in_basis(variance, HAAR)[None]), as_floats(variance[None])
    return _Tuning(settings, in_haar, thresholds, in_dct, strengths)


def filter_twice(tile: Floats, spectrum: Array, profile: Profile, variances: Floats | float = 1.0) -> Floats:
    """Run BM3D's two stages on a tile: hard thresholding, then Wiener filtering.

    ``variances`` multiplies the noise's spectrum, and may differ from block to block (see `filter_groups`).
    """
    radius, second_radius, sparse, caution = profile
    settings, in_haar, thresholds, in_dct, strengths = _tuning(spectrum.astype(float).tobytes())
    matches = match_blocks(whitened(tile, settings.whitening), radius, GROUP)
    basic = filter_groups(tile, tile, matches, radius, in_haar * variances, caution * thresholds, False, sparse)
    if second_radius:
        guide = basic + settings.noise_in_guide * whitened(tile - basic, settings.whitening)
        radius, matches = second_radius, match_blocks(guide, second_radius, GROUP)
    return filter_groups(tile, basic, matches, radius, in_dct * variances, strengths, True, sparse)


@dataclass(frozen=True)
class Bm3d(Denoiser):
    """The method ``bm3d``. ``profile="fast"`` searches less far and only once, and filters every other group."""

    profile: str = "default"

    multiple = 16

    def __post_init__(self) -> None:
        if self.profile not in _PROFILES:
            raise InputError(f"bm3d has no profile {self.profile!r}. Choose from: {', '.join(_PROFILES)}.")

    @property
    def reach(self) -> int:
        return _PROFILES[self.profile].reach

    def denoise(self, tile: Floats, prepared: Array) -> Floats:
        return filter_twice(tile, prepared, _PROFILES[self.profile])
