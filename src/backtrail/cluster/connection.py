"""Joining or starting Ray, with a quick error wherever Ray itself would wait."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO
from urllib.parse import urlsplit

from backtrail.spec import OptionError, import_extra

_PROBE_SECONDS = 4


@contextmanager
def connected(address: str, workers: int | None) -> Iterator[None]:
    """Leaving ends what this process started on the cluster, and a `local` cluster itself.

    A connection that the caller made with `ray.init` is used, and left open.
    """
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        if address not in ("auto", "local"):
            _check_same_cluster(address, ray.get_runtime_context().gcs_address)
        yield
        return
    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        check_size(workers, os.cpu_count() or 1, "This machine")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        settings["include_dashboard"] = False
    else:
        address = _discover() if address == "auto" else address
        _probe(address)
    try:
        with _handler_kept(signal.SIGTERM), redirect_stdout(_WithoutNotices(sys.stdout)):
            try:
                ray.init(address, **settings)
            except ConnectionError as error:
                raise OptionError(
                    f"Could not join the Ray cluster at {address}: {error.__cause__ or error} "
                    "Run this on one of its nodes, with the same versions of Ray and Python."
                ) from None
            yield
    finally:
        ray.shutdown(wait_for_processes=True)


class _WithoutNotices:
    """Standard output, which `--json` needs for itself, less what Ray's own threads print there.

    The first line of each such notice goes to standard error; the rest is in Ray's logs.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not threading.current_thread().name.startswith("ray_"):
            return self._stream.write(text)
        if text.strip():
            print(text.strip().splitlines()[0][:200], file=sys.stderr)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _handler_kept(number: signal.Signals) -> Iterator[None]:
    """Ray installs signal handlers and never takes them away."""
    before = signal.getsignal(number)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(number, before)


def check_size(workers: int | None, processors: int, where: str) -> None:
    if (workers or 1) > processors:
        raise OptionError(
            f"{where} has {processors} CPU(s), too few for {workers or 1} worker(s). "
            "Lower --workers, or add nodes to the cluster first."
        )


def _discover() -> str:
    from ray._private.services import canonicalize_bootstrap_address

    try:
        return str(canonicalize_bootstrap_address("auto"))
    except ConnectionError:
        raise OptionError(
            "No Ray cluster is running on this machine. Give --ray HOST:PORT, or --ray local."
        ) from None


def _split(address: str) -> tuple[str, int]:
    if "://" in address:
        raise OptionError(
            "--ray takes the head node's HOST:PORT, 'auto' or 'local', and not a URL. "
            "From outside the cluster, send the command there with `ray job submit`."
        )
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise OptionError(f"--ray takes HOST:PORT, 'auto' or 'local', not {address!r}.")


def _check_same_cluster(address: str, joined: str) -> None:
    # One host has many names, so only a different port is proof of a different cluster.
    if _split(address)[1] != _split(joined)[1]:
        raise OptionError(
            f"This process has already joined the Ray cluster at {joined}. Use ray='auto' for "
            f"that one, or call ray.shutdown() before using {address}."
        )


def _probe(address: str) -> None:
    """Ray retries a dead or foreign address for minutes, so first see that gRPC answers there."""
    advice = "Check the address that `ray start --head` printed, or use --ray local."
    try:
        socket.create_connection(_split(address), _PROBE_SECONDS).close()
    except OSError as error:
        reason = error.strerror or error
        raise OptionError(f"No Ray cluster answers at {address} ({reason}). {advice}") from None
    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return
    grpc = import_extra("grpc", "ray")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            grpc.channel_ready_future(channel).result(_PROBE_SECONDS)
        except grpc.FutureTimeoutError:
            raise OptionError(f"What answers at {address} is not a Ray cluster. {advice}") from None
