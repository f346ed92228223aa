"""Noise from differences between captures of a still scene, and tests that the scene is still and the noise new."""

from collections.abc import Sequence

import numpy as np

from fmdscale.kernels.estimators.correlation import is_short_range
from fmdscale.kernels.estimators.curves import curve_of, fitted_variance, level_error
from fmdscale.kernels.estimators.dct import RING, block_spectra, ring_sums
from fmdscale.kernels.estimators.evidence import Evidence, level_curve
from fmdscale.kernels.estimators.field import BlockSpectra, brightness, ring_mean
from fmdscale.kernels.estimators.ranks import ascending, median, quantile
from fmdscale.kernels.estimators.subset import RUN, sampled_rows
from fmdscale.kernels.transforms import BLOCK
from fmdscale.kernels.types import Array, Floats

# Over this, captures differ by so much more than their noise that the scene is not still.
MOVING = 0.1
SHARED = 1.5  # over this `persistence`, differences hide noise

_SHARING_PIXELS = 2**14
_MOTION_SCALES = 1.5  # unequal sums at coarse over fine scales: 1 for shared noise, or a little more if it is rounded
_QUIET_SHARE = 0.3
_FEWEST_BLOCKS = 16
_FEWEST_PHOTONS = 0.5  # a pixel
_STRUCK = 5  # times the variance: a block that a cosmic ray hit
_ALIKE = 1.15  # coarse over middle frequencies in the brightest blocks, against all blocks
_AGREED = 1.3  # coarse noise in all blocks, over that in quiet blocks alone
_FEWEST_FOR_PROOF = 256  # blocks
_GAUSSIAN_SCATTER = 0.607  # of the logarithm of a mean of 9 squares over one of 18
_CERTAIN = 1.3  # an excess over the noise model that no error of the model explains


def _quietest(scores: Array) -> Array:
    return ascending(scores)[: max(int(_QUIET_SHARE * len(scores)), _FEWEST_BLOCKS)]


def persistence(field: BlockSpectra) -> float:
    """The energy of the slowest change in time over that of the fastest, at fine scales in quiet blocks.

    It is 1 if each frame's noise is new, and more where frames share noise, as running means do.
    """
    fast, slow = (ring_mean(rings, 7, 14) for rings in (field.rings, field.slow))
    quiet = _quietest(ring_mean(field.still, 1, 3) / np.maximum(ring_mean(field.still, 4, 14), 1e-30))
    return median(slow[quiet] / np.maximum(fast[quiet], 1e-30))


def slides(run: Sequence[Floats]) -> bool:
    """Whether a small shift of the scene explains most of the change from a run's first frame to its last."""
    rows = sampled_rows(len(run[0]), run[0].shape[1], _SHARING_PIXELS, BLOCK)
    first, last = (frame[rows].astype(np.float64) for frame in (run[0], run[-1]))
    terms = np.stack([last - first, *np.gradient(first + last)]).reshape(3, -1)
    products = np.einsum("ip,jp->ij", *[terms[:, np.isfinite(terms).all(axis=0)]] * 2)
    return bool(products[0, 1:] @ np.linalg.pinv(products[1:, 1:]) @ products[0, 1:] > products[0, 0] / 3)


def shared_noise(run: Sequence[Floats]) -> float:
    """How unequally four frames of a still scene share their noise, as overlapping means do. 0 if not clearly at all.

    Four frames form two pairs in three ways. With independent noise, the two pairs' squared differences add up to
    the same in each way, however noisy each frame is. Motion also makes the sums unequal, but far more at coarse
    scales in busy blocks than at fine scales in quiet ones.
    """
    if len(run) < RUN:
        return 0.0
    rows = sampled_rows(len(run[0]), run[0].shape[1], _SHARING_PIXELS, BLOCK)
    spectra = np.array([block_spectra(frame[rows]) for frame in run])
    spectra = spectra[:, np.isfinite(spectra[..., 0]).all(axis=0)]
    spectra /= brightness(spectra[..., 0].astype(np.float64))[:, None, None]
    a, b, c, d = spectra
    sums = np.array([ring_sums((a - x) ** 2 + (y - z) ** 2) for x, y, z in ((b, c, d), (c, b, d), (d, b, c))])
    coarse, fine = sums[:, 1:4].sum(axis=1), sums[:, 4:].sum(axis=1)
    varies = np.flatnonzero(coarse.all(axis=0) & fine.all(axis=0))
    if len(varies) < 2 * _FEWEST_BLOCKS:
        return 0.0
    still = ring_sums((a + b + c + d)[varies] ** 2)
    quiet, busy = np.array_split(varies[ascending(ring_mean(still, 1, 3) / (ring_mean(still, 4, 14) + 1e-30))], 2)
    coarse, fine = coarse[:, busy] / coarse[:, busy].mean(axis=0), fine[:, quiet] / fine[:, quiet].mean(axis=0)
    high, low = fine.mean(axis=1).argmax(), fine.mean(axis=1).argmin()
    coarse, fine = coarse[high] - coarse[low], fine[high] - fine[low]
    is_clear = fine.mean() > MOVING + 2 * fine.std() / np.sqrt(len(quiet))
    return float(fine.mean()) if is_clear and coarse.mean() < _MOTION_SCALES * fine.mean() else 0.0


