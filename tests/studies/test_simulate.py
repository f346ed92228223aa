import numpy as np
import pytest
from scipy import ndimage, special
from skimage.registration import phase_cross_correlation

import fmdscale as fs
from fmdscale.kernels.simulation.movies import MOVIES
from fmdscale.kernels.simulation.recording import Recording
from fmdscale.kernels.simulation.volumes import VOLUMES, point_spread
from fmdscale.lineage import lineage_of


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


@pytest.mark.parametrize(
    "arguments",
    [
        {"samples": "cats"},
        {"photons": -1},
        {"correlation": 0.9},
        {"shape": (0, 5)},
        {"planes": 0},
        {"jitter": np.nan},
        {"optics": "x-ray"},
        {"excess_noise": 0.5},
        {"attenuation": 2},
    ],
)
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(fs.InputError):
        fs.simulate(**arguments)


@pytest.mark.parametrize("sample", MOVIES)
def test_a_movie_is_its_changing_reference_plus_the_stated_noise(sample):
    data = fs.simulate(sample, captures=60, shape=(48, 56), gain=20, excess_noise=1.3, offset=100, dtype="uint16")
    data = data.squeeze().compute()
    noise = ((data.raw - data.reference) / np.sqrt(data.a * data.reference + data.b)).values
    assert data.reference.dims == data.raw.dims
    assert (noise.mean(), noise.var()) == pytest.approx((0, 1), abs=0.02)
    assert data.reference.std("capture").max() > 20  # a photon


@pytest.mark.parametrize("sample", [*MOVIES, *VOLUMES])
def test_a_frame_is_the_same_in_any_range_and_in_a_recording_of_any_length(sample):
    settings = {"shape": (9, 20), "jitter": 1, "warp": 0.5, "drift": 0.1}
    whole = fs.simulate(sample, captures=70, planes=2, **settings).raw.values[0, 0, 0]
    longer = lineage_of(fs.simulate(sample, captures=10**6, planes=3, **settings).raw).reader
    part = longer.loader((0, 0, 0), {"z": slice(1, 2), "capture": slice(61, 70)})()
    np.testing.assert_array_equal(part, whole[1:, 61:])


@pytest.mark.parametrize("sample", [*MOVIES, *VOLUMES])
def test_the_smallest_frames_can_be_drawn(sample):
    assert np.isfinite(fs.simulate(sample, captures=2, planes=2, shape=(1, 1), warp=1).reference.values).all()


def traces_of(recording, captures):
    labels = np.arange(1, recording.cells.max() + 1)
    return np.array([ndimage.mean(frame, recording.cells, labels) for frame in recording.movie(captures)])


def test_calcium_rises_fast_and_decays_slowly_and_voltage_spikes_are_brief():
    steps = np.diff(traces_of(Recording("calcium", (64, 64)), 300), axis=0)
    assert steps.max() > -4 * steps.min()
    voltage = traces_of(Recording("voltage", (64, 64)), 300)
    change = voltage / np.median(voltage, axis=0) - 1
    spikes = (change[1:-2] - change[:-3]) > 0.2
    assert spikes.sum() > 10
    assert np.median(change[3:][spikes]) < 0.3 * np.median(change[1:-2][spikes])


@pytest.mark.parametrize("sample", ["diffusion", "blinking"])
def test_spots_are_where_the_recording_says(sample):
    recording = Recording(sample, (96, 96))
    for capture in (0, 10**6):
        frame, spots = recording.frame(capture), recording.spots(capture)
        peaks = np.argwhere((frame == ndimage.maximum_filter(frame, 3)) & (frame > 0.9))[:, None]
        assert len(peaks) >= 0.6 * len(spots) > 0
        assert np.median(np.linalg.norm(peaks - spots, axis=2).min(axis=1)) < 0.6


def test_jitter_shifts_whole_frames_and_a_warp_shifts_their_parts_differently():
    def shifts(window, **motion):
        still = Recording("puncta", (160, 160)).frame()[window]
        movie = Recording("puncta", (160, 160), **motion).movie(40)
        return np.array(
            [phase_cross_correlation(f[window], still, upsample_factor=10, normalization=None)[0] for f in movie]
        )

    top, bottom = np.s_[:64], np.s_[-64:]
    assert np.sqrt(np.mean(shifts(top, jitter=2) ** 2)) == pytest.approx(2, rel=0.3)
    assert np.std(shifts(top, jitter=1) - shifts(bottom, jitter=1)) < 0.15
    assert np.std(shifts(top, warp=1) - shifts(bottom, warp=1)) > 0.5


def test_the_point_spread_function_is_airys_in_focus_and_only_a_confocal_rejects_light_out_of_focus():
    widefield, confocal = (point_spread((16, 128, 128), optics) for optics in ("widefield", "confocal"))
    v = 2 * np.pi * 1.1 / 0.52 * 0.1 * np.arange(1, 12)
    assert widefield[0, 0, 1:12] / widefield[0, 0, 0] == pytest.approx((2 * special.j1(v) / v) ** 2, abs=0.005)
    assert widefield[6].sum() == pytest.approx(widefield[0].sum(), rel=1e-4)
    assert confocal[6].sum() < 0.05 * confocal[0].sum()


def test_a_volume_changes_gradually_with_depth_and_dims_as_asked():
    clear, turbid = (
        fs.simulate("mitochondria", planes=20, captures=1, shape=(64, 64), offset=0, attenuation=loss).reference
        for loss in (0, 0.05)
    )
    assert clear.dims[-3:] == ("z", "y", "x")
    likeness = np.corrcoef(clear.values.reshape(20, -1))
    assert np.diag(likeness, 1).mean() > 0.7 > 0.3 > np.diag(likeness, 10).mean()
    assert (turbid / clear).mean(("y", "x")).values.ravel() == pytest.approx(0.95 ** np.arange(20), rel=1e-4)


def test_two_lazy_sources_of_one_shape_stay_apart_in_one_expression():
    first, second = (fs.simulate("nuclei", captures=1, shape=(16, 16), seed=seed).reference for seed in (0, 1))
    np.testing.assert_array_equal((first - second).values, first.values - second.values)
