import shutil
from types import SimpleNamespace

import pytest

import fmdscale as fs
from fmdscale import schema
from tests.store.samples import FRAME, write_ragged


@pytest.fixture
def two_frame_shards(monkeypatch):
    monkeypatch.setattr(schema, "_BLOCK_PIXELS", 2 * FRAME[0] * FRAME[1])


@pytest.fixture(scope="session")
def _recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ingested")
    stacks = write_ragged(folder / "files")
    return folder, stacks


@pytest.fixture
def lab(_recorded, tmp_path):
    """A ragged folder of images and its archive, both the test's own, and a place for a result."""
    folder, stacks = _recorded
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    paths = {name: tmp_path / f"{name}.zarr" for name in ("archive", "result")}
    fs.ingest(tmp_path / "files", paths["archive"])
    return SimpleNamespace(files=tmp_path / "files", stacks=dict(stacks), **paths)
