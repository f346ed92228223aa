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
