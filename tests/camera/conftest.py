import numpy as np
import pytest

import fmdscale as fs

SHAPE = (64, 64)


def record(camera, photons, seed=0):
    """Counts by the camera's formula, apart from `simulate`."""
    rng = np.random.default_rng(seed)
    read = np.sqrt(camera.variance.values) * rng.standard_normal(photons.shape)
    return (camera.offset.values + camera.gain.values * rng.poisson(photons) + read).round().clip(0).astype(np.uint16)


def even(photons, frames, shape=SHAPE):
    return np.full((frames, *shape), float(photons))


def cells(frames=8, photons=20, shape=SHAPE):
    scene = fs.simulate("mitochondria", shape=shape, photons=photons, background=0.15, gain=1, offset=0).reference
    return np.repeat(scene.squeeze().values[None].astype(float), frames, axis=0)


@pytest.fixture(scope="session")
def camera():
    return fs.simulate_camera(SHAPE, hot=0.004, noisy=0.006, dead=0.001)


@pytest.fixture(scope="session")
def ideal():
    return fs.simulate_camera(SHAPE, hot=0, noisy=0, dead=0, pattern=0)