def motion(near: BlockSpectra, far: BlockSpectra | None, variance: Array, gain: float) -> float:
    """By what share captures differ more than noise explains, close in time or far apart.

    Motion hardly reaches the finest scale, nor blocks without structure. The first gives the noise's strength by
    level, and the second its share at each frequency. Faint spots that move show at coarse scales alone.
    ``variance`` is the noise model's for each block of ``near``, and ``gain`` its slope.
    """
    curve = level_curve(near.levels, near.levels, ring_mean(near.slow, 7, 14), 36, 0 * near.low, 0 * near.high)
    if len(curve) == 0:
        return np.nan
    curve = curve[np.argsort(curve[:, 0], kind="stable")]
    scale = np.interp(near.levels, curve[:, 0], curve[:, 1])
    # In a block with a few photons, they are its structure and its noise at once.
    is_lit = variance >= min(_FEWEST_PHOTONS * gain**2, quantile(variance, 0.7))
    quiet = np.flatnonzero(is_lit)[_quietest((ring_mean(near.still, 1, 3) / scale)[is_lit])]
    fine = ring_mean(near.slow, 7, 14) / scale

    def excess(field: BlockSpectra, last_ring: int) -> float:
        noise = fine.mean() * (ring_mean(near.slow, 1, last_ring) / scale)[quiet].sum() / max(fine[quiet].sum(), 1e-30)
        energy = ring_mean(field.slow, 1, last_ring) / np.interp(field.levels, curve[:, 0], curve[:, 1])
        return float(energy.mean() / max(noise, 1e-30) - 1 - 1 / np.sqrt(len(quiet)))

    return max(0.0, excess(near, 3), *(excess(field, 14) for field in (near, far) if field))


def unexplained(field: BlockSpectra, variance: Array) -> float:
    """The share by which changes exceed the model's variance, or 0. It finds a scene that changes everywhere alike."""
    ratio = median(ring_mean(field.slow, 1, 14) / variance)
    return ratio - 1 if ratio > _CERTAIN else 0.0


def _is_all_noise(field: BlockSpectra, variance: Array, spectrum: Array) -> bool:
    """Whether differences show every sign of noise at coarse scales, which a changing scene cannot do at once.

    They are small beside a still scene, as large from frame to frame as over a run, Gaussian, and in one
    proportion to the finer scales from dark to bright.
    """
    fast, slow, still = (ring_mean(rings, 1, 3) / variance for rings in (field.rings, field.slow, field.still))
    if len(fast) < _FEWEST_FOR_PROOF or still.mean() < 2 * fast.mean() or slow.mean() > _ALIKE * fast.mean():
        return False
    whitened = ring_sums(field.spectra**2, 1 / np.maximum(spectrum, 1e-6)) / variance
    coarse, middle, fine = (ring_mean(whitened, *rings) for rings in ((1, 3), (4, 6), (7, 9)))
    parts = np.array_split(ascending(field.surroundings), 4)
    ratios = np.array([coarse[part].sum() / fine[part].sum() for part in parts])
    scatter = np.std(np.log((coarse + 1e-9) / (middle + 1e-9))) / _GAUSSIAN_SCATTER
    return bool(ratios.max() < _ALIKE**2 * ratios.min() and scatter < _ALIKE and np.std(coarse) < 0.6 * coarse.mean())


def measure_still(field: BlockSpectra, doubted: Evidence, variance: Array) -> Evidence | None:
    """Measure a still scene in every block and frequency. None if some of them may show the scene changing.

    That is more precise than ``doubted``, the evidence of quiet blocks alone, by which each block has ``variance``.
    """
    energy, kept = ring_mean(field.rings, 1, 14), np.ones(len(variance), bool)
    for _ in range(2):
        curve = curve_of(field, energy, 63.0 * kept, variance * doubted.spectrum[0, 0])
        if len(curve) == 0:
            return None
        fitted = fitted_variance(curve, field, doubted.level_error, doubted.darkest)[0]
        if (kept := energy < _STRUCK * fitted).all():
            break
    # Blocks count by their variance, up to that of the scene's middle: the dark ones matter least.
    weight = (kept / np.maximum(fitted, fitted.mean())).astype(np.float32)
    spectrum = np.einsum("bk,bk,b->k", field.spectra, field.spectra, weight).astype(np.float64)
    spectrum[0] = min(spectrum[0], 1.5 * spectrum[RING == 1].max())  # uneven flicker is not noise
    spectrum /= spectrum.mean()
    # Even weight for each frequency makes the most of correlated noise.
    evenly = (RING > 0) / (spectrum + 0.3)
    energy = ring_sums(field.spectra**2, evenly).sum(axis=0) / (evenly * spectrum).sum()
    curve = curve_of(field, energy, (evenly * spectrum).sum() * kept, fitted * spectrum[0])
    if len(curve) == 0:
        return None

    # What moves is bright, and shows at coarse scales first. Noise has one spectrum at every level.
    bright = ascending(np.where(kept, field.levels, -np.inf))[-len(kept) // 12 :]
    whitened = ring_sums(field.spectra[bright] ** 2, 1 / np.maximum(spectrum, 1e-6))
    is_alike = ring_mean(whitened, 1, 3).sum() < (_ALIKE + 1 / np.sqrt(len(bright))) * ring_mean(whitened, 4, 9).sum()
    coarse = (RING >= 1) & (RING <= 3)
    excess = median(fitted / variance) * spectrum[coarse].mean() / doubted.spectrum.ravel()[coarse].mean()
    if not is_alike or (excess > _AGREED and not (is_short_range(spectrum) and _is_all_noise(field, fitted, spectrum))):
        return None
    if (doubted.spectrum == 1).all() and spectrum[1:].std() < 1.5 * np.sqrt(2 / kept.sum()):
        curve[:, 1], spectrum = curve[:, 1] * spectrum[1:].mean(), np.ones(RING.size)
    error = level_error(field, fitted * spectrum[0])
    return Evidence("stack", curve, error, spectrum.reshape(BLOCK, BLOCK), darkest=doubted.darkest)
