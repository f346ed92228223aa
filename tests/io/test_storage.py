import errno
import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import fmdscale as fs
from fmdscale.io.sources.listing import list_files
from fmdscale.io.sources.remarks import Remarks
from fmdscale.io.storage import local, remote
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
    assert "nfs9:// is not a kind of storage" in cli("info", "nfs9://lab/a.zarr").error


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


def test_removing_a_link_leaves_what_it_points_to(tmp_path):
    (root := Location.of(tmp_path) / "data/cells.tif").write([b"pixels"])
    (tmp_path / "link").symlink_to(tmp_path / "data")
    (Location.of(tmp_path) / "link").remove()
    assert os.listdir(tmp_path) == ["data"] and root.read() == b"pixels"


def test_removing_files_takes_only_the_folders_that_they_leave_empty(tmp_path):
    root = Location.of(tmp_path / "root")
    for path in ("a/b/1", "a/c/2", "d/3"):
        (root / path).write([b""])
    root.remove_all(["a/b/1", "d/3", "absent/4"])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["2", "a", "c", "root"]


@pytest.mark.parametrize(
    "spelling",
    [
        "S3://lab//x/../a.zarr/",
        "https://lab.s3.eu-west-1.amazonaws.com/a.zarr?signature=1",
        "https://s3.amazonaws.com:443/lab/%61.zarr",
        "http://localhost:9/lab/a.zarr",  # the endpoint that conftest.py sets
    ],
)
def test_a_place_in_a_bucket_is_known_under_other_spellings(spelling, monkeypatch):
    monkeypatch.delattr(remote, "_filesystem")  # only names are compared, and nothing can be opened
    assert Location.of("s3://lab/a.zarr").is_same(Location.of(spelling))
    assert Location.of("s3://lab").first_overlap([Location.of(spelling) / "raw"])
    assert not Location.of("s3://lab/a").first_overlap([Location.of(spelling), Location.of("/lab/a")])


def test_a_file_is_known_through_links(tmp_path):
    root = Location.of(tmp_path)
    (file := root / "data/day/cells.tif").write([b"pixels"])
    (tmp_path / "other").mkdir()
    (tmp_path / "other/soft.tif").symlink_to(file.url)
    (tmp_path / "other/folder").symlink_to(file.parent.url)
    os.link(file.url, tmp_path / "hard.tif")
    for name in ("other/soft.tif", "other/folder/cells.tif", "hard.tif"):
        assert file.is_same(root / name) and file.first_overlap([root / "absent", root / name]) == root / name
    for name in ("other/soft.tif", "other/folder/cells.tif", "other/folder/not/yet"):
        assert (root / "data").contains(root / name) and (root / "data").first_overlap([root / name])
    assert not (root / "data").first_overlap([root / "other", root / "data2", root / "absent/data"])


IN_BIND_MOUNTS = """
from fmdscale.io.storage.location import Location
data, again, part, other = map(Location.of, ["data", "Data", "part of it", "other"])
assert data.is_same(again) and data.contains(again / "new/a.tif") and (again / "day").is_same(part)
assert data.contains(part / "new") and (part / "new").first_overlap([other, data]) == data
assert not part.contains(data) and not other.first_overlap([data, again, part])
"""


def test_a_folder_is_known_through_bind_mounts(tmp_path):
    """These also stand in for a disk that ignores case."""
    for name in ("data/day", "Data", "part of it", "other"):
        (tmp_path / name).mkdir(parents=True)
    mounts = "mount --bind data Data && mount --bind data/day 'part of it'"
    if sys.platform != "linux" or subprocess.run(f'unshare -m sh -c "{mounts}"', shell=True, cwd=tmp_path).returncode:
        pytest.skip("needs the right to make a mount namespace")
    command = ["unshare", "-m", "sh", "-c", f'{mounts} && "$0" -c "$1"', sys.executable, IN_BIND_MOUNTS]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.skipif(sys.platform == "win32", reason="folders are not flushed")
