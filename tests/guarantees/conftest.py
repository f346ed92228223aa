"""One suite holds the guarantees for every target, through public functions and the command alone.

A test that takes ``target`` runs once for each kind, on disk. Marked ``s3`` it also runs in a bucket, for the
kinds that the mark names or else for all. With ``--thorough`` every test does. ``kinds`` and ``places`` limit a test.
"""

import itertools
import os

import dask
import pytest

from tests.exports.conftest import _blocks_of
from tests.guarantees.places import Bucket, Disk
from tests.guarantees.recordings import record
from tests.guarantees.targets import KINDS, Target


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        marks = {mark.name: mark.args for mark in metafunc.definition.iter_markers()}
        quick = {(kind, "disk") for kind in KINDS} | {(kind, "s3") for kind in marks.get("s3", [None]) or KINDS}
        cases = itertools.product(marks.get("kinds", KINDS), marks.get("places", ["disk", "s3"]))
        cases = [case for case in cases if case in quick or metafunc.config.getoption("thorough")]
        metafunc.parametrize("target", cases, indirect=True, ids="-".join)


@pytest.fixture
def target(request, tmp_path):
    kind, place = request.param
    if place == "disk":
        return Target(kind, Disk(tmp_path / "place"))
    return Target(kind, Bucket(tmp_path / "place", *map(request.getfixturevalue, ("s3", "bucket"))))


@pytest.fixture(autouse=True)
def quick_runs(monkeypatch):
    """Blocks of two frames, so that tiny movies are cut up as large ones are. One thread, and no wait for the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with _blocks_of(2), dask.config.set(scheduler="sync", num_workers=1):
        yield


@pytest.fixture
def source(tmp_path):
    return tmp_path / "exp"


@pytest.fixture
def movies(source, target):
    """Fills the source, and gives the frames' numbers by file. The first movie has two blocks."""
    numbers = {"ctrl.tif": (1, 2, 3)} | ({} if target.kind == "tiff" else {"drug.tif": (4, 5)})
    return {name: record(source / name, own) for name, own in numbers.items()}
