from contextlib import contextmanager

import pytest

from fmdscale import schema
from fmdscale.saving.files import tiff_files


@contextmanager
def _blocks_of(frames):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "_BLOCK_FRAMES", frames)
        patch.setattr(tiff_files, "_MOST_PIXELS_IN_ONE_TASK", 0)
        yield


@pytest.fixture(scope="session")
def blocks_of():
    """Inside it, tiny images are cut up and staged as large ones are."""
    return _blocks_of


@pytest.fixture
def small_blocks():
    with _blocks_of(2):
        yield
