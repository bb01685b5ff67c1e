"""From a path or URL to a file system and a path in it, keeping credentials out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from backtrail.spec import BacktrailError, LogError, OptionError, suggest

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_LOCAL_SCHEMES = ("local", "file")
_SERVICES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "abfs": "abfs", "abfss": "abfs"}
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
# A pasted secret key may hold slashes, and a lone question mark is a wildcard.
_LOGIN = re.compile(r"([^/:@]*):([^@]*(?:@[^/@]*)*)@")
_QUERY = re.compile(r"\?(?=\w+=)")

_KNOWN_OPTIONS = {
    "s3": """access_key secret_key session_token anonymous region endpoint_override scheme role_arn
        session_name external_id request_timeout connect_timeout proxy_options tls_ca_file_path
        force_virtual_addressing allow_bucket_creation""",
    "gs": """anonymous access_token credential_token_expiration target_service_account project_id
        endpoint_override scheme retry_time_limit default_bucket_location""",
    "abfs": """account_name account_key sas_token tenant_id client_id client_secret
        blob_storage_authority blob_storage_scheme dfs_storage_authority dfs_storage_scheme
        endpoint_override""",
}
# What fsspec, pandas and Polars users already have in their configs.
_ALIASES = {
    "key": "access_key",
    "access_key_id": "access_key",
    "aws_access_key_id": "access_key",
    "secret": "secret_key",
    "secret_access_key": "secret_key",
    "aws_secret_access_key": "secret_key",
    "aws_session_token": "session_token",
    "region_name": "region",
    "aws_region": "region",
    "anon": "anonymous",
    "project": "project_id",
    "endpoint": "endpoint_override",
    "endpoint_url": "endpoint_override",
    "aws_endpoint_url": "endpoint_override",
}
_SWITCHES = ("anonymous", "force_virtual_addressing", "allow_bucket_creation")
_SECONDS = ("request_timeout", "connect_timeout", "retry_time_limit")
_SECRET_OPTION = re.compile("key|secret|token|proxy|external_id")
_secrets: set[str] = set()
"""Every credential seen, since a server may quote one in an error."""


def redact(path: Location) -> str:
    """A path that is safe to print or save: a URL loses its login and its query."""
    text = os.fspath(path)
    url = _SCHEME.fullmatch(text)
    if not url or url[1].lower() in _LOCAL_SCHEMES:
        return text
    # A name alone before the @ is a container on Azure. Elsewhere it may be a token.
    is_azure = _SERVICES.get(url[1].lower()) == "abfs"
    login = _LOGIN.match(url[2]) or (None if is_azure else re.match(r"[^/@]*@", url[2]))
    return f"{url[1]}://{_QUERY.split(url[2][login.end() if login else 0 :])[0]}"


def local_path(path: Location, filesystem: Any = None) -> Path | None:
    """The path on this machine that a location names, or None if it is somewhere else."""
    text = os.fspath(path)
    if filesystem is not None and not isinstance(filesystem, fs.LocalFileSystem):
        return None
    url = _SCHEME.fullmatch(text)
    if url is None:
        return Path(os.path.expanduser(text))
    if url[1].lower() == "file":
        return Path(unquote(url[2].removeprefix("localhost")))
    return Path(url[2]) if url[1].lower() == "local" else None


def resolve(
    path: Location, storage_options: StorageOptions = None, filesystem: Any = None
) -> tuple[fs.FileSystem, str]:
    """The PyArrow file system that holds `path`, and the path within it.

    `filesystem` may be a PyArrow or an fsspec object; the scheme of `path` is then ignored.
    """
    if (local := local_path(path, filesystem)) is not None:
        return fs.LocalFileSystem(), local.absolute().as_posix()
    if filesystem is not None:
        return _adopt(filesystem, redact(path))
    scheme, _, rest = os.fspath(path).partition("://")
    service = _SERVICES.get(scheme.lower())
    if service is None:
        raise OptionError(
            f"{redact(path)}: unknown scheme {scheme!r}. The known ones are s3://, gs://, abfs://, "
            "file:// and local://. In Python, `filesystem=` takes any PyArrow or fsspec file system."
        )
    inner, in_url = _split_url(service, rest)
    options = _checked(service, {**in_url, **(storage_options or {})})
    with storage_errors(redact(path), "reach"):
        try:
            return _CONNECT[service](options, inner), inner
        except (TypeError, ValueError) as error:
            raise OptionError(f"{redact(path)}: {_scrub(error)}") from None


@contextmanager
def storage_errors(name: str, verb: str) -> Iterator[None]:
    """Turn a file system's failure into a `LogError` that names the file and no credential."""
    try:
        yield
    except BacktrailError:
        raise
    except FileNotFoundError:
        raise LogError(f"{name}: no such file or folder.") from None
    except (OSError, pa.ArrowException) as error:
        raise LogError(f"{name}: cannot {verb} it: {_scrub(error)}") from None


