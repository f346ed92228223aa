"""Aligning a frame's neighbours, choosing among them, and averaging them in groups."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from fmdscale.kernels.denoise.holes import with_holes_marked
from fmdscale.kernels.neighbours.clip import Clip, as_shots
from fmdscale.kernels.neighbours.groups import CELL, GROUPS, Neighbour, group_means, group_of
from fmdscale.kernels.noise.model import NoiseModel

PHOTONS = NoiseModel(1, 0, 0)
LAGS = [lag for lag in sorted(range(-15, 16), key=abs) if lag]


def texture(side, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal((side, side)), 2.5, mode="wrap")
    return np.exp(0.5 * field / field.std())


def clip_of(photons, noise=PHOTONS):
    frames = photons if photons.dtype.kind == "u" else np.random.default_rng(1).poisson(photons).astype(np.uint16)
    return Clip(as_shots(list(frames), [noise] * len(frames)), frames.shape[1:], 15)


def test_groups_double_in_length_on_each_side():
    assert [group_of(lag) for lag in (-1, 1, -2, 3, 4, -7, 15, -16, 31)] == [0, 1, 2, 3, 5, 4, 7, 8, 9]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 80), st.integers(1, 80), st.integers(0, 2**32 - 1), st.booleans())
def test_group_means_equal_a_plain_gather(height, width, seed, is_local):
    rng = np.random.default_rng(seed)
    y, x = np.indices((height, width))
    cells = (-(-height // CELL), -(-width // CELL)) if is_local else (1, 1)
    neighbours, seen = [], np.full((GROUPS, 4, height, width), np.nan)
    for i in range(4):
        pixels, shifts = rng.integers(0, 999, (height, width)).astype("u2"), rng.integers(-40, 40, (*cells, 2), "i4")
        shifts //= rng.choice([1, 20])
        if i % 2:
            pixels = np.where(rng.random(pixels.shape) < 0.2, np.nan, pixels).astype("f4")
        neighbours.append(Neighbour(pixels, int(rng.integers(2)), shifts, rng.uniform(0.7, 1.3)))
        own = shifts[y // CELL * is_local, x // CELL * is_local]
        padded = np.pad(pixels.astype(float), 40, constant_values=np.nan)
        moved = padded[y + own[..., 0] + 40, x + own[..., 1] + 40]
        seen[neighbours[-1].group, i] = (moved - 7) * neighbours[-1].gain / 3
    window = np.s_[rng.integers(height) : height, rng.integers(width) : width]
    seen = seen[:, :, *window]
    seen = np.pad(seen, [(0, 0), (0, 0), *((0, -size % 4) for size in seen.shape[2:])], "symmetric")
    means, counts = group_means(neighbours, window, seen.shape[2:], 7.0, 3.0)

    def blocks(values):
        return np.stack([values[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=1)

    known = np.isfinite(seen).sum(1)
    np.testing.assert_allclose(means, blocks(np.nansum(seen, 1) / np.maximum(known, 1)), atol=1e-3)
    np.testing.assert_array_equal(counts, blocks(known).min(1))


@pytest.mark.parametrize("motion", ["jitter", "jumps", "pan", "creep"])
def test_shifts_at_one_photon_are_as_good_as_rounding_allows(motion):
    rng, time = np.random.default_rng(0), np.arange(31)[:, None]
    paths = {"jitter": rng.normal(0, 1.5, (31, 2)), "jumps": rng.normal(0, 7, (31, 2)), "pan": time * [1.1, -0.6]}
    path, spectrum = paths.get(motion, time * [0.15, 0.1]), np.fft.fft2(texture(256))
    movie = np.stack([np.fft.ifft2(ndimage.fourier_shift(spectrum, shift)).real[:128, :128] for shift in path])
    errors = clip_of(movie).alignment.shifts(15, 0, 31) - (path - path[15])[:, None, None]
    assert np.sqrt(np.mean(errors**2)) < 0.36  # rounding alone leaves 0.29


def test_regions_that_move_apart_get_shifts_of_their_own():
    scene, sway = texture(384), 1.5 * np.sin(np.arange(31) / 2)
    y, x = np.indices(scene.shape)
    shear = np.linspace(-1, 1, 384)
    movie = np.stack([ndimage.map_coordinates(scene, [y - now * shear, x], order=1, mode="wrap") for now in sway])
    found = clip_of(5 * movie).alignment.shifts(13, 0, 31)[..., 0]
    true = (sway - sway[13])[:, None, None] * shear[CELL // 2 :: CELL]
    assert np.sqrt(np.mean((found - true) ** 2)) < 0.6 * np.sqrt(np.mean(true**2))


@pytest.mark.parametrize("scene", ["still", "blank"])
def test_nothing_is_shifted_or_scaled_where_that_does_not_help(scene):
    movie = np.stack([texture(128) ** (scene == "still")] * 31)
    neighbours = clip_of(2 * movie).neighbours(15)
    assert [neighbour.group for neighbour in neighbours] == list(map(group_of, LAGS))
    assert not any(neighbour.shifts.any() for neighbour in neighbours)
    assert sum(neighbour.gain != 1 for neighbour in neighbours) <= 1


def test_flicker_is_undone_and_a_dark_frame_is_left_out():
    lamp = np.random.default_rng(0).uniform(0.8, 1.2, 31)
    lamp[17] = 0.1
    neighbours = clip_of(5 * lamp[:, None, None] * texture(128)).neighbours(15)
    expected = [lamp[15] / lamp[15 + lag] for lag in LAGS if lag != 2]
    np.testing.assert_allclose([neighbour.gain for neighbour in neighbours], expected, atol=0.035)


def test_one_cell_that_lights_up_is_not_taken_for_flicker():
    movie = np.stack([5 * texture(128)] * 31)
    movie[15, 40:70, 40:70] *= 6
    assert all(neighbour.gain == 1 for neighbour in clip_of(movie).neighbours(15))


def test_a_frame_counts_once_however_often_it_was_saved():
    frames = np.random.default_rng(0).poisson(5 * texture(64), (4, 64, 64)).astype(np.uint16)
    assert len(clip_of(frames.repeat(3, axis=0)).neighbours(4)) == 3


def test_frames_that_were_averaged_give_only_neighbours_with_noise_of_their_own():
    frames = np.random.default_rng(0).poisson(5 * texture(128), (34, 128, 128))
    sums = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0).sum(-1).astype(np.uint16)
    groups = [neighbour.group for neighbour in clip_of(sums).neighbours(15)]
    assert groups == [group_of(lag) for lag in LAGS if lag % 4 == 0]


def test_blank_lines_are_holes_but_darkness_is_not():
    lit = np.random.default_rng(0).poisson(1.5, (64, 64)).astype(np.uint16)
    lit[20:23], lit[:, :5] = 0, 0
    expected = np.zeros(lit.shape, bool)
    expected[20:23], expected[:, :5] = True, True
    np.testing.assert_array_equal(np.isnan(with_holes_marked(lit, PHOTONS)[0]), expected)
    dark = np.random.default_rng(0).poisson(0.01, (64, 64))
    assert not dark.any(axis=1).all() and not with_holes_marked(dark, PHOTONS)[1]
