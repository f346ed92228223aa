import numpy as np
import pytest
from skimage.registration import phase_cross_correlation

import fmdscale as fs


def test_frames_have_the_stated_mean_variance_and_correlation():
    data = (
        fs.simulate(
            "nuclei",
            captures=40,
            shape=(96, 96),
            photons=50,
            gain=2,
            read_noise=3,
            offset=100,
            correlation=0.4,
            dtype="uint16",
        )
        .squeeze()
        .compute()
    )
    noise = ((data.raw - data.reference) / np.sqrt(data.a * data.reference + data.b)).values
    assert (noise.mean(), noise.var()) == pytest.approx((0, 1), abs=0.02)
    assert [(noise * np.roll(noise, 1, axis)).mean() for axis in range(3)] == pytest.approx([0, 0.4, 0.4], abs=0.02)


def test_bleaching_drift_and_clipping_are_as_asked():
    frames = fs.simulate(
        "filaments", captures=5, photons=2000, gain=1, offset=0, bleaching=0.1, drift=0.5, dtype="float32"
    ).raw.values[0, 0, 0]
    assert frames[4].mean() / frames[0].mean() == pytest.approx(0.9**4, rel=0.02)
    assert np.hypot(*phase_cross_correlation(frames[0], frames[4], upsample_factor=20)[0]) == pytest.approx(2, abs=0.15)
    assert np.mean(fs.simulate("nuclei", captures=1, photons=500).raw.values == 255) > 0.01


def test_a_frame_depends_only_on_its_seed_and_labels():
    small, huge = (
        fs.simulate("puncta", fovs=2, captures=3, shape=(9, 20)),
        fs.simulate(fovs=2000, captures=9, shape=(9, 20)),
    )
    np.testing.assert_array_equal(small.raw.sel(fov=2).values[0, 0], huge.raw.sel(sample="puncta", fov=2).values[0, :3])
    assert not np.array_equal(small.raw, fs.simulate("puncta", fovs=2, captures=3, shape=(9, 20), seed=1).raw)


@pytest.mark.parametrize("arguments", [{"samples": "cats"}, {"photons": -1}, {"correlation": 0.9}, {"shape": (0, 5)}])
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(fs.InputError):
        fs.simulate(**arguments)