def _scrub(error: Exception) -> str:
    text = str(error)
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(://)[^/\s]*:[^/\s]*@", r"\1", text)
    return " ".join(re.sub(r"\?\w+=\S+", "", text).split())[:600]


def _adopt(filesystem: Any, path: str) -> tuple[fs.FileSystem, str]:
    if isinstance(filesystem, fs.FileSystem):
        return filesystem, path.split("://", 1)[-1].rstrip("/")
    if not hasattr(filesystem, "_strip_protocol"):
        raise OptionError(
            f"filesystem must be a PyArrow or fsspec file system, not {type(filesystem).__name__}."
        )
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), filesystem._strip_protocol(path)


def _split_url(service: str, rest: str) -> tuple[str, dict[str, Any]]:
    """The path within the service, and the options that the URL carries."""
    options: dict[str, Any] = {}
    if login := _LOGIN.match(rest):
        rest = rest[login.end() :]
        user, password = unquote(login[1]), unquote(login[2])
        if service == "s3":
            options |= {"access_key": user, "secret_key": password}
        elif service == "abfs":
            options["account_key"] = password
            rest = f"{user}@{rest}" if user else rest
        else:
            raise OptionError(
                "A gs:// URL takes no password. Give access_token as a storage option."
            )
    rest, *query = _QUERY.split(rest, maxsplit=1)
    if query and service == "abfs" and "sig=" in query[0]:
        options["sas_token"] = f"?{query[0]}"
    elif query:
        options |= dict(parse_qsl(query[0]))
    host, _, below = rest.partition("/")
    if service == "abfs" and ("@" in host or "." in host):
        container, _, account = host.rpartition("@")
        options["account_name"] = account.split(".")[0]
        rest = f"{container}/{below}"
    elif service == "gs" and host.startswith("anonymous@"):
        options["anonymous"] = True
        rest = rest.removeprefix("anonymous@")
    return rest.strip("/"), options


def _checked(service: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options under PyArrow's names and of its types. Flags and config files give only text."""
    known = _KNOWN_OPTIONS[service].split()
    aliases = _ALIASES | {"token": "session_token" if service == "s3" else "access_token"}
    flat = dict(given)
    if isinstance(flat.get("client_kwargs"), Mapping):
        flat |= flat.pop("client_kwargs")
    options = {}
    for spelling, value in flat.items():
        name = spelling.lower().replace("-", "_")
        name = aliases.get(name, name)
        if name not in known:
            # One command may read from one service and write to another.
            if any(name in names.split() for names in _KNOWN_OPTIONS.values()):
                continue
            hint = suggest(name, known, "options")
            raise OptionError(f"{service}:// has no storage option {spelling!r}. {hint}")
        if _SECRET_OPTION.search(name) and len(str(value)) > 3:
            _secrets.add(str(value))
        try:
            options[name] = _typed(name, value)
        except (KeyError, ValueError):
            wanted = "true or false" if name in _SWITCHES else "a number, or a time in ISO form"
            raise OptionError(f"The storage option {spelling!r} must be {wanted}.") from None
    if "://" in options.get("endpoint_override", "") and service != "abfs":
        options["scheme"], host = options["endpoint_override"].split("://", 1)
        options["endpoint_override"] = host.rstrip("/")
    return options


def _typed(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if name in _SWITCHES:
        spellings = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
        return spellings[value.lower()]
    if name == "credential_token_expiration":
        return datetime.fromisoformat(value)
    return float(value) if name in _SECONDS else value


def _connect_s3(options: dict[str, Any], path: str) -> fs.FileSystem:
    environment = os.environ
    endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_override" not in options:
        options |= _checked("s3", {"endpoint_override": endpoint})
    if "region" not in options:
        # Left without a region, the client asks the machine's metadata service for one.
        region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION")
        if not region and "endpoint_override" not in options:
            region = fs.resolve_s3_region(path.partition("/")[0])
        options["region"] = region or "us-east-1"
    return fs.S3FileSystem(**{"connect_timeout": 10, "request_timeout": 60} | options)


def _connect_gcs(options: dict[str, Any], path: str) -> fs.FileSystem:
    # The client's own default is to retry for a quarter of an hour without a word.
    limit = options.get("retry_time_limit", 30)
    options["retry_time_limit"] = (
        limit if isinstance(limit, timedelta) else timedelta(seconds=limit)
    )
    if "access_token" in options:
        options.setdefault("credential_token_expiration", datetime.now(UTC) + timedelta(hours=1))
    return fs.GcsFileSystem(**options)


def _connect_azure(options: dict[str, Any], path: str) -> fs.FileSystem:
    if endpoint := options.pop("endpoint_override", None):
        url = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
        for api in ("blob", "dfs"):
            options.setdefault(f"{api}_storage_authority", url.netloc)
            options.setdefault(f"{api}_storage_scheme", url.scheme)
    account = options.pop("account_name", None) or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise ValueError(
            "name the storage account, as abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH "
            "or with --storage-option account_name=ACCOUNT."
        )
    return fs.AzureFileSystem(account, **options)


_CONNECT = {"s3": _connect_s3, "gs": _connect_gcs, "abfs": _connect_azure}
