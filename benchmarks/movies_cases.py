"""Dim movies and volumes with a known truth, and what a scientist would measure in them."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import fft, ndimage
from scipy.spatial import KDTree

from fmdscale.kernels.simulation.detector import Detector
from fmdscale.kernels.simulation.recording import Recording
from fmdscale.kernels.simulation.scenes import SCENES

CAMERA = Detector(gain=2.0, read_noise=2.6, offset=100, correlation=0, dtype="uint16")
RESAMPLED = Detector(gain=2.0, read_noise=2.6, offset=100, correlation=0.35, dtype="uint16")
PMT = Detector(gain=40, read_noise=5, offset=60, correlation=0, dtype="uint16", excess_noise=1.3)

# The sample, the axis and length, the frame's side, mean photons a pixel, the detector, and further settings.
CASES = {
    "calcium": ("calcium", "capture", 160, 80, 1.5, PMT, {}),
    "calcium, dim": ("calcium", "capture", 160, 80, 0.5, PMT, {}),
    "calcium, jitter": ("calcium", "capture", 96, 96, 1.5, PMT, {"jitter": 1.5}),
    "calcium, warp": ("calcium", "capture", 64, 128, 4, PMT, {"jitter": 1, "warp": 1.2}),
    "voltage": ("voltage", "capture", 160, 80, 8, CAMERA, {}),
    "diffusion": ("diffusion", "capture", 48, 112, 3, CAMERA, {}),
    "blinking": ("blinking", "capture", 48, 112, 3, CAMERA, {}),
    "organelles": ("organelles", "capture", 48, 112, 2, CAMERA, {}),
    "still, bleaching": ("filaments", "capture", 48, 96, 2, CAMERA, {"bleaching": 0.01}),
    "drift, correlated": ("mitochondria", "capture", 48, 96, 3, RESAMPLED, {"drift": (0.9, -0.6)}),
    "unrelated": (None, "capture", 30, 112, 5, CAMERA, {}),
    "nuclei, z": ("nuclei", "z", 48, 96, 1.5, PMT, {"optics": "confocal", "attenuation": 0.015}),
    "filaments, z": ("filaments", "z", 48, 96, 1, PMT, {"optics": "confocal", "attenuation": 0.015}),
    "widefield, z": ("puncta", "z", 48, 96, 10, CAMERA, {"optics": "widefield"}),
}
_FIRST_SEED = 900
_SPOT_RADIUS = 3  # pixels


class Case(NamedTuple):
    name: str
    counts: xr.DataArray
    photons: np.ndarray  # the truth
    detector: Detector
    cells: np.ndarray | None = None  # labels, where the cells hold still
    spots: list | None = None  # each frame's (y, x)

    @property
    def noise(self):
        """The true model."""
        a, b, offset, spectrum = self.detector.noise
        spectrum = (("frequency_y", "frequency_x"), spectrum)
        return xr.Dataset({"a": float(a), "b": float(b), "offset": float(offset), "spectrum": spectrum})

    def in_photons(self, counts):
        return (np.asarray(counts, float) - self.detector.offset) / self.detector.gain


def make_case(name, scale=1):
    """``scale`` multiplies the frame's side."""
    sample, axis, length, side, mean, detector, settings = CASES[name]
    side *= scale
    seed, known = _FIRST_SEED + list(CASES).index(name), {}
    if sample is None:
        samples = np.resize(list(SCENES), length)
        photons = np.concatenate([Recording(s, (side, side), 930 + i).movie(1, mean) for i, s in enumerate(samples)])
    else:
        recording = Recording(sample, (side, side), seed, **settings)
        photons = (recording.volume if axis == "z" else recording.movie)(length, mean)
        if recording.cells is not None and not settings:
            known["cells"] = recording.cells
        if recording.spots(0) is not None:
            known["spots"] = [recording.spots(capture) for capture in range(length)]
    rng = np.random.default_rng(seed)
    counts = np.stack([detector.capture(frame, rng) for frame in photons])
    return Case(name, xr.DataArray(counts, dims=(axis, "y", "x")), photons.astype(float), detector, **known)


