"""Damage raises and names the stack, `verify` finds it, and the job mends it."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fmdscale as fs
from fmdscale.errors import ShardError
from fmdscale.io.archive import manifest
from fmdscale.io.archive.shard import Shard
from fmdscale.io.storage.location import Location
from tests.store.samples import FRAME, assert_holds, flip_bit, frames, plain, shards, versions

HARMS = {
    "missing": lambda path, other: path.unlink(),
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-30]),
    "truncated or": lambda path, other: path.write_bytes(b""),
    "corrupt": lambda path, other: flip_bit(path, 60),
    "stray": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("problem", HARMS)
def test_a_damaged_shard_is_named_found_and_mended_alone(lab, problem):
    first, harmed, last = shards(lab.archive)
    HARMS[problem](harmed, first)
    with pytest.raises(ShardError, match=f"sample=B, fov=2: shard .* is {problem}"):
        fs.open_archive(lab.archive).raw.compute()
    (damage,) = fs.verify(lab.archive)
    assert damage.stack.endswith("sample=B, fov=2") and problem in damage.problem

    others = versions([first, last])
    assert fs.ingest(lab.files, lab.archive).written == 1
    assert versions(others) == others
    assert fs.verify(lab.archive) == []
    assert_holds(plain(lab.archive).raw, lab.stacks)


@pytest.mark.parametrize("problem", ["corrupt", "truncated"])
def test_plain_xarray_also_notices_a_flipped_bit_or_a_truncation(lab, problem):
    HARMS[problem](shards(lab.archive)[0], None)
    with pytest.raises(ValueError, match="checksum"):
        plain(lab.archive)


def test_a_shard_where_no_stack_is_gets_listed_and_removed(lab):
    stray = lab.archive / "raw/c/0/1/0/0/0/0"
    stray.parent.mkdir(parents=True)
    shutil.copy(shards(lab.archive)[0], stray)
    assert_holds(fs.open_archive(lab.archive).raw, lab.stacks)
    assert [damage.shard for damage in fs.verify(lab.archive)] == ["raw/c/0/1/0/0/0/0"]
    fs.ingest(lab.files, lab.archive)
    assert_holds(plain(lab.archive).raw, lab.stacks)


def test_two_shards_of_one_stack_cannot_change_places(tmp_path, two_frame_shards):
    fs.save(xr.DataArray(frames(0, 4), dims=("capture", "y", "x"), name="raw"), tmp_path / "a.zarr")
    shutil.copy(*shards(tmp_path / "a.zarr"))
    assert ["stray" in damage.problem for damage in fs.verify(tmp_path / "a.zarr")] == [True]


def test_listed_damage_outlasts_a_run_that_does_not_cover_it(lab, cli):
    cli("denoise", lab.archive, lab.result)
    expected = plain(lab.result)
    flip_bit(shards(lab.result, "denoised")[0], 60)
    ran = cli("verify", lab.result, "--json")
    assert "1 damaged shard" in ran.error
    assert json.loads(ran.out)[0]["problem"] == "corrupt"
    assert "wrote 0" in cli("denoise", lab.archive, lab.result, "--select", "sample=C").err
    assert "wrote 1 block" in cli("denoise", lab.archive, lab.result).err
    assert cli("verify", lab.result).error is None
    xr.testing.assert_equal(plain(lab.result), expected)


def test_verify_refuses_a_plain_folder(lab, cli):
    assert "not an fmdscale store" in cli("verify", lab.files).error
    assert "does not exist" in cli("verify", lab.files / "nothing.zarr").error


@settings(max_examples=100)
@given(share=st.floats(0, 1, exclude_max=True), truncate=st.booleans())
def test_harm_anywhere_in_a_shard_is_found(tmp_path_factory, share, truncate):
    path = tmp_path_factory.getbasetemp() / "shard"
    shard = Shard(Location.of(path), (1, 3), FRAME, np.dtype(np.uint8), 7, "the stack")
    data = b"".join(shard.encode(frames(0)[None], {}))
    at = int(share * len(data))
    path.write_bytes(data[:at] if truncate else data)
    if not truncate:
        flip_bit(path, at)
    with pytest.raises(ShardError):
        shard.check()


def test_harm_to_a_manifest_raises_or_changes_nothing(lab):
    data, root, raised = (lab.archive / manifest.MANIFEST).read_bytes(), Location.of(lab.archive), 0
    for at in np.random.default_rng(0).choice(len(data), 150, replace=False):
        try:
            decoded = manifest.decode_manifest(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :], root)
        except fs.StoreError:
            raised += 1
        else:  # a zip file has fields that nothing reads
            assert manifest.encode_manifest(decoded) == data
    assert raised > 75


@pytest.mark.parametrize("content", [b"", b"PK garbage"])
def test_a_corrupt_manifest_is_named_and_its_remedy_keeps_the_shards(lab, cli, content):
    (lab.archive / manifest.MANIFEST).write_bytes(content)
    for command in (("info", lab.archive), ("ingest", lab.files, lab.archive)):
        assert "manifest.zip is corrupt" in cli(*command).error
    (lab.archive / manifest.MANIFEST).unlink()
    assert fs.ingest(lab.files, lab.archive).kept == 3
    assert_holds(fs.open_archive(lab.archive).raw, lab.stacks)


def test_a_corrupt_claim_is_named(lab, cli):
    (lab.archive / manifest.CLAIM).write_text("{")
    assert "job.json is corrupt" in cli("ingest", lab.files, lab.archive).error


def test_a_newer_format_asks_for_a_newer_fmdscale(lab, monkeypatch):
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 0)
    with pytest.raises(fs.StoreError, match="needs a newer fmdscale"):
        fs.open_archive(lab.archive)
