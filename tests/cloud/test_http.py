import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fmdscale as fs
from fmdscale.io.storage import location
from tests.services import HOST
from tests.store.samples import assert_holds, shards, write_ragged

pytest.importorskip("aiohttp")


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.paths.append(self.path)
        return self.send_error(self.server.faults.pop()) if self.server.faults else super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves an archive. It answers with the statuses in ``faults`` first."""
    monkeypatch.setattr(location, "_RETRY_SECONDS", (0, 0, 0))
    with ThreadingHTTPServer((HOST, 0), partial(Handler, directory=tmp_path)) as server:
        server.stacks, server.faults, server.paths = write_ragged(tmp_path / "files"), [], []
        server.url = f"http://{HOST}:{server.server_port}/a.zarr"
        fs.ingest(tmp_path / "files", tmp_path / "a.zarr")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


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


@pytest.mark.parametrize(("status", "most_requests"), [(403, 2), (503, 8)])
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