def test_flushing_reaches_the_files_and_every_folder_above_them(tmp_path, monkeypatch):
    root, synced = Location.of(tmp_path / "new/a.zarr"), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    def inodes(*paths):
        return {os.stat((root / path).url).st_ino for path in paths}

    for path in ("c/0/0", "c/1/0"):
        (root / path).write([b"pixels"])
    assert not synced
    root.flush(["c/0/0"])
    assert inodes("c/0/0", "c/0", "c", ".", "..", "../..") <= synced and not inodes("c/1/0") & synced
    root.flush()
    (root / "own/manifest").write([b"last"], durable=True)
    assert inodes("c/1/0", "c/1", "own/manifest", "own") <= synced


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has syncfs")
def test_very_many_files_are_flushed_in_one_call(tmp_path, monkeypatch):
    root, calls = Location.of(tmp_path), []
    for i in range(3):
        (root / f"{i}/0").write([b"pixels"])
    monkeypatch.setattr(local, "_MOST_FSYNCS", 2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    monkeypatch.setattr(local, "_syncfs", lambda descriptor, call=local._syncfs: calls.append(call(descriptor)))
    root.flush()
    assert calls == [None]


def failing(kind=Exception, *arguments, **attributes):
    error = kind(*arguments)
    vars(error).update(attributes)
    return error


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (OSError("Forbidden: b/lab/o/a.zarr"), False),  # as gcsfs reports a 403
        (failing(code=401), False),  # and its other statuses
        (failing(code=503), True),
        (failing(status_code=403), False),  # Azure's
        (failing(response={"ResponseMetadata": {"HTTPStatusCode": 501}}), False),  # botocore's
        (ConnectionResetError(), True),
        (ValueError("a fault of the library"), False),
    ],
)
def test_only_passing_faults_of_a_server_are_retried(monkeypatch, error, is_retried):
    def fail():
        raise error

    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=(pauses := []).append))
    with pytest.raises(fs.StoreError, match="memory://lab"):
        Location.of("memory://lab").attempt(fail)
    assert bool(pauses) == is_retried


def test_other_storage_of_fsspec_is_written_moved_and_removed():
    root = Location.of(f"memory://{os.getpid()}-lab")
    for name in ("a/1", "a/[1]", "b/2"):
        (root / name).write([name.encode()], exclusive=True)
    (root / "b/2").move_to(root / "c")
    root.remove_all(["a/[1]"])
    assert {name: (root / name).read() for name in root.files()} == {"a/1": b"a/1", "c": b"b/2"}
    root.remove()
    assert not root.files()


def test_a_listing_does_not_use_the_systems_own_joining_of_paths(tmp_path, monkeypatch):
    """On Windows ``DirEntry.path`` has a backslash, with which the other files of a set would not be found."""

    class WindowsEntry:
        def __init__(self, entry):
            self.entry, self.path = entry, "\\".join(os.path.split(entry.path))

        def __getattr__(self, name):
            return getattr(self.entry, name)

        def __fspath__(self):
            return self.entry.path

    for name in ("a.tif", "b.tif"):
        (Location.of(tmp_path) / f"day/{name}").write([name.encode()])
    scan = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: nullcontext([WindowsEntry(entry) for entry in scan(path)]))
        first = list_files(Location.of(tmp_path), Remarks())[0][0]
    assert first.beside("b.tif").read() == b"b.tif"


@pytest.mark.parametrize("name", ["a::b.zarr", "a::b.ome.zarr", "a::b.tif", "a::b"])
@pytest.mark.skipif(sys.platform == "win32", reason="no name may hold a colon")
def test_two_colons_in_a_path_are_part_of_its_name(tmp_path, name):
    pixels = np.arange(24, dtype="uint16").reshape(2, 3, 4)
    fs.save(pixels, target := tmp_path / "day::1" / name)
    assert os.listdir(tmp_path) == ["day::1"] and os.listdir(target.parent) == [name]
    (stored,) = fs.open_archive(str(target)).data_vars.values()
    np.testing.assert_array_equal(stored.squeeze(), pixels)


@pytest.mark.parametrize("chain", ["simplecache::memory://lab/a.zarr", "zip://a.zarr::memory://lab/a.zip"])
def test_a_chain_of_urls_is_refused_as_such(cli, chain):
    assert f"{chain} is a chain of URLs" in cli("info", chain).error


@pytest.mark.parametrize("field", ["etag", "last_modified"])
def test_the_fingerprint_of_a_blob_follows_what_azure_tells_of_it(monkeypatch, field):
    def fingerprint(**details):
        blobs = SimpleNamespace(info=lambda url: {"type": "file", "size": 9, **details})
        monkeypatch.setattr(remote, "_filesystem", lambda *_: blobs)
        return Location.of("abfs://lab/cells.tif").stat().fingerprint

    assert fingerprint(**{field: "1"}) == fingerprint(**{field: "1"}) != fingerprint(**{field: "2"})
    assert fingerprint() is None
