import os
import traceback

import numpy as np
import pytest

import fmdscale as fs
from fmdscale.io.storage import location, remote
from tests.services import web_server
from tests.store.samples import assert_holds, shards, write_ragged

pytest.importorskip("aiohttp")


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves an archive at ``url``."""
    monkeypatch.setattr(remote, "_RETRY_SECONDS", (0, 0, 0))
    with web_server(tmp_path) as server:
        server.stacks, server.url = write_ragged(tmp_path / "files"), f"{server.root}/a.zarr"
        fs.ingest(tmp_path / "files", tmp_path / "a.zarr")
        yield server


def test_an_archive_is_read_and_verified_on_the_web(web, tmp_path):
    assert_holds(fs.open_archive(web.url).raw, web.stacks)
    shards(tmp_path / "a.zarr")[0].unlink()
    assert [damage.problem for damage in fs.verify(web.url)] == ["missing"]


def test_a_part_is_read_rightly_from_a_server_that_ignores_ranges(web, tmp_path):
    (tmp_path / "digits").write_bytes(b"0123456789")
    assert (location.Location.of(web.url).parent / "digits").read(3, 6) == b"345"


def test_one_image_file_is_read_on_the_web(web):
    url = web.url.replace("a.zarr", "files/Confocal_B/raw/2/frame0001.png")
    assert (fs.open_archive(url).raw.squeeze().values == web.stacks["B", 2][1]).all()


def test_the_web_is_read_only(web):
    with pytest.raises(fs.InputError, match="read-only"):
        fs.save(fs.simulate(), web.url.replace("a.zarr", "b.zarr"))
    assert web.paths == []


def test_passing_faults_are_retried(web):
    web.faults += [503] * 3
    raw = fs.open_archive(web.url).raw
    web.faults += [500, 503]
    assert_holds(raw, web.stacks)
    assert web.faults == []


@pytest.mark.parametrize(("status", "most_requests"), [(403, 14), (503, 8)])
def test_a_lasting_fault_is_named_as_itself_and_without_the_token(web, status, most_requests):
    web.faults += [status] * 50
    signed = web.url + "?token=" + "hunter2"
    with pytest.raises(fs.StoreError, match=str(status)) as error:
        fs.open_archive(signed)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
    assert len(web.paths) <= most_requests


def test_a_token_goes_with_each_request_and_into_no_result(web, tmp_path):
    fs.save(fs.open_archive(f"{web.url}?token=hunter2", masked=False), tmp_path / "copy.zarr")
    assert all(path.endswith("?token=hunter2") for path in web.paths)
    assert_holds(fs.open_archive(tmp_path / "copy.zarr").raw, web.stacks)
    assert "hunter2" not in repr(fs.open_archive(tmp_path / "copy.zarr").to_dict(data=True))


def test_a_fingerprint_follows_the_time_of_change_and_is_unknown_without_it(web, tmp_path):
    file, fingerprints = location.Location.of(f"{web.root}/digits"), []
    for seconds in (1e9, 1e9, 1e9 + 5):
        (tmp_path / "digits").write_bytes(b"0123456789")
        os.utime(tmp_path / "digits", (seconds, seconds))
        fingerprints.append(file.stat().fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    web.left_out.add("Last-Modified")
    assert file.stat().fingerprint is None


def test_a_file_is_read_from_a_server_that_tells_no_sizes(web):
    web.left_out.add("Content-Length")
    url = f"{web.root}/files/Confocal_B/raw/2/frame0001.png"
    assert (fs.open_archive(url).raw.squeeze().values == web.stacks["B", 2][1]).all()


def test_an_ome_zarr_is_read_with_retries_and_its_token(web, tmp_path):
    fs.save(fs.open_archive(tmp_path / "a.zarr").raw.sel(sample="B", fov=2), tmp_path / "one.ome.zarr")
    raw = fs.open_archive(f"{web.root}/one.ome.zarr?token=hunter2").raw
    web.faults += [503, 500]
    np.testing.assert_array_equal(raw.squeeze()[: len(web.stacks["B", 2])], web.stacks["B", 2])
    assert not web.faults and all(path.endswith("?token=hunter2") for path in web.paths)
