import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn

from backtrail.serving import create_app
from backtrail.serving.options import ServeOptions
from backtrail.serving.server import bind


class Client(httpx.Client):
    def act(self, *rows, **more):
        answer = self.post("/act", json={"rows": rows, **more})
        assert answer.status_code == 200, answer.text
        return answer.json()["decisions"]

    def reward(self, decision, reward, **more):
        answer = self.post("/reward", json={"id": decision["id"], "reward": reward, **more})
        assert answer.status_code == 200, answer.text
        return answer.json()

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"backtrail_{name}")
        )

    def wait_for(self, **health):
        deadline = time.monotonic() + 120
        while not health.items() <= self.get("/health").json().items():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def client_of(address):
    # Plain HTTP needs no certificates, and loading them is slow.
    return Client(base_url=address, trust_env=False, verify=False, timeout=120)


@contextmanager
def running(source, **options):
    """The real server on a loopback port, in a thread so that JAX is not imported again."""
    app = create_app(source, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with bind(ServeOptions(port=0)) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


@contextmanager
def command(*arguments):
    line = [sys.executable, "-m", "backtrail", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"Serving on (\S+)", line) for line in process.stderr)
            yield process, next(filter(None, found))[1]
        finally:
            process.kill()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda source, **options: stack.enter_context(running(source, **options))
