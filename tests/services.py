"""Servers and clusters for tests and benchmarks. All listen on loopback, and all keys are dummies."""

import contextlib
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "127.0.0.1"
KEY, SECRET = "dummy", "dummy-secret"
_ROOT = Path(__file__).parents[1]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.02)


class S3Server:
    """Keeps its objects from `stop` to `start`."""

    port = 0

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        """One that owes nothing to fmdscale or fsspec."""
        import boto3
        from botocore.config import Config

        config = Config(retries={"total_max_attempts": 1})
        address = self.environment["AWS_ENDPOINT_URL"]
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return boto3.Session().client("s3", "us-east-1", endpoint_url=address, config=config, **keys)


class Moto(S3Server):
    """Set ``quirk`` to a function of a werkzeug request: the response that it returns, if any, replaces moto's."""

    quirk = None

    def _serve(self, environment, start_response):
        from werkzeug import Request

        response = self.quirk and self.quirk(Request(environment))
        return (response or self.application)(environment, start_response)

    def start(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.application = create_backend_app("s3")
        self.server = make_server(HOST, self.port, self._serve, threaded=True)
        self.port = self.server.port
        self.thread = threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True)
        self.thread.start()

    def stop(self):
        self.server.shutdown()
        self.thread.join()
        self.server.server_close()  # or connections would queue rather than be refused


def s3_error(status, code):
    from werkzeug import Response

    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


def refuse_deletes(request):
    """The quirk of a bucket without the right to delete. A bulk delete succeeds, with an error for each key."""
    from werkzeug import Response

    if request.method == "POST" and "delete" in request.args:
        keys = re.findall("<Key>.*?</Key>", request.get_data(as_text=True))
        errors = "".join(f"<Error>{key}<Code>AccessDenied</Code></Error>" for key in keys)
        return Response(f"<DeleteResult>{errors}</DeleteResult>")
    return s3_error(403, "AccessDenied") if request.method == "DELETE" else None


def refuse_conditional_writes(request):
    """The quirk of a server that knows no ``If-None-Match``."""
    if request.method == "PUT" and "If-None-Match" in request.headers:
        request.get_data()
        return s3_error(501, "NotImplemented")
    return None


class _WebHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.paths.append(self.path)
        return self.send_error(self.server.faults.pop()) if self.server.faults else super().send_head()

    def send_header(self, name, value):
        if name not in self.server.left_out:
            super().send_header(name, value)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def web_server(folder):
    """Serves a folder at ``root``. It first answers with the statuses in ``faults``, and omits headers ``left_out``."""
    with ThreadingHTTPServer((HOST, 0), partial(_WebHandler, directory=folder)) as server:
        server.root, server.faults, server.paths, server.left_out = f"http://{HOST}:{server.server_port}", [], [], set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class SeaweedFS(S3Server):
    def __init__(self, folder):
        if not shutil.which("weed"):
            raise RuntimeError("FMDSCALE_TEST_S3=seaweedfs needs `weed` on PATH.")
        self.folder = Path(folder)
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self.ports["s3.port"]
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def _accepts_objects(self, client):
        from botocore.exceptions import BotoCoreError, ClientError

        if self.process.poll() is not None:
            raise RuntimeError(f"SeaweedFS ended: see {self.folder / 'log'}.")
        with contextlib.suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="lab")
        with contextlib.suppress(BotoCoreError, ClientError):
            return client.put_object(Bucket="lab", Key="ready", Body=b"ready")

    def start(self):
        flags = self.ports | {"ip": HOST, "ip.bind": HOST, "master.telemetry": "false", "s3.port.iceberg": 0}
        flags |= {"dir": ".", "s3.config": "s3.json", "master.volumeSizeLimitMB": 1024, "volume.max": 32}
        with (self.folder / "log").open("ab") as log:
            command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        client = self.client()
        try:
            wait_until(lambda: self._accepts_objects(client), "SeaweedFS")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def s3_server(folder):
    """With the bucket ``lab``: moto, or SeaweedFS if ``FMDSCALE_TEST_S3=seaweedfs``."""
    server = SeaweedFS(folder) if os.environ.get("FMDSCALE_TEST_S3") == "seaweedfs" else Moto()
    server.start()
    try:
        if isinstance(server, Moto):
            server.client().create_bucket(Bucket="lab")
        yield server
    finally:
        server.stop()


class Cluster(contextlib.AbstractContextManager):
    """``dask scheduler`` and ``dask worker`` as processes of their own."""

    def __init__(self, folder, environment=None):
        self.folder, self.environment, self.processes = Path(folder), environment or {}, []
        self.file = self.folder / "scheduler.json"
        self.scheduler = self._dask("scheduler", "--port", 0, "--scheduler-file", self.file)
        try:
            wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"), "the scheduler")
        except BaseException:
            self.__exit__()
            raise
        self.address = json.loads(self.file.read_text())["address"]

    def _dask(self, *arguments):
        loopback = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
        command = [sys.executable, "-m", "dask", *map(str, arguments), *loopback]
        environment = os.environ | self.environment | {"PYTHONPATH": str(_ROOT)}
        with (self.folder / "cluster.log").open("ab") as log:
            self.processes.append(subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log))
        return self.processes[-1]

    def add_worker(self, *flags):
        """Without a nanny, so the process is the worker itself."""
        return self._dask("worker", self.address, "--no-nanny", "--nthreads", 1, "--memory-limit", 0, *flags)

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.wait()
