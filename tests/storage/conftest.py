"""Emulators of the three cloud services. Each client gets a loopback endpoint and dummy keys."""

import base64
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from backtrail.storage import Location


@dataclass
class Bucket:
    url: str
    options: dict
    port: int

    @property
    def flags(self):
        return [f"--storage-option={key}={value}" for key, value in self.options.items()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def server(command, port, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([str(part) for part in command], **quiet, **options)
    try:
        deadline = time.monotonic() + 90
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            assert process.poll() is None and time.monotonic() < deadline, (
                f"{command} did not start"
            )
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def s3():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
        moto.start()
        options = {
            "endpoint_override": f"http://127.0.0.1:{port}",
            "region": "us-east-1",
            "access_key": "dummy-access-key",
            "secret_key": "dummy-secret-key",
        }
        Location("s3://logs", options | {"allow_bucket_creation": True}).filesystem.create_dir(
            "logs"
        )
        yield Bucket("s3://logs", options, port)
        moto.stop()


@pytest.fixture(scope="session")
def gcs():
    pytest.importorskip("gcp_storage_emulator", reason="gcp-storage-emulator is not installed")
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    with server([*command, "--port", port, "--in-memory", "--default-bucket", "logs"], port):
        options = {"endpoint_override": f"http://127.0.0.1:{port}", "anonymous": "true"}
        yield Bucket("gs://logs", options | {"retry_time_limit": "2"}, port)


@pytest.fixture(scope="session")
def azure():
    program = shutil.which("azurite-blob")
    if program is None:
        pytest.skip("azurite-blob is not on PATH; `npm install -g azurite` provides it")
    port, key = free_port(), base64.b64encode(b"dummy-account-key").decode()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with server(command, port, env=os.environ | {"AZURITE_ACCOUNTS": f"dummy:{key}"}):
        options = {"endpoint_override": f"http://127.0.0.1:{port}", "account_key": key}
        url = "abfs://logs@dummy.dfs.core.windows.net"
        Location(url, options).filesystem.create_dir("logs")
        yield Bucket(url, options, port)


@pytest.fixture(params=["s3", "gcs", "azure"])
def bucket(request):
    return request.getfixturevalue(request.param)
