"""The socket and the HTTP server, with a bound on each wait for a client."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from matloom.support.errors import MatloomError

from .access import AccessRules
from .app import application
from .service import Service

#: A client that sends no request, or reads none of its answer, is dropped after once or twice this.
CLIENT_SECONDS = 30
#: When the server stops, requests have this long to end before they are failed.
GRACE_SECONDS = 10
#: Threads that tokenize. A body of the largest size takes one of them some hundred MiB.
_THREADS = 4


class Listener:
    """An address that the server may use. It is bound at once, so that a mistake shows early."""

    def __init__(self, host: str, port: int, key: str | None) -> None:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise MatloomError(f"Cannot find {host!r}: {error}. Give an IP address.") from error
        # IPv4 comes first, since more clients take "localhost" for that.
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        self.rules = AccessRules(str(address[0]), key)
        # asyncio turns Nagle's delay off only for a socket that names its protocol.
        self.socket = socket.socket(family, kind, protocol)
        if os.name == "posix":  # On Windows, this would let two servers share a port.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self.socket.bind(address)
            self.socket.listen()
        except OSError as error:
            self.socket.close()
            raise MatloomError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or "
                "--host. Port 0 picks a free one."
            ) from error

    @property
    def url(self) -> str:
        host, port, *_ = self.socket.getsockname()
        return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

    def close(self) -> None:
        self.socket.close()


class HttpServer(uvicorn.Server):
    """`run([listener.socket])` serves until SIGINT or SIGTERM, and then raises that signal."""

    def __init__(self, service: Service, rules: AccessRules) -> None:
        self._service = service
        config = uvicorn.Config(
            application(service, rules),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Clients reuse a connection for five seconds. It must not close just as they do.
            timeout_keep_alive=CLIENT_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS + 2,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._service.queue.close)
        await super().shutdown(sockets)


class _Connection(H11Protocol):
    """Drops a client that sends no request, or reads no answer. Uvicorn would wait for ever."""

    _progress: object = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()

    def _watch(self) -> None:
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._watch)
        self._drop_if_stalled()

    def _drop_if_stalled(self) -> None:
        """Drop the client if it is its turn, and nothing has moved since the last look."""
        unread = self.transport.get_write_buffer_size()
        is_between_requests = self.cycle is None or self.cycle.response_complete
        before, self._progress = self._progress, (self.cycle, is_between_requests, unread)
        if self._progress == before and (is_between_requests or unread):
            self.transport.abort()
