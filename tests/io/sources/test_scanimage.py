import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.io.sources.builders import VOLUMES, write_scanimage

TWO_CHANNELS = VOLUMES | {"hChannels.channelSave": "[1;2]"}
FLYBACK = {"hFastZ.discardFlybackFrames": "true", "hFastZ.numDiscardFlybackFrames": 1}


@given(per_file=st.integers(3, 19))
def test_a_recording_is_one_field_of_view_wherever_its_files_end(tmp_path_factory, pixels, opened, per_file):
    folder, volumes = tmp_path_factory.mktemp("split"), pixels(5, 4, 2, 5, 6, dtype="i2")
    frames = volumes.reshape(20, 2, 5, 6)
    for number, start in enumerate(range(0, 20, per_file), 1):
        pages = frames[start : start + per_file].reshape(-1, 5, 6)
        write_scanimage(folder / f"m_00001_{number:05}.tif", pages, TWO_CHANNELS | FLYBACK, start + 1, channels=2)
    for options in ({}, {"pattern": "m_{fov}_{capture}.tif"}):
        assert_array_equal(opened(folder, **options).raw.transpose("capture", "z", "channel", ...), volumes[:, :3])


def test_recordings_that_each_start_at_their_first_frame_stay_apart(tmp_path, pixels, opened):
    for number, pages in enumerate(movies := pixels(2, 6, 5, 6), 1):
        write_scanimage(tmp_path / f"m_{number:05}.tif", pages, VOLUMES)
    assert_array_equal(opened(tmp_path).raw.transpose("fov", "capture", ...), movies.reshape(2, 2, 3, 5, 6))


def test_a_later_file_on_its_own_has_its_planes_in_their_places(tmp_path, pixels, opened, remarks):
    path = write_scanimage(tmp_path / "m_00001_00002.tif", pages := pixels(9, 5, 6), VOLUMES, first=11)
    assert_array_equal(opened(path).raw.transpose("capture", ...), pages[2:8].reshape(2, 3, 5, 6))
    assert "starts within a volume" in remarks(path)
    assert "ends within a time point" in remarks(path)


@pytest.mark.parametrize(("depths", "step"), [("[-5 10 25]", 15), ("[0 10 40]", np.nan), ("0", 8)])
def test_the_listed_depths_override_the_step(tmp_path, pixels, opened, depths, step):
    path = write_scanimage(tmp_path / "a.tif", pixels(6, 5, 6), VOLUMES | {"hStackManager.zs": depths})
    assert opened(path).z_step.item() == pytest.approx(step, nan_ok=True)


def test_the_pixel_size_comes_from_the_tags_or_the_field(tmp_path, pixels, opened):
    field = VOLUMES | {"hRoiManager.imagingFovUm": "[-3 -5;3 -5;3 5;-3 5]"}
    tagged = write_scanimage(
        tmp_path / "a.tif", pixels(3, 5, 6), field, resolution=(8e3, 8e3), resolutionunit="CENTIMETER"
    )
    untagged = opened(write_scanimage(tmp_path / "b.tif", pixels(3, 5, 6), field))
    assert (opened(tagged).pixel_size, untagged.pixel_size, untagged.pixel_aspect) == (1.25, 1, 2)


def test_regions_that_share_a_page_are_fields_of_view(tmp_path, pixels, opened):
    rois = [{"scanfields": {"pixelResolutionXY": [6, 4], "sizeXY": [0.3, 0.2]}}] * 2
    artist = json.dumps({"RoiGroups": {"imagingRoiGroup": {"rois": rois}}})
    settings = {"hRoiManager.mroiEnable": "true", "objectiveResolution": 100}
    path = write_scanimage(tmp_path / "a.tif", pages := pixels(3, 11, 6), settings, extratags=[(315, "s", 0, artist)])
    assert_array_equal(opened(path).raw, [pages[:, :4], pages[:, 7:]])
    assert opened(path).pixel_size.values == pytest.approx(5)
