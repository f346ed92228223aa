"""Each fast kernel beside a short numpy version of what it must compute."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, stats

import fmdscale as fs
from fmdscale.kernels.methods import epll, ksvd, nlm, purelet, wnnm
from fmdscale.kernels.methods.collaborative import filter_groups
from fmdscale.kernels.methods.matching import match_blocks
from fmdscale.kernels.methods.patches import whitening
from fmdscale.kernels.noise.model import WHITE, NoiseModel
from fmdscale.kernels.simulation.scenes import draw_scene
from fmdscale.ops.methods import make_denoiser

RNG = np.random.default_rng(0)
CLEAN = 12 * draw_scene("membranes", (48, 80), RNG)
NOISY = (CLEAN + RNG.standard_normal(CLEAN.shape)).astype(np.float32)
DCT = fft.dct(np.eye(8), axis=0, norm="ortho")


def haar(n):
    return (
        np.ones((1, 1))
        if n == 1
        else np.vstack([np.kron(haar(n // 2), [1, 1]), np.kron(np.eye(n // 2), [1, -1])]) / 2**0.5
    )


def corners(matches, radius):
    dy, dx = np.divmod(matches.astype(int), 2 * radius + 1)
    rows, columns = np.indices(matches.shape[:2])[..., None]
    return (4 * rows + dy - radius).reshape(-1, matches.shape[2]), (4 * columns + dx - radius).reshape(
        -1, matches.shape[2]
    )


def aggregate(shape, ys, xs, patches, weights):
    sums, cover, side = np.zeros(shape), np.zeros(shape), patches.shape[-1]
    weights = np.broadcast_to(weights, patches.shape).reshape(-1, side, side)
    for y, x, patch, weight in zip(np.ravel(ys), np.ravel(xs), patches.reshape(-1, side, side), weights, strict=True):
        sums[y : y + side, x : x + side] += weight * patch
        cover[y : y + side, x : x + side] += weight
    return sums / np.maximum(cover, 1e-12)


def test_matches_are_nearly_those_of_an_exhaustive_search():
    blocks, radius = sliding_window_view(NOISY, (8, 8)), 9
    every_y, every_x = np.indices(blocks.shape[:2])
    found = []
    for ys, xs in zip(*corners(match_blocks(NOISY, radius, 16), radius), strict=True):
        distances = ((blocks - blocks[ys[0], xs[0]]) ** 2).sum(axis=(2, 3))
        near = np.hypot(every_y - ys[0], every_x - xs[0]) <= radius + 0.5
        assert ys[0] % 4 == xs[0] % 4 == 0
        assert near[ys, xs].all() and min(*ys, *xs) >= 0
        assert (np.diff(distances[ys, xs]) > -1e-3 * distances[ys, xs][1:]).all()
        found.append(np.mean(distances[ys, xs] <= np.sort(distances[near])[15] * 1.001))
    assert np.mean(found) > 0.97


@pytest.mark.parametrize("grid", [(1, 1), (11, 19)], ids=["even noise", "noise by block"])
@pytest.mark.parametrize("wiener", [False, True])
def test_collaborative_filtering_is_a_shrinkage_of_3d_transforms(wiener, grid):
    variances = np.random.default_rng(3).uniform(0.3, 2, (*grid, 8, 8)).astype(np.float32)
    strengths = np.array([2, 1] if wiener else [12, 7], np.float32)
    matches, basis = match_blocks(NOISY, 9, 16), DCT if wiener else haar(8)
    ys, xs = corners(matches, 9)
    variance = np.broadcast_to(variances, (11, 19, 8, 8))[(ys + 2) // 4, (xs + 2) // 4].mean(axis=1, keepdims=True)

    def spectra(image):
        return np.einsum(
            "gn,vy,ux,bnyx->bgvu", haar(16), basis, basis, sliding_window_view(image, (8, 8))[ys, xs], optimize=True
        )

    level = np.array([strengths[0], *[strengths[1]] * 15])[:, None, None] * variance.swapaxes(2, 3)
    gains = spectra(CLEAN) ** 2 / (spectra(CLEAN) ** 2 + level) if wiener else 1.0 * (spectra(NOISY) ** 2 > level)
    gains[:, 0, 0, 0] = 1
    blocks = np.einsum("gn,vy,ux,bgvu->bnyx", haar(16), basis, basis, gains * spectra(NOISY), optimize=True)
    left = (gains**2 * variance.swapaxes(2, 3)).sum(axis=(1, 2, 3), keepdims=True)
    weights = left**-0.5 * np.outer(*[np.kaiser(8, 2)] * 2)
    ours = filter_groups(NOISY, CLEAN, matches, 9, variances.reshape(-1, 8, 8), strengths, wiener, False)
    np.testing.assert_allclose(ours, aggregate(NOISY.shape, ys, xs, blocks, weights), atol=2e-3)


def test_non_local_means_weighs_patches_by_their_distance():
    padded = np.pad(NOISY, 4, mode="symmetric")
    patches = sliding_window_view(padded, (7, 7))
    every_y, every_x = np.indices(patches.shape[:2])
    ys, xs, means = every_y[::4, ::4].ravel(), every_x[::4, ::4].ravel(), []
    for y, x in zip(ys, xs, strict=True):
        near = patches[np.hypot(every_y - y, every_x - x) <= 10.5]
        excess = np.maximum(((near - patches[y, x]) ** 2).sum(axis=(1, 2)) - 2 * 49, 0) / (0.9 * np.sqrt(8 * 49))
        means.append(np.average(near, axis=0, weights=np.maximum(1 - excess / 8, 0) ** 8))
    window = np.sin(np.pi * np.arange(1, 8) / 8)
    expected = aggregate(padded.shape, ys, xs, np.array(means), np.outer(window, window))[4:-4, 4:-4]
    np.testing.assert_allclose(nlm.NonLocalMeans().denoise(NOISY, WHITE), expected, atol=1e-3)


def test_sparse_coding_is_orthogonal_matching_pursuit():
    atoms = make_denoiser("ksvd-global", {}).prior.tables()["atoms"].astype(float)
    image = np.ascontiguousarray(NOISY[8:28, 20:44])
    ys, xs = np.nonzero(np.indices((13, 17)).sum(axis=0) % 2 == 0)
    coded, counts = [], []
    for patch in sliding_window_view(image, (8, 8))[ys, xs].reshape(-1, 64):
        residual, chosen = patch - patch.mean(), []
        while residual @ residual > 70:
            chosen.append(abs(atoms @ residual).argmax())
            residual = residual - atoms[chosen].T @ np.linalg.lstsq(atoms[chosen].T, residual)[0]
        coded.append((patch - residual).reshape(8, 8))
        counts.append(len(chosen))
    assert max(counts) > 3
    expected = aggregate(image.shape, ys, xs, np.array(coded), (np.array(counts)[:, None, None] + 1) ** -0.5)
    ours = ksvd._filter(image, *make_denoiser("ksvd-global", {}).prepare(image, NoiseModel(0, 1, 0)), 70.0)
    np.testing.assert_allclose(ours, expected, atol=0.02)


def test_ksvd_moves_toward_the_atoms_that_made_the_patches():
    rng = np.random.default_rng(1)
    planted = rng.standard_normal((6, 64))
    planted -= planted.mean(axis=1, keepdims=True)
    planted /= np.linalg.norm(planted, axis=1, keepdims=True)
    patches = planted[rng.integers(6, size=3000)] * rng.normal(0, 30, (3000, 1))
    learned = ksvd.learn_dictionary(patches.astype(np.float32), rounds=8)["atoms"]
    assert abs(planted @ ksvd.overcomplete_dct().T / np.linalg.norm(ksvd.overcomplete_dct(), axis=1)).max() < 0.6
    assert abs(planted @ learned.T).max(axis=1).min() > 0.85


def test_epll_filters_each_patch_with_its_most_probable_gaussian():
    rng, (whiten, colour) = np.random.default_rng(2), whitening(WHITE)
    factors = rng.standard_normal((5, 64, 6)) * np.array([0.05, 0.3, 1, 2, 4])[:, None, None]
    factors[:, 0] = 0
    covariances, weights = factors @ factors.transpose(0, 2, 1), rng.dirichlet(np.ones(5))
    ys, xs = (grid[::3, ::3].ravel() for grid in np.indices((41, 73)))
    patches = sliding_window_view(NOISY, (8, 8))[ys, xs].reshape(-1, 64)
    signals = patches @ whiten.T
    scores = [
        np.log(w) + stats.multivariate_normal(cov=c + np.eye(64)).logpdf(signals)
        for w, c in zip(weights, covariances, strict=True)
    ]
    chosen = np.argmax(scores, axis=0)
    assert len(set(chosen)) > 1
    filters = covariances @ np.linalg.inv(covariances + np.eye(64))
    estimates = np.einsum("nij,nj->ni", filters[chosen], signals) @ colour.T + patches.mean(axis=1, keepdims=True)
    mixture = epll._as_mixture(weights, covariances, 24)
    gains, matrices = (
        np.float32(mixture.variances / (mixture.variances + 1)),
        (np.float32(m.T).copy() for m in (whiten, colour)),
    )
    ours = epll._filter(NOISY, 0, 0, *matrices, mixture[2:], epll._costs(mixture, 1), gains)
    np.testing.assert_allclose(
        ours[:47], aggregate(NOISY.shape, ys, xs, estimates.reshape(-1, 8, 8), 1)[:47], atol=1e-3
    )


def test_wnnm_shrinks_singular_values_by_their_weights():
    matches = match_blocks(NOISY, 15, 70)
    ys, xs = (corner + 1 for corner in corners(matches, 15))
    groups = sliding_window_view(NOISY, (6, 6))[ys, xs].reshape(len(ys), 70, 36).astype(float)
    mean = groups.mean(axis=1, keepdims=True)
    u, s, vt = np.linalg.svd(groups - mean, full_matrices=False)
    discriminant = s**2 - 4 * 2 * 2**0.5 * 70**0.5
    shrunk = np.where(discriminant > 0, (s + np.sqrt(abs(discriminant))) / 2, 0)
    expected = aggregate(NOISY.shape, ys, xs, (u * shrunk[:, None] @ vt + mean).reshape(-1, 6, 6), 1)
    ours = wnnm._filter(NOISY, np.ones_like(NOISY), matches, *wnnm._whitening(WHITE))
    assert np.sqrt(np.mean((ours - expected)[1:-1, 1:-1] ** 2)) < 0.01


@pytest.mark.parametrize(("a", "deviation"), [(1, 0), (1, 1.5), (0, 1)])
def test_pure_estimates_the_products_with_the_noise(a, deviation):
    rng = np.random.default_rng(3)
    clean = 0.3 + 25 * draw_scene("filaments", (400, 400), rng)
    noisy = np.float32((rng.poisson(clean) if a else clean) + rng.normal(0, deviation, clean.shape))
    noise = NoiseModel(a, deviation**2, 0)
    band, true = (
        next(purelet._analyse(image / np.float32(purelet._unit(noise)), noise))[0] for image in (noisy, clean)
    )
    exact = [
        ((band.detail - purelet._shrink(band, unit)) * (band.detail - true.detail)).sum()
        for unit in np.eye(6, dtype=np.float32)
    ]
    np.testing.assert_allclose(purelet._normal_equations(band, 1, np.float32(1e9))[1], exact, rtol=0.08)


def test_the_haar_transform_of_purelet_is_undone_exactly():
    keep = [[np.zeros(6, np.float32)] * 3] * 5
    np.testing.assert_allclose(purelet.PureLet().denoise(NOISY, (NoiseModel(1, 1, 0), keep)), NOISY, atol=1e-4)


def test_a_generic_cpu_gives_the_same_result(tmp_path):
    frames = fs.simulate("nuclei", shape=(64, 64), captures=2).raw.values[0, 0, 0]
    np.save(tmp_path / "in.npy", frames)
    script = "import numpy, fmdscale; numpy.save('out.npy', fmdscale.denoise(numpy.load('in.npy'), noise=(3, -11)))"
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True
    )
    # A match or a threshold may fall the other way, which moves a few pixels a little.
    assert np.sqrt(np.mean((np.load(tmp_path / "out.npy") - fs.denoise(frames, noise=(3, -11))) ** 2)) < 0.02
