"""A server among failing disks and clients."""

import re
import shutil
import signal
import socket
import sqlite3
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import uvicorn

import backtrail as bt
from backtrail.serving import connections, create_app
from backtrail.serving.options import ServeOptions
from backtrail.serving.server import bind
from tests.policy.examples import PLAN, X, fixed_policy
from tests.serving.conftest import client_of, command

HEAD = b"POST /act HTTP/1.1\r\nHost: here\r\nContent-Length: 900000\r\n\r\n"
STALLS = (b"", HEAD[:20], HEAD + b'{"rows": [')


def test_big_row(serve, tmp_path):
    client = serve(fixed_policy([0, 1, 0], features=(X, PLAN)), log=tmp_path)
    client.act({"x": 2**70, "plan": "free"}, {"x": None, "plan": "x" * 1_050_000})
    logs = bt.read(tmp_path)
    assert sorted(map(len, logs.spec.features[1].categories)) == [4, 1_050_000]
    assert 2.0**70 in logs.load().features["x"].tolist()


def test_policies_that_disagree_on_a_features_kind_share_a_log(serve, tmp_path):
    as_category = PLAN.model_copy(update={"name": "x"})
    serve(fixed_policy([0, 1, 0], features=(as_category,)), log=tmp_path).act({"x": "free"})
    serve(fixed_policy([0, 1, 0]), log=tmp_path).act({"x": 7})
    assert set(bt.read(tmp_path).spec.features[0].categories) == {"7", "free"}


def test_silent_server_with_a_full_disk(serve, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("backtrail.serving.decision_log._RETRY_SECONDS", 0.2)
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: opened.append(connect(*a, **k)) or opened[-1]
    )
    client = serve(fixed_policy([0, 1, 0]), log=tmp_path)
    opened[-1].execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk.
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full)
        assert client.get("/health").status_code == 503
        assert client.post("/act", json={"rows": [{"x": 1}] * 500}).status_code == 503
        health = client.get("/health")
    assert (health.status_code, health.json()["logging"]) == (503, False)
    assert "disk is full" in health.json()["error"] and "disk is full" in capsys.readouterr().err

    opened[-1].execute("PRAGMA max_page_count = 100000")
    client.wait_for(status="ok", logging=True)
    assert "can be written again" in capsys.readouterr().err


def test_silent_server_with_its_log_deleted(serve, tmp_path, capsys):
    client = serve(fixed_policy([0, 1, 0]), log=tmp_path / "log")
    (decision,) = client.act({"x": 1})
    shutil.rmtree(tmp_path / "log")
    assert client.get("/health").status_code == 503
    assert client.post("/reward", json={"id": decision["id"], "reward": 1}).status_code == 503
    assert client.post("/act", json={"rows": [{"x": 1}]}).status_code == 503
    assert capsys.readouterr().err.count("deleted, moved or replaced") == 1


def stalled(stack, port, count):
    clients = [socket.create_connection(("127.0.0.1", port), 60) for _ in range(count)]
    for number, client in enumerate(clients):
        stack.enter_context(closing(client)).sendall(STALLS[number % len(STALLS)])
    return clients


def test_stalled_clients(monkeypatch, caplog):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.2)
    app = create_app(fixed_policy([0, 1, 0]))
    server = uvicorn.Server(uvicorn.Config(app, http=connections.Connection, log_config=None))
    with bind(ServeOptions(port=0)) as listener, ExitStack() as stack:
        listener.listen()
        port, thread = (
            listener.getsockname()[1],
            threading.Thread(target=server.run, args=([listener],)),
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        *silent, trickling = stalled(stack, port, 30)
        busy = stack.enter_context(client_of(f"http://127.0.0.1:{port}"))
        with pytest.raises(ConnectionError):
            for _ in range(3000):
                trickling.sendall(b" ")
                busy.act({"x": 1})
                time.sleep(0.02)
        for client in silent:
            with suppress(ConnectionResetError):
                assert client.recv(1) == b""
        busy.act({"x": 1})
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("value", [b"{}", b"0.5"])
def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(serve, value):
    client = serve(fixed_policy([0, 1, 0]))
    body = b'{"rows": [' + (value + b",") * (15_000_000 // (len(value) + 1)) + b"0]}"
    tracemalloc.start()
    try:
        answer = client.post("/act", content=body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (answer.status_code, answer.json()["field"]) == (413, "rows")
    assert peak < 5 * len(body)


@pytest.mark.slow
def test_sigterm_among_stalled_clients_is_quiet_and_refusals_leave_no_memory(tmp_path):
    fixed_policy([0, 1, 0]).save(tmp_path)
    with command(tmp_path) as (process, address), ExitStack() as stack:
        client = stack.enter_context(client_of(address))
        client.act({"x": 1})
        before = resident_bytes(process)
        for rows in (1_400_000, 10_000_000):
            body = b'{"rows": [' + b",".join([b"{}"] * rows) + b"]}"
            assert client.post("/act", content=body).status_code == 413
        client.act({"x": 1})
        assert resident_bytes(process) - before < 100e6
        stalled(stack, int(address.rpartition(":")[2]), 300)
        client.act({"x": 1})
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), process.stderr.read()) == (0, "")


def resident_bytes(process):
    status = Path(f"/proc/{process.pid}/status")
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1]) if status.exists() else 0
