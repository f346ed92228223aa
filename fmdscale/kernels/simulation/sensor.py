"""A simulated sCMOS sensor, whose pixels differ."""

import numpy as np
from numpy.random import Generator

from fmdscale.kernels.camera.maps import CameraMaps
from fmdscale.kernels.types import Array, as_floats


def draw_sensor(
    shape: tuple[int, int],
    rng: Generator,
    *,
    gain: float,
    read_noise: float,
    offset: float,
    hot: float,
    noisy: float,
    dead: float,
    pattern: float,
) -> CameraMaps:
    """The settings are those of ``fmdscale.simulate_camera``."""

    def differences(of_columns: float, of_pixels: float) -> Array:
        return pattern * (rng.normal(0, of_columns, shape[1]) + rng.normal(0, of_pixels, shape))

    offsets = offset + read_noise * differences(0.2, 0.25)
    variances = read_noise**2 * np.exp(differences(0, 0.2))
    gains = gain * np.exp(differences(0.005, 0.01))
    kind = np.searchsorted(np.cumsum([hot, noisy, dead]), rng.random(shape), side="right")
    # Dark current is counted like light, so it brings shot noise.
    electrons = np.exp(rng.uniform(np.log(20), np.log(400), shape)) * (kind == 0)
    offsets += gains * electrons
    variances += gains**2 * electrons
    variances[kind == 1] *= rng.uniform(4, 15, shape)[kind == 1] ** 2
    gains[kind == 2] *= 0.01
    return CameraMaps(as_floats(offsets), as_floats(variances), as_floats(gains))
