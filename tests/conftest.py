import os
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from fmdscale.cli import main
from fmdscale.cluster.schedulers import current_client
from fmdscale.io.storage import remote
from tests.services import Moto, s3_server

# Set before any client or worker starts, so that no test can look for real credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
)

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="hold every guarantee on S3 too, and kill at every write")
    parser.addoption("--sequences", type=int, help="how many new random sequences the stateful test tries")


@pytest.fixture(scope="module", autouse=True)
def no_client_is_left_behind():
    """Later tests would send their work to its dead cluster."""
    yield
    assert current_client() is None


@pytest.fixture(scope="session")
def data():
    """The folder of real images."""
    if not os.environ.get("FMDSCALE_DATA"):
        pytest.skip("needs the real data: set FMDSCALE_DATA")
    return Path(os.environ["FMDSCALE_DATA"])


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. `error` is its message if it fails, else None."""

    def run(*arguments):
        error = None
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            error = str(stop.code) if stop.code else None
        captured = capsys.readouterr()
        return SimpleNamespace(out=captured.out, err=captured.err, error=error)

    return run


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def forget_connections():
    def forget():
        remote._filesystem.cache_clear()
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


@pytest.fixture
def quirk(s3, bucket):
    """Call it with a function that answers some requests in the S3 server's place."""
    if not isinstance(s3, Moto):
        pytest.skip("only moto's answers can be changed")
    yield lambda answer: setattr(s3, "quirk", answer)
    s3.quirk = None
