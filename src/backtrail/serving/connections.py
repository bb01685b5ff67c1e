"""Connections that are dropped when their client stalls. Uvicorn only times out idle ones."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CHECK_SECONDS = 5.0
_STALLED_CHECKS = 3
"""More than one, since a long request can keep the server from reading anybody's bytes."""
_LEAST_BYTES = 5_000
"""Between two checks. A client that trickles less has stalled too."""


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._received = self._stalled_checks = 0
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._stalled_checks = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        """A request under way gets one more interval to finish."""
        self._timer.cancel()
        self._timer = self.loop.call_later(CHECK_SECONDS, self.transport.abort)
        super().shutdown()

    def _check(self) -> None:
        self._stalled_checks = 0 if self._received >= _LEAST_BYTES else self._stalled_checks + 1
        self._received = 0
        if self._stalled_checks >= _STALLED_CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
