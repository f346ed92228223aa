"""A quick part of benchmarks/movies_harm.py, and of the measurements in benchmarks/movies_cases.py."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import fmdscale as fs
from benchmarks import movies_cases
from benchmarks.movies_harm import EVENTS, failures, make_case, measure


@pytest.mark.parametrize("method", ["fmdnet", "bm4d"])
@pytest.mark.parametrize("event", EVENTS)
def test_no_frame_is_harmed_and_nothing_comes_in_from_its_neighbours(event, method):
    figures = measure(make_case(f"{event}-0"), partial(fs.denoise, method=method))
    assert set(failures(figures)) <= {"against true model"}, figures  # that is asked of most cases, not of each


@pytest.mark.parametrize(
    ("event", "failure"),
    [
        ("cut", "ghost"),
        ("spark", "ghost"),
        ("flash", "mean shift"),
        ("jump", "against alone"),
        ("blank_rows", "blanks changed"),
    ],
)
def test_a_running_mean_is_caught(event, failure):
    def running_mean(counts, neighbours=1, noise=None):
        return fs.average(counts, 2 * neighbours + 1)

    assert failure in failures(measure(make_case(f"{event}-0"), running_mean))


def test_traces_and_spots_are_measured_as_a_formula_says():
    calcium, blinking = map(movies_cases.make_case, ("calcium", "blinking"))
    mean = calcium.photons.mean(axis=0)
    halved = movies_cases.trace_figures(calcium, 0.9 * mean + 0.5 * (calcium.photons - mean))
    assert list(halved.values()) == pytest.approx([1, 0.5, 0.9])
    exact = movies_cases.spot_figures(blinking, blinking.photons)
    assert exact == pytest.approx({"spot light": 1, "spot leak": 0, "spots found": 1}, abs=0.01)
    smeared = ndimage.correlate1d(blinking.photons, np.array([0.2, 0.6, 0.2]), axis=0)
    assert movies_cases.spot_figures(blinking, smeared)["spot leak"] == pytest.approx(0.2, abs=0.02)


def _sharp_texture(photons, drift):
    """Twelve frames of bright islands with abrupt edges on a dim background: counts, and their expected value."""
    rng = np.random.default_rng(3)
    field = ndimage.gaussian_filter(rng.normal(size=(96, 96)), 1.4, mode="wrap").clip(0)
    light = np.stack([ndimage.shift(field / field.max(), (0, drift * t), mode="wrap").clip(0) for t in range(12)])
    light = 20 + photons * light
    return np.rint(100 + 2 * rng.poisson(light) + rng.normal(0, 3, light.shape)), 100 + 2 * light


@pytest.mark.parametrize("photons", [3000, 25_000])
@pytest.mark.parametrize(("drift", "frames", "least_gain"), [(0, 12, 3), (0.3, 12, 0), (0, 1, -0.5)])
def test_a_bright_sharp_scene_is_not_made_worse_and_its_edges_do_not_ring(photons, drift, frames, least_gain):
    counts, truth = (movie[:frames] for movie in _sharp_texture(photons, drift))
    before, after = (counts - truth) ** 2, (fs.denoise(counts) - truth) ** 2
    assert 10 * np.log10(before.mean() / after.mean()) > least_gain
    assert after[truth < 150].mean() < 2 * before[truth < 150].mean()


@pytest.mark.parametrize("photons", [30, 1000])
def test_dense_bright_blinking_comes_out_about_as_well_as_each_frame_alone(photons):
    rng = np.random.default_rng(0)
    light = 3 + 10 * photons * ndimage.gaussian_filter(rng.poisson(0.1, (12, 64, 64)) * 1.0, (0, 1, 1))
    counts = rng.poisson(light) + rng.normal(0, 1.5, light.shape)
    together, alone = (fs.denoise(counts, noise=(1, 2.25), neighbours=most) for most in (None, 0))
    assert np.mean((together - light) ** 2) < 1.3 * np.mean((alone - light) ** 2)
    np.testing.assert_allclose(together.mean(axis=(1, 2)), counts.mean(axis=(1, 2)), rtol=1e-3)
