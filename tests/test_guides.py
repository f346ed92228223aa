"""Following each guide gives measurements that agree with the simulated truth."""

from pathlib import Path

import numpy as np
import pytest

from tests.pages import follow_guide


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        assert cli(*command).error is None, command

    return lambda name: follow_guide(name, run_command)


def test_calcium_traces_are_the_true_ones_within_their_errors(follow):
    guide = follow("calcium")
    truth = guide.practice.reference.squeeze().values
    true_dff = (np.array([truth[:, cell].mean(axis=1) for cell in guide.cells]) - 100) / guide.resting - 1
    assert len(guide.cells) >= 3 and true_dff.max(axis=1).min() > 0.4
    assert np.std((guide.dff - true_dff) / guide.error) == pytest.approx(1, abs=0.15)


def test_spots_have_the_places_and_the_light_that_noise_free_frames_give(follow):
    guide = follow("spots")
    spots = guide.spots.iloc[::8]
    guide.raw[:] = guide.practice.reference.squeeze().values.round()
    y, x, photons = np.array([list(guide.fit(*place).values())[1:] for place in guide.found[spots.index]]).T
    assert np.median(np.hypot(spots.y - y, spots.x - x)) < 0.4
    assert np.median(spots.photons / photons) == pytest.approx(1, abs=0.08)
    assert guide.gain == pytest.approx(2, rel=0.15)
    assert not guide.spots.duplicated(["track", "frame"]).any()
    assert (guide.spots.track.value_counts() >= 10).sum() >= 15


def test_objects_in_a_stack_have_their_true_volume_and_light(follow):
    guide = follow("z-stacks")
    truth, table = guide.practice.reference.squeeze().values, guide.table
    assert table.volume.sum() == pytest.approx(0.1**2 * 0.3 * (truth > guide.threshold).sum(), rel=0.35)
    true_light = [(truth[guide.with_margin == label] - 100).sum() for label in table.index]
    assert np.median(table.light / true_light) == pytest.approx(1, abs=0.03)


def test_each_well_has_the_reporter_that_it_was_given(follow):
    wells = follow("plates").wells
    assert list(wells.index) == [f"{row}0{column}" for row in "BC" for column in (2, 3, 4, 5)]
    assert list(wells["mean"]) == pytest.approx([2, 4, 8, 16] * 2, rel=0.1)
    assert Path("wells.csv").exists()
