"""How uvicorn runs the app."""

import asyncio
import ssl
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from samedraw.cluster.gateway.config import MAX_HEADER_BYTES
from samedraw.cluster.gateway.core import Gateway
from samedraw.cluster.http_api.app import create_app
from samedraw.cluster.http_api.config import HttpConfig

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep a connection, so that they close it first
_HEADERS_SECONDS = 90  # from the connection's start, or from its last response


def uvicorn_config(
    gateway: Gateway,
    config: HttpConfig,
    grace_seconds: int = 0,
    ssl_certfile: str | None = None,
    ssl_keyfile: str | None = None,
    ssl_ca_certs: str | None = None,
) -> uvicorn.Config:
    """With `ssl_ca_certs`, clients must show a certificate that it signed."""
    # A reader that comes back soon after its stream was dropped can still learn why.
    connection: Any = partial(_Connection, unread_seconds=2 * gateway.config.stalled_reader_timeout)
    return uvicorn.Config(
        create_app(gateway, config),
        http=connection,
        h11_max_incomplete_event_size=2 * MAX_HEADER_BYTES,  # up to here the app refuses, and says why
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        ssl_ca_certs=ssl_ca_certs,
        ssl_cert_reqs=ssl.CERT_REQUIRED if ssl_ca_certs else ssl.CERT_NONE,
        log_config=None,
        access_log=False,  # the gateway logs each request
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=grace_seconds,
    )


class _Countdown:
    """Drops a connection, unless it is stopped in time."""

    def __init__(self, transport: asyncio.Transport, seconds: float) -> None:
        self._transport = transport
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.stop()
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._transport.abort)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()


class _Connection(H11Protocol):
    """uvicorn alone waits for ever for a request's headers, and for a response to be read.

    It is built on h11 because httptools takes headers of any size, and loses the body of a request that offers to
    upgrade to HTTP/2, as Java's client does by default.
    """

    def __init__(self, *arguments: Any, unread_seconds: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._unread_seconds = unread_seconds
        self._open_requests = 0  # with pipelining, one can begin before the last has returned
        self._untimed_app, self.app = self.app, self._timed_app

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._no_request = _Countdown(transport, _HEADERS_SECONDS)
        self._unread = _Countdown(transport, self._unread_seconds)
        self._no_request.start()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._no_request.stop()
        self._unread.stop()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread.stop()

    async def _timed_app(self, *call: Any) -> None:
        self._open_requests += 1
        self._no_request.stop()
        try:
            await self._untimed_app(*call)
        finally:
            self._open_requests -= 1
            if not self._open_requests and self in self.connections:
                self._no_request.start()

    def _unsupported_upgrade_warning(self) -> None:
        """The request is answered in HTTP/1.1, so nothing is amiss."""