def best_blur(case):
    """The Gaussian blur along all three axes that comes nearest to the truth, found on the cosine transform."""
    noisy, truth = (
        fft.dctn(movie, norm="ortho") for movie in (case.counts.values * 1.0, case.detector.expected(case.photons))
    )
    sigmas = np.geomspace(0.1, 40, 48)
    along_t, along_y, along_x = (np.exp(-0.5 * np.outer(sigmas, np.pi * np.arange(n) / n) ** 2) for n in noisy.shape)

    def total(values, power):
        spatial = np.einsum("tyx,sy,sx->ts", values, along_y**power, along_x**power, optimize=True)
        return along_t**power @ spatial

    errors = total(noisy**2, 2) - 2 * total(noisy * truth, 1)
    t, s = np.unravel_index(errors.argmin(), errors.shape)
    return fft.idctn(noisy * along_t[t, :, None, None] * np.outer(along_y[s], along_x[s]), norm="ortho")


def snr(case, photons):
    return 10 * np.log10(np.mean(case.photons**2) / np.mean((photons - case.photons) ** 2))


def trace_figures(case, photons):
    """Each cell's mean over time against the true one: their correlation, their slope, and the ratio of their means."""
    masks = np.array([case.cells == label for label in range(1, case.cells.max() + 1)]).reshape(-1, case.cells.size)
    masks = masks[masks.sum(axis=1) >= 30]  # not the slivers at the border
    found, true = (movie.reshape(len(movie), -1) @ masks.T / masks.sum(axis=1) for movie in (photons, case.photons))
    found_change, true_change = ((traces - traces.mean(axis=0)).ravel() for traces in (found, true))
    return {
        "trace correlation": np.corrcoef(found_change, true_change)[0, 1],
        "transient size": found_change @ true_change / (true_change @ true_change),
        "cell brightness": np.mean(found.mean(axis=0) / true.mean(axis=0)),
    }


def _recall(movie, spots):
    """The share of spots that a threshold on local maxima finds, when it lets through one false spot a frame."""
    inner, true_heights, false_heights = np.pad(np.ones(np.subtract(movie.shape[1:], 8), bool), 4), [], []
    for frame, places in zip(movie, spots, strict=True):
        peaks = np.argwhere((frame == ndimage.maximum_filter(frame, 5)) & inner)
        heights, tree = frame[tuple(peaks.T)], KDTree(peaks)
        matches = tree.query_ball_point(places, 2.5)
        counted = np.all((places > 6) & (places < np.subtract(frame.shape, 7)), axis=1)
        true_heights += [heights[near].max(initial=-np.inf) for near in matches[counted]]
        false_heights += list(np.delete(heights, [at for near in matches for at in near]))
    return np.mean(np.array(true_heights) > np.sort([-np.inf, *false_heights])[-len(movie) :][0])


def spot_figures(case, photons):
    """The share of a spot's light that stays on it, the share that leaks to a frame beside it, and spots found."""
    pixels = np.moveaxis(np.indices(photons.shape[1:]), 0, -1)
    distance = np.array([KDTree(places).query(pixels)[0] for places in case.spots])
    on, far = distance <= _SPOT_RADIUS, distance > 2 * _SPOT_RADIUS
    background = ndimage.gaussian_filter(np.quantile(case.photons, 0.05, axis=0), 1)
    light, error = case.photons - background, photons - case.photons
    figures = {"spot light": (photons - background)[on].sum() / light[on].sum()}
    pairs = [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])]
    gone = [on[lit] & far[beside] for lit, beside in pairs]
    if gone[0].sum() > on.sum() / 4:  # spots that blink
        figures["spot leak"] = max(
            error[beside][where].sum() / light[lit][where].sum()
            for (lit, beside), where in zip(pairs, gone, strict=True)
        )
    smoothed = (ndimage.gaussian_filter(photons - background, sigma, axes=(1, 2)) for sigma in (0, 0.7, 1.3))
    return figures | {"spots found": max(_recall(movie, case.spots) for movie in smoothed)}


def measure(case, counts):
    """The SNR in dB of a result, and the other figures that this case allows."""
    photons = case.in_photons(counts)
    figures = {"SNR": snr(case, photons)}
    if case.cells is not None:
        figures |= trace_figures(case, photons)
    if case.spots is not None:
        figures |= spot_figures(case, photons)
    return figures
