"""The clients of S3, Google Cloud Storage and Azure, from a URL and storage options."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from backtrail.spec import OptionError, suggest
from backtrail.storage.urls import SECRET_NAME, Url, scrubbed

StorageOptions = Mapping[str, Any] | None

secrets_seen: set[str] = set()
"""Every credential given so far, since a server may quote one in an error."""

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


def connect(url: Url, given: StorageOptions) -> tuple[fs.FileSystem, str]:
    """The file system of a URL's service, and the path within it."""
    if url.service is None:
        raise OptionError(
            f"{url}: unknown scheme {url.scheme!r}. The known ones are s3://, gs://, abfs://, "
            "file:// and local://, and a database's URL needs --query. In Python, `filesystem=` "
            "takes any PyArrow or fsspec file system."
        )
    path, in_url = _split_url(url)
    options = _checked(url.service, {**in_url, **(given or {})})
    try:
        return _CONNECT[url.service](options, path), path
    except (TypeError, ValueError) as error:
        raise OptionError(f"{url}: {scrubbed(error, secrets_seen)}") from None


def _split_url(url: Url) -> tuple[str, dict[str, Any]]:
    """The path within the service, and the options that the URL carries."""
    if url.service == "abfs":
        return _split_azure_url(url)
    options: dict[str, Any] = url.parameters
    if url.password is not None and url.service == "gs":
        raise OptionError("A gs:// URL takes no password. Give access_token as a storage option.")
    if url.password is not None:
        options |= {"access_key": unquote(url.user or ""), "secret_key": unquote(url.password)}
    elif url.user == "anonymous":
        options["anonymous"] = True
    return url.address.strip("/"), options


def _split_azure_url(url: Url) -> tuple[str, dict[str, Any]]:
    options = {"sas_token": url.query} if "sig" in url.parameters else dict(url.parameters)
    if url.password is not None:
        options["account_key"] = unquote(url.password)
    host, _, below = url.address.partition("/")
    account, _, domain = host.partition(".")
    if not (url.user or domain):  # The host is a container.
        return url.address.strip("/"), options
    options["account_name"] = account
    if domain:
        # National clouds and OneLake have domains of their own, each with a host for both APIs.
        cloud = domain.removeprefix("dfs.").removeprefix("blob.")
        for api in ("blob", "dfs"):
            options.setdefault(f"{api}_storage_authority", f".{api}.{cloud}")
    return f"{url.user or ''}/{below}".strip("/"), options


def _checked(service: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options under PyArrow's names and of its types. Flags and config files give only text."""
    known = _KNOWN_OPTIONS[service].split()
    aliases = _ALIASES | {"token": "session_token" if service == "s3" else "access_token"}
    flat = dict(given)
    if isinstance(flat.get("client_kwargs"), Mapping):
        flat |= flat.pop("client_kwargs")
    if service == "gs" and "token" in flat:
        flat |= _gcsfs_token(flat.pop("token"))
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
        if SECRET_NAME.search(name) and len(str(value)) > 3:
            secrets_seen.add(str(value))
        try:
            options[name] = _typed(name, value)
        except (KeyError, ValueError):
            wanted = "true or false" if name in _SWITCHES else "a number, or a time in ISO form"
            raise OptionError(f"The storage option {spelling!r} must be {wanted}.") from None
    if "://" in options.get("endpoint_override", "") and service != "abfs":
        options["scheme"], host = options["endpoint_override"].split("://", 1)
        options["endpoint_override"] = host.rstrip("/")
    return options


def _gcsfs_token(token: Any) -> dict[str, Any]:
    """gcsfs's `token` names a way of signing in, unless it is an access token."""
    if token == "anon":
        return {"anonymous": True}
    if token in (None, "google_default", "cloud"):  # The client's own search covers these.
        return {}
    if not isinstance(token, str) or token in ("cache", "browser") or os.path.exists(token):
        raise OptionError(
            "The storage option 'token' must be anon, google_default, cloud or an access token. "
            "For a file of credentials, put its path in GOOGLE_APPLICATION_CREDENTIALS."
        )
    return {"access_token": token}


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
            options[f"{api}_storage_authority"] = url.netloc
            options.setdefault(f"{api}_storage_scheme", url.scheme)
    if token := options.get("sas_token"):
        # The client appends it to each URL as it stands, and Azure's portal gives it without the ?.
        options["sas_token"] = f"?{token.removeprefix('?')}"
    account = options.pop("account_name", None) or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise ValueError(
            "name the storage account, as abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH "
            "or with --storage-option account_name=ACCOUNT."
        )
    return fs.AzureFileSystem(account, **options)


_CONNECT = {"s3": _connect_s3, "gs": _connect_gcs, "abfs": _connect_azure}
