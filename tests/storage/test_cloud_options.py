"""What the cloud clients send and receive, against a small server on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from backtrail.spec import LogError, OptionError
from backtrail.storage import Location, find_files, list_files, without_password

CSV = b"action,reward\n" + b"".join(b"%d,%d\n" % (i % 2, i) for i in range(2000))


@pytest.fixture
def service():
    """Holds logs/a.csv as `gcloud storage cp --gzip-local` stores it, and notes each request."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            size = len(gzip.compress(CSV))
            status, headers, body = 404, {}, b""
            if "/o/a.csv" in self.path and "alt=media" in self.path:
                # As Google documents it: the range is ignored, and the whole object is unpacked.
                status, body = 200, CSV
                headers = {
                    "x-guploader-response-body-transformations": "gunzipped",
                    "x-goog-stored-content-encoding": "gzip",
                    "x-goog-stored-content-length": size,
                }
            elif "/o/a.csv" in self.path:
                stored = {
                    "bucket": "logs",
                    "name": "a.csv",
                    "size": size,
                    "contentEncoding": "gzip",
                }
                status, body = 200, json.dumps(stored).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield {"endpoint_override": f"http://127.0.0.1:{server.server_port}"}, requests
        server.shutdown()


def test_gcs_gzip(service):
    location = Location("gs://logs/a.csv", service[0] | {"anonymous": True})
    assert list_files(location)[0].local().read_bytes() == CSV
    assert location.open().read() == CSV


@pytest.mark.parametrize(("token", "sent"), [("anon", None), ("ya29.dummy", "Bearer ya29.dummy")])
def test_cloud_options_gcsfs_token(service, token, sent):
    options, requests = service
    assert Location("gs://logs/a.csv", options | {"token": token}).exists()
    assert {authorization for _, authorization in requests} == {sent}


def test_cloud_options_gcsfs_token_file_is_not_sent(service, tmp_path):
    options, requests = service
    (key := tmp_path / "key.json").write_text("{}")
    for token in (str(key), {"type": "service_account"}, "browser"):
        with pytest.raises(OptionError, match="GOOGLE_APPLICATION_CREDENTIALS"):
            Location("gs://logs/a.csv", options | {"token": token}).exists()
    assert not requests


@pytest.mark.parametrize("mark", ["", "?"])
def test_cloud_options_azure_requests_are_signed(service, mark):
    options, requests = service
    signed = options | {"sas_token": f"{mark}sv=2024-11-04&sig=dummy"}
    with pytest.raises(LogError):
        list_files("abfs://logs@dummy.dfs.core.windows.net/a.csv", signed)
    assert requests
    assert all(path.startswith("/dummy/logs") and "sig=dummy" in path for path, _ in requests)


@pytest.mark.parametrize(
    ("host", "cloud"),
    [
        ("dummy.dfs.core.windows.net", "core.windows.net"),
        ("dummy.blob.core.chinacloudapi.cn", "core.chinacloudapi.cn"),
        ("onelake.dfs.fabric.microsoft.com", "fabric.microsoft.com"),
    ],
)
def test_cloud_options_azure_hosts_are_kept(monkeypatch, host, cloud):
    """No client is made, since it would be one for a real host."""
    monkeypatch.setattr("pyarrow.fs.AzureFileSystem", lambda account, **options: (account, options))
    location = Location(f"abfss://logs@{host}/a.csv")
    authorities = {f"{api}_storage_authority": f".{api}.{cloud}" for api in ("blob", "dfs")}
    assert (location.filesystem, location.path) == ((host.split(".")[0], authorities), "logs/a.csv")


def test_a_file_is_found_again_with_its_url_s_query(service):
    url = f"gs://logs/a.csv?anonymous=true&endpoint_override={service[0]['endpoint_override']}"
    (file,) = find_files(url)
    assert (file.name, file.url) == ("gs://logs/a.csv", url)


@pytest.mark.parametrize(
    ("url", "shown", "saved"),
    [
        ("s3://ID:se/cr@et@b/x/a@b.csv?region=x", "s3://b/x/a@b.csv", "s3://b/x/a@b.csv?region=x"),
        ("s3://b/a?secret_key=x&scheme=http", "s3://b/a", "s3://b/a?scheme=http"),
        ("abfs://box@account/a?sv=1&sig=secret", "abfs://box@account/a", "abfs://box@account/a"),
        ("postgresql://me:p@s/s@h:1/d", "postgresql://h:1/d", "postgresql://me@h:1/d"),
        ("postgresql://me@x:p?a=b@h/d", "postgresql://h/d", "postgresql://me@x@h/d"),
        ("postgresql://h:1/d?password=p@s", "postgresql://h:1/d", "postgresql://h:1/d"),
        ("postgresql://me:${P}@[::1]/d", "postgresql://[::1]/d", "postgresql://me:${P}@[::1]/d"),
        ("jdbc:postgresql://h/d?password=p", "jdbc:postgresql://h/d", "jdbc:postgresql://h/d"),
        ("s3://bucket/part-?.csv",) * 3,
        ("memory://dir/a@b-?.csv",) * 3,
        ("odd:name@2?x=1.csv",) * 3,
    ],
)
def test_urls_lose_their_credentials(url, shown, saved):
    assert (str(Location(url)), without_password(url)) == (shown, saved)
