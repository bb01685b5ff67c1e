"""URLs taken apart, so that their credentials stay out of messages and saved files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl

LOCAL_SCHEMES = ("local", "file")
SERVICES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "abfs": "abfs", "abfss": "abfs"}
SECRET_NAME = re.compile("key|secret|token|pass|pwd|sig|credential|proxy|external_id", re.I)
VARIABLE = re.compile(r"\$\{(\w+)\}")

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:_-]+)://(.*)", re.DOTALL)
# Passwords are pasted unescaped, so a login ends only at an @ that a valid address follows.
_HOST = r"(?:\[[^\]]*\]|[^@/:?\[,]*)(?::(?:\d+|\$\{\w+\}))?"
_SERVER = re.compile(
    rf"""(?:(?P<user>[^:/]*?)(?::(?P<password>.*?))?@)??
    (?P<address>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)(?:\?(?P<query>[\w.-]+=.*))?""",
    re.VERBOSE | re.DOTALL,
)
# An object's name may hold an @, a secret key slashes, and a lone question mark is a wildcard.
_OBJECT = re.compile(
    r"""(?:(?P<user>[^/:@]*)(?::(?P<password>[^@]*(?:@[^/@]*)*))?@)?
    (?P<address>.*?)(?:\?(?P<query>\w+=.*))?""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True, repr=False)
class Url:
    """The parts as they were written. As text it has neither its login nor its query."""

    scheme: str
    address: str
    """The host or bucket, and the path."""
    user: str | None = None
    password: str | None = None
    query: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Url | None":
        """None for a plain path."""
        if not (found := _SCHEME.fullmatch(text)):
            return None
        scheme, rest = found.groups()
        is_server = scheme.lower() not in SERVICES
        parts = (is_server and _SERVER.fullmatch(rest)) or _OBJECT.fullmatch(rest)
        if parts is None or scheme.lower() in LOCAL_SCHEMES:
            return cls(scheme, rest)
        return cls(scheme, **parts.groupdict())

    @property
    def service(self) -> str | None:
        """`s3`, `gs` or `abfs`, if it is one of them."""
        return SERVICES.get(self.scheme.lower())

    @property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.query or ""))

    def __str__(self) -> str:
        # The name before the @ is a container on Azure. Elsewhere it may be a token.
        container = f"{self.user}@" if self.user and self.service == "abfs" else ""
        return f"{self.scheme}://{container}{self.address}"

    def in_full(self) -> str:
        password = "" if self.password is None else f":{self.password}"
        login = "" if self.user is None else f"{self.user}{password}@"
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{login}{self.address}{query}"


def without_password(text: str) -> str:
    """A URL that is safe to save. It keeps its user, its other settings and any `${VARIABLE}`."""
    if (url := Url.parse(text)) is None:
        return text
    pairs = [pair.partition("=") for pair in (url.query or "").split("&")]
    kept = [
        name + equals + value
        for name, equals, value in pairs
        if not SECRET_NAME.search(name) or VARIABLE.fullmatch(value)
    ]
    is_signed = url.service == "abfs" and "sig" in url.parameters
    url = replace(url, query=None if is_signed else "&".join(kept))
    if url.password is not None and not VARIABLE.fullmatch(url.password):
        # S3's user is the key's id, which is of no use alone.
        url = replace(url, user=None if url.service == "s3" else url.user, password=None)
    return url.in_full()


def scrubbed(error: BaseException, secrets: Iterable[str]) -> str:
    """An error's text on one line, less the credentials that a server or a client may quote."""
    text = str(error)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(://)[^/\s]*:[^/\s]*@", r"\1", text)
    return " ".join(re.sub(r"\?\w+=\S+", "", text).split())[:600]
