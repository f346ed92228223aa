"""bm4d's kernels beside short numpy versions, and what the method must keep in a movie."""

import numpy as np
import pytest
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

import fmdscale as fs
from benchmarks.movies_cases import CAMERA, PMT, Case, measure
from fmdscale.kernels.denoise.base import Context
from fmdscale.kernels.methods import bm4d_gains
from fmdscale.kernels.methods.bm4d import Bm4d
from fmdscale.kernels.methods.bm4d_details import OCTAVE, as_blocks, excess_energies, shrink_details
from fmdscale.kernels.noise.model import NoiseModel, spectrum_of
from fmdscale.kernels.simulation.detector import Detector
from fmdscale.kernels.simulation.recording import Recording

SHAPE, GRID = (32, 48), (7, 11)
BAND = 4 * OCTAVE[:, None] + OCTAVE  # of each coefficient
LOPSIDED = spectrum_of(np.array([1, 0.3])) * np.linspace(0.8, 1.2, 8)
NOISE = NoiseModel(0.8, 0.4, 0, LOPSIDED)
SIZES = np.array([1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 1, 1])


def context_of(groups, counts, noise=NOISE):
    height, width = groups.shape[1:]
    means = groups.reshape(12, height // 2, 2, width // 2, 2).transpose(0, 2, 4, 1, 3)
    counts = np.broadcast_to(counts, (12, height // 2, width // 2))
    return Context(means.reshape(12, 4, *counts.shape[1:]).astype("f4"), counts.astype("f4"), noise)


def block_dct(images):
    """As ``(..., row, column, horizontal frequency, vertical frequency)``."""
    blocks = sliding_window_view(images, (8, 8), axis=(-2, -1))[..., ::4, ::4, :, :]
    return fft.dctn(blocks.astype(float), axes=(-2, -1), norm="ortho").swapaxes(-1, -2)


@pytest.fixture(scope="module")
def ragged():
    """A tile whose groups are partly out of view, and the same in plain numpy, by ``(detail, row, column, ...)``."""
    rng = np.random.default_rng(0)
    tile, groups = rng.gamma(3, size=SHAPE).astype("f4"), rng.gamma(3, size=(12, *SHAPE))
    counts = SIZES[:, None, None] * np.ones((16, 24))
    counts[8, :5], counts[6:8, :, -7:], counts[5, 9:], counts[10:, 3, 3] = 0, 0, 3, 0
    n = sliding_window_view(counts, (4, 4), axis=(1, 2))[:, ::2, ::2].min((-1, -2))[..., None, None]
    frame, others = block_dct(tile), block_dct(groups)
    members = [[], *(list(range(2 * level)) for level in range(1, 6)), [10, 11]]
    frames = np.array([1 + n[some].sum(0) for some in members])
    means = np.array([frame + (n * others)[some].sum(0) for some in members]) / frames
    inner = [0, 1, 2, 3, 4, 0]
    plain = {"n": n, "others": others, "means": means, "frames": frames}
    plain |= {"details": means[inner] - means[1:], "shares": 1 / frames[inner] - 1 / frames[1:]}
    return tile, as_blocks(tile, context_of(groups, counts)), plain


def test_energies_are_those_of_differences_between_nested_means(ragged):
    _, blocks, plain = ragged
    pooling = bm4d_gains.pooling_for(LOPSIDED.tobytes())
    variance = NOISE.a * plain["means"][1:, ..., :1, :1] / 8 + NOISE.b
    before, after = plain["n"][::2], plain["n"][1::2]
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.array([plain["shares"], 1 / before + 1 / after])
        squares = np.array([plain["details"], plain["others"][::2] - plain["others"][1::2]]) ** 2 / (variance * shares)
        expected = np.where((shares > 0) & np.isfinite(shares), squares, np.nan).reshape(2, 6, *GRID, 64) @ pooling - 1
    assert np.isnan(expected).any()
    ours = np.moveaxis(excess_energies(blocks, pooling), 3, 1)
    np.testing.assert_allclose(ours, np.nan_to_num(expected), rtol=1e-3, atol=1e-3)


def test_shrinking_adds_each_detail_by_its_gain_and_along_the_shape_of_the_block(ragged):
    _, blocks, plain = ragged
    gains = np.random.default_rng(1).random((*GRID, 6, 16)).astype("f4")
    gain, details, shares = np.moveaxis(gains, 2, 0)[..., BAND], plain["details"], plain["shares"]
    estimate = plain["means"][5]
    for level in range(4, -1, -1):
        shape = estimate * (1 - gain[level]) * (BAND > 0)
        overlap, energy = ((shape * other).sum((-1, -2), keepdims=True) for other in (details[level], estimate))
        estimate = estimate + gain[level] * details[level] + gain[level, ..., :1, :1] * overlap / energy * shape
    weight, kept = 1 / plain["frames"][5] + (gain * shares)[:5].sum(0), gain * (gain + 1) / 2
    estimate = estimate - weight * (1 - gain[5]) * details[5]
    left = 1 / plain["frames"][5] + (kept * shares)[:5].sum(0) - weight**2 * (1 - kept[5]) * shares[5]

    sums, cover = np.zeros((2, *SHAPE))
    window = np.outer(*[np.sin(np.pi * (np.arange(8) + 0.5) / 8) ** 2] * 2)
    for row, column in np.ndindex(GRID):
        at = np.s_[4 * row : 4 * row + 8, 4 * column : 4 * column + 8]
        sums[at] += window * fft.idctn(estimate[row, column].T, norm="ortho")
        cover[at] += window
    image, variances = shrink_details(blocks, gains)
    np.testing.assert_allclose(image, sums / cover, atol=1e-4)
    expected = left * (NOISE.a * estimate[..., :1, :1] / 8 + NOISE.b)
    np.testing.assert_allclose(variances.reshape(expected.shape), expected, rtol=1e-3)


def test_with_every_detail_kept_the_result_is_the_frame(ragged):
    tile, blocks, _ = ragged
    np.testing.assert_allclose(shrink_details(blocks, np.ones((*GRID, 6, 16), "f4"))[0], tile, atol=1e-4)


def test_gains_follow_the_evidence_near_wide_and_in_the_longer_span():
    def smooth(values, taps):
        return ndimage.correlate1d(ndimage.correlate1d(values, taps, axis=0), taps, axis=1)

    excess = (np.random.default_rng(2).chisquare(1, (2, *GRID, 6, 16)) * np.linspace(1, 7, 11)[:, None, None]) - 1
    near, sides = (smooth(energies, [0.21, 0.58, 0.21]) for energies in excess)
    near_limit, wide_limit, sides_limit = bm4d_gains._THRESHOLDS.swapaxes(0, 1)
    wide = smooth(np.minimum(near, 0.4 * near_limit), np.kron([0.12, 0.24, 0.28, 0.24, 0.12], [1, 0, 0])[:-2])
    change = np.zeros_like(near)
    for level in range(5, -1, -1):
        at, outer = np.s_[..., level, :], change[..., level + 1, :] if level < 4 else 0
        change[at] = np.minimum(0.2 * (sides - sides_limit)[at].clip(0) + 0.015 * outer, 1.2)
        change[at] += 7.5 * (near[at] - near_limit[at] / (1 + 4 * outer / (outer + 1))).clip(0)
        change[at] += 0.8 * (wide - wide_limit)[at].clip(0)
    unlike = 8 * (wide[..., :1, :1] - 2.8)
    assert 0 < np.mean(unlike > 0) < 1 and 0 < np.mean(change > 0) < 1
    change[..., :5, :] = np.maximum(change[..., :5, :], unlike)
    np.testing.assert_allclose(bm4d_gains.gains_of(excess.astype("f4")), change / (1 + change), atol=1e-4)


def recorded(photons, detector=CAMERA, dims=("capture", "y", "x"), **known):
    rng = np.random.default_rng(3)
    counts = np.reshape(
        [detector.capture(frame, rng) for frame in photons.reshape(-1, *photons.shape[-2:])], photons.shape
    )
    return Case("", xr.DataArray(counts, dims=dims), photons.astype(float), detector, **known)


def figures(case, method="bm4d", **options):
    return measure(case, fs.denoise(case.counts, method, noise=case.noise, **options))


@pytest.mark.parametrize("profile", ["default", "fast"])
@pytest.mark.parametrize("correlation", [0, 0.6])
def test_a_still_scene_comes_out_nearly_as_well_as_bm3d_on_its_mean(correlation, profile):
    detector = Detector(gain=2.0, read_noise=2.6, offset=100, correlation=correlation, dtype="uint16")
    case = recorded(Recording("filaments", (64, 64), 1).movie(1, 2).repeat(16, axis=0), detector)
    noise = case.noise.assign(a=case.noise.a / 16, b=case.noise.b / 16)
    best = measure(case, fs.denoise(case.counts.mean("capture"), "bm3d", noise=noise).values[None])["SNR"]
    assert figures(case, profile=profile)["SNR"] > max(best - 1.5, figures(case, "bm3d")["SNR"] + 5)


def test_calcium_traces_get_cleaner_and_keep_their_size():
    recording = Recording("calcium", (64, 64), 2)
    case = recorded(recording.movie(96, 1.5), PMT, cells=recording.cells)
    ours = figures(case)
    assert 1 - ours["trace correlation"] < (1 - measure(case, case.counts)["trace correlation"]) / 2
    assert ours["transient size"] > 0.92 and ours["cell brightness"] == pytest.approx(1, abs=0.03)


def test_a_spot_that_blinks_stays_in_its_frame():
    recording = Recording("blinking", (96, 96), 3)
    case = recorded(recording.movie(32, 4), spots=[recording.spots(capture) for capture in range(32)])
    ours = figures(case)
    assert ours["spot leak"] < 0.05 and ours["spots found"] > 0.94


@pytest.mark.parametrize("photons", [3, 300])
def test_unrelated_frames_come_out_as_well_as_each_alone(photons):
    case = recorded(np.concatenate([Recording("filaments", (64, 64), seed).movie(1, photons) for seed in range(10)]))
    assert figures(case)["SNR"] > figures(case, "bm3d")["SNR"] - 0.2


def test_volumes_over_time_gain_from_the_planes_beside_each():
    volume = Recording("nuclei", (48, 48), 4, optics="confocal").volume(5, 1)
    case = recorded(np.stack([volume] * 4, axis=1), dims=("z", "capture", "y", "x"))
    plane_by_plane = [fs.denoise(plane, "bm4d", noise=case.noise) for plane in case.counts]
    assert figures(case)["SNR"] > measure(case, plane_by_plane)["SNR"] + 0.1


def test_a_frame_without_neighbours_gets_bm3d():
    case = recorded(Recording("membranes", (40, 40), 5).movie(3, 5))
    alone = fs.denoise(case.counts, "bm4d", noise=case.noise, neighbours=0)
    np.testing.assert_array_equal(alone, fs.denoise(case.counts, "bm3d", noise=case.noise))


@pytest.mark.parametrize("order", [("capture", "y", "x"), ("capture", "x", "y")])
def test_tiles_and_chunks_change_no_bit(order, monkeypatch):
    method = Bm4d().with_context
    photons = Recording("organelles", (2 * method.reach + 171, 37), 6, jitter=1).movie(6, 10)
    case = recorded(photons, dims=order)
    counts = case.counts.transpose("capture", "y", "x").astype("f4")
    counts[2, 20:30, 20:30] = np.nan
    whole = fs.denoise(counts, "bm4d", noise=case.noise)
    monkeypatch.setattr(type(method), "largest_tile", photons.shape[1] // 2 + 1)
    np.testing.assert_array_equal(fs.denoise(counts.chunk(capture=4), "bm4d", noise=case.noise), whole)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (17, 33)])
def test_any_size_works(shape):
    counts = np.random.default_rng(7).poisson(20, (5, *shape)).astype("u2")
    result = fs.denoise(counts, "bm4d", noise=(1, 0))
    assert result.shape == counts.shape and abs(result - 20).mean() <= abs(counts - 20.0).mean() + 1e-3
