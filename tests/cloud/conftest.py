import uuid

import pytest

from fmdscale.io.storage import location
from tests.services import s3_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def forget_connections():
    def forget():
        location._filesystem.cache_clear()
        pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()

    forget()
    yield forget
    forget()


@pytest.fixture
def bucket(s3, monkeypatch, forget_connections):
    """The URL of an empty prefix. The libraries' own retries are off, so that ours are what is tested."""
    for name, value in (s3.environment | {"AWS_MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    return f"s3://lab/{uuid.uuid4().hex}"
