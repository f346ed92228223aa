import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fmdscale as fs

RAMP = np.linspace(0, 500, 64, dtype=np.float32)[None]


@given(st.floats(0.1, 50), st.floats(-2, 30))
def test_the_transform_is_the_papers_equation(a, deviation):
    b = deviation * abs(deviation)
    expected = 2 / a * np.sqrt(np.maximum(a * RAMP.astype(float) + 3 / 8 * a**2 + b, 0))
    np.testing.assert_allclose(fs.anscombe(RAMP, (a, b)), expected, rtol=1e-6, atol=1e-5)


@given(st.sampled_from([0, 1e-12, 1e-6, 1e-3, 0.02, 1, 30]), st.floats(0.5, 400))
def test_the_algebraic_inverse_undoes_it_however_small_a_is(a, b):
    back = fs.inverse_anscombe(fs.anscombe(RAMP, (a, b)), (a, b), "algebraic")
    np.testing.assert_allclose(back, RAMP, atol=0.01)


@pytest.mark.parametrize(("a", "deviation"), [(0, 3), (1e-9, 3), (0.5, 10), (4, 1)])
def test_noise_comes_out_with_unit_variance(a, deviation):
    rng = np.random.default_rng(0)
    shot = a * rng.poisson(200 / a, (300, 300)) if a > 0.1 else 200
    stabilised = fs.anscombe(shot + rng.normal(0, deviation, (300, 300)), (a, deviation**2))
    assert stabilised.var(dtype=float) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("photons", [0, 0.1, 0.5, 2, 10, 100])
@pytest.mark.parametrize("deviation", [0, 0.7, 6])
def test_the_exact_inverse_is_unbiased_with_an_offset(photons, deviation):
    rng, a, offset = np.random.default_rng(1), 2.0, 100.0
    noisy = a * rng.poisson(photons, (1000, 1000)) + rng.normal(offset, deviation, (1000, 1000))
    noise = xr.Dataset({"a": a, "b": deviation**2 - a * offset, "offset": offset})
    expectation = np.full((1, 1), fs.anscombe(noisy, noise).mean(dtype=float))
    error = 4 * noisy.std() / 1000 + 0.002
    assert fs.inverse_anscombe(expectation, noise).item() == pytest.approx(a * photons + offset, abs=error)


def test_the_approximate_inverses_hold_where_they_should():
    values = np.linspace(1.3, 30, 200)[None]
    exact, closed, asymptotic = (
        fs.inverse_anscombe(values, (1, 0), kind) for kind in ("exact", "closed-form", "asymptotic")
    )
    np.testing.assert_allclose(closed, exact, atol=0.02)
    np.testing.assert_allclose(asymptotic[exact > 20], exact[exact > 20], atol=0.01)
    assert abs(asymptotic - exact)[0, 0] > 0.2


@pytest.mark.parametrize("kind", ["exact", "closed-form", "asymptotic", "algebraic"])
def test_nan_passes_through(kind):
    values = fs.inverse_anscombe(fs.anscombe(np.array([[np.nan, 5.0]]), (1, 1)), (1, 1), kind)
    assert np.isnan(values).tolist() == [[True, False]]
