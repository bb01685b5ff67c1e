import gzip
import select
import socket
import socketserver
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from backtrail.spec import LogError
from backtrail.storage import Location, find_files, list_files

pytestmark = pytest.mark.slow

CSV = b"user,x,action,reward\na,1,0,1\na,2,1,2\nb,3,1,4\n"


def put(bucket, name, content):
    with Location(f"{bucket.url}/{name}", bucket.options).uploading() as draft:
        draft.write_bytes(content)


def test_files_and_folders_go_up_and_come_back(bucket):
    put(bucket, "trip/day=1/a.csv.gz", gzip.compress(CSV))
    (file,) = list_files(f"{bucket.url}/trip/*/*.gz", bucket.options)
    assert (file.head(), file.partitions) == (CSV, {"day": "1"})
    for names in (["manifest", "old"], ["manifest", "new"]):
        with Location(f"{bucket.url}/trip/folder", bucket.options).uploading(
            last="manifest"
        ) as draft:
            draft.mkdir()
            for name in names:
                (draft / name).write_text(names[1])
    assert Location(f"{bucket.url}/trip", bucket.options).entries() == [
        "day=1/a.csv.gz",
        "folder/manifest",
        "folder/new",
    ]
    with Location(f"{bucket.url}/trip/folder", bucket.options).downloaded() as copy:
        assert (copy / "manifest").read_text() == "new"
    assert not Location(f"{bucket.url}/trip/absent", bucket.options).exists()


def test_a_listing_goes_past_a_thousand_keys(s3):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    for number in range(1050):
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object("logs", f"many/{number}.csv", CSV)
    files = find_files(f"{s3.url}/many", s3.options)
    assert [file.name for file in files] == [f"s3://logs/many/{n}.csv" for n in range(1050)]


@contextmanager
def dropping(bucket, drops, after=50_000):
    """Options for a relay to the bucket that cuts the first `drops` long transfers short."""
    dropped = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", bucket.port)) as upstream:
                other, carried = {self.request: upstream, upstream: self.request}, 0
                while ready := select.select(list(other), [], [], 5)[0]:
                    data = ready[0].recv(2**14)
                    carried += len(data)
                    if carried > after and len(dropped) < drops:
                        return dropped.append(carried)
                    if not data:
                        return None
                    other[ready[0]].sendall(data)
            return None

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            endpoint = f"http://127.0.0.1:{relay.server_address[1]}"
            yield bucket.options | {"endpoint_override": endpoint}, dropped
        finally:
            relay.shutdown()


def test_a_download_survives_dropped_connections(s3):
    content = np.random.default_rng(0).bytes(200_000)
    put(s3, "drops/once.bin", content)
    with dropping(s3, drops=4) as (options, dropped):
        (file,) = list_files(f"{s3.url}/drops/once.bin", options)
    assert len(dropped) == 4
    assert file.local().read_bytes() == content


def test_a_lost_connection_is_named_and_leaves_the_old_content(s3):
    content = np.random.default_rng(0).bytes(200_000)
    put(s3, "lost/always.bin", content)
    url = f"{s3.url}/lost/always.bin"
    with dropping(s3, drops=1000) as (options, _):
        with pytest.raises(LogError, match=f"{url}: cannot download"):
            list_files(url, options)
        with (
            pytest.raises(LogError, match=f"{url}: cannot write"),
            Location(url, options).uploading() as draft,
        ):
            draft.write_bytes(content[::-1])
    assert Location(f"{s3.url}/lost", s3.options).entries() == ["always.bin"]
    assert list_files(url, s3.options)[0].local().read_bytes() == content


def test_credentials_in_a_url_work_and_are_not_shown(s3):
    put(s3, "login/a.csv", CSV)
    base = "s3://dummy-id:dummy/secret@logs/login"
    query = f"?region=us-east-1&endpoint_override=http://127.0.0.1:{s3.port}"
    (file,) = list_files(base + query)
    assert (file.name, file.head()) == ("s3://logs/login/a.csv", CSV)
    assert "dummy" not in repr(file)
    with pytest.raises(LogError, match=r"^s3://logs/login/b.csv: no such file or folder.$"):
        list_files(f"{base}/b.csv{query}")


def test_logs_and_stores_in_a_bucket(bucket, cli):
    put(bucket, "raw/a.csv.gz", gzip.compress(CSV))
    store = f"{bucket.url}/store"
    converted = cli("convert", f"{bucket.url}/raw", "--episode=user", "--out", store, *bucket.flags)
    assert converted.status == 0, converted.err
    summary = cli("inspect", store, "--json", *bucket.flags).json
    assert (summary["rows"], summary["episodes"], summary["mean_return"]) == (3, 2, 3.5)
    with Location(store, bucket.options).downloaded() as copy:
        assert not any(b"dummy-" in path.read_bytes() for path in copy.rglob("*") if path.is_file())


def test_a_policy_in_a_bucket(bucket, cli):
    put(bucket, "training/a.csv", CSV)
    logs, policy = f"{bucket.url}/training/a.csv", f"{bucket.url}/policy"
    settings = ["--episode=user", "--algorithm=constant"]
    trained = cli("train", logs, *settings, "--out", policy, *bucket.flags)
    assert trained.status == 0, trained.err
    acted = cli("act", policy, logs, "--out", f"{bucket.url}/acted.csv", *bucket.flags)
    assert acted.status == 0, acted.err
    (decisions,) = list_files(f"{bucket.url}/acted.csv", bucket.options)
    assert decisions.head().count(b"\n") == 4
    with Location(policy, bucket.options).downloaded() as copy:
        saved = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    for shown in (saved.decode("latin-1"), trained.out + trained.err, acted.out + acted.err):
        assert not any(value in shown for key, value in bucket.options.items() if "key" in key)
