"""Listening, and stopping cleanly."""

import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backtrail.serving.options import TOKEN_VARIABLE, ServeOptions
from backtrail.spec import OptionError, import_extra

if TYPE_CHECKING:
    from fastapi import FastAPI

    from backtrail.serving.following import Source

_NEEDED = ("fastapi", "fastapi_offline", "uvicorn", "httptools", "prometheus_client")
_GRACE_SECONDS = 10


def create_app(source: "Source", **options: Any) -> "FastAPI":
    """The server as an ASGI app, to run in a server of your own. Run it in one process.

    Args:
        source: A policy, its folder, or a project whose live policy it is to follow.
        **options: The flags of `backtrail serve`, such as `log` or `action_table`.

    Example:
        ```python
        from backtrail.serving import create_app

        app = create_app("policy", log="decisions")
        ```
    """
    return _app(source, ServeOptions.parse(options), _to_standard_error)


def serve(source: "Source", **options: Any) -> None:
    """Answer decisions over HTTP until Ctrl-C or SIGTERM.

    Args:
        source: A policy, its folder, or a project whose live policy it is to follow.
        **options: The flags of `backtrail serve`, such as `port`, `log` or `action_table`.
    """
    run(source, ServeOptions.parse(options), _to_standard_error)


def run(source: "Source", options: ServeOptions, tell: Callable[[str], None]) -> None:
    with bind(options) as listener:
        app = _app(source, options, tell)
        host = f"[{options.host}]" if ":" in options.host else options.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        listener.listen()
        tell(f"Serving on {address} (try it at {address}/docs). Ctrl-C stops it.")
        answer_on(listener, app)


def bind(options: ServeOptions) -> socket.socket:
    """A socket that refuses connections until it is told to listen."""
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"--host {options.host!r} is not an address: {error}.") from None
    # A name such as localhost has an address of each kind, and most clients try IPv4.
    family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or _token(options) or options.no_token):
        raise OptionError(
            f"On {options.host} other machines can reach the server, so it needs a token. Set "
            f"{TOKEN_VARIABLE} or give --token; or give --no-token if something else guards it."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # Elsewhere this would allow a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OptionError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    return listener


def answer_on(listener: socket.socket, app: "FastAPI") -> None:
    import uvicorn

    from backtrail.serving.connections import Connection

    config = uvicorn.Config(
        app,
        http=Connection,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    # Once it has stopped, uvicorn raises the signal again; with this handler that is no failure.
    is_main = threading.current_thread() is threading.main_thread()
    stops = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {number: signal.signal(number, server.handle_exit) for number in stops}
    # A full collection over all that JAX has loaded would stall a request for tens of milliseconds.
    gc.freeze()
    try:
        server.run([listener])
    finally:
        gc.unfreeze()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _app(source: "Source", options: ServeOptions, tell: Callable[[str], None]) -> "FastAPI":
    for module in _NEEDED:
        import_extra(module, "serve")
    from backtrail.serving.app import build_app
    from backtrail.serving.service import Service

    token = _token(options)
    return build_app(Service(source, options, tell), token)


def _token(options: ServeOptions) -> str | None:
    if options.token is not None and (options.no_token or not options.token.strip()):
        raise OptionError("--token must not be empty, nor be given together with --no-token.")
    token = None if options.no_token else options.token or os.environ.get(TOKEN_VARIABLE)
    return (token or "").strip() or None


def _to_standard_error(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
