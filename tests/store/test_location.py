import errno
import os

import pytest

import fmdscale as fs
from fmdscale.io.storage.location import Location, redact


def test_a_url_is_shown_without_its_secrets():
    signed = Location.of("http://ada:hunter2@127.0.0.1/a.zarr?token=abc") / "raw"
    assert signed.url == "http://ada:hunter2@127.0.0.1/a.zarr/raw?token=abc"
    assert signed.parent.url == "http://ada:hunter2@127.0.0.1/a.zarr?token=abc"
    assert str(signed) == "http://127.0.0.1/a.zarr/raw"
    assert redact("what?a=1.tif") == "what?a=1.tif"


def test_keys_in_a_cloud_url_are_refused_without_being_repeated():
    with pytest.raises(fs.InputError, match="in the environment") as refusal:
        Location.of("s3://key:hunter2@bucket/a.zarr")
    assert "hunter2" not in str(refusal.value)


def test_one_place_has_one_name(tmp_path):
    assert Location.of("s3a://lab/a.zarr/") == Location.of("s3://lab/a.zarr")
    assert Location.of(f"file://{tmp_path}/b/../a.zarr") == Location.of(tmp_path / "a.zarr")
    assert not Location.of("s3://lab/a.zarr").contains(Location.of("s3://lab/a.zarr2"))


def test_an_unknown_kind_of_storage_is_named(cli):
    assert "nfs9:// is no kind of storage" in cli("info", "nfs9://lab/a.zarr").error


@pytest.mark.parametrize("has_links", [True, False])
def test_an_exclusive_write_keeps_the_first_content(tmp_path, monkeypatch, has_links):
    def no_link(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    Location.of(tmp_path / "claim").write([b"first"], exclusive=True)
    with pytest.raises(FileExistsError):
        Location.of(tmp_path / "claim").write([b"second"], exclusive=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_write_survives_the_removal_of_its_temporary_file(tmp_path, monkeypatch):
    def swept(old, new):
        monkeypatch.undo()
        os.unlink(old)
        os.replace(old, new)

    monkeypatch.setattr(os, "replace", swept)
    Location.of(tmp_path / "shard").write([b"pixels"])
    assert (tmp_path / "shard").read_bytes() == b"pixels"


def test_removing_a_link_leaves_what_it_points_to(lab):
    lab.result.mkdir()
    (lab.result / "link").symlink_to(lab.files)
    (Location.of(lab.result) / "link").remove()
    assert not list(lab.result.iterdir()) and list(lab.files.iterdir())
