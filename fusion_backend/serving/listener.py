"""Accepting HTTP connections, and no more of them than the process has descriptors for."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from time import monotonic

import uvicorn

from fusion_backend.serving.asgi import App
from fusion_backend.serving.connection import Connection
from fusion_backend.serving.service import Service
from fusion_backend.serving.settings import Address

_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, so that it is the one to close
_GRACE_SECONDS = 1.0  # in which a connection that has yet to speak is not taken for idle
_PAUSE_SECONDS = 0.05  # between looks for room


def connection_limit(wanted: int, ports: int) -> int:
    """For each port. A quarter of the descriptors is kept for files, such as the next model's."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return min(wanted, most * 3 // 4 // ports)


class Listener(uvicorn.Server):
    """At the limit, the connection that has been idle longest makes room, or else new ones wait."""

    def __init__(
        self, service: Service, address: Address, sockets: Sequence[socket.socket], limit: int
    ) -> None:
        config = uvicorn.Config(
            App(service),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=int(service.settings.timeout) + 1,
            ssl_certfile=address.tls_cert and str(address.tls_cert),
            ssl_keyfile=address.tls_key and str(address.tls_key),
        )
        config.load()
        super().__init__(config)
        self._service, self._sockets, self._limit = service, sockets, limit
        self._accepting: list[socket.socket] = []
        self._open: dict[Connection, asyncio.Task[None]] = {}

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker has its own use for them."""
        yield

    def accept_on(self, indices: Collection[int]) -> None:
        """Take the new connections of these sockets, and of no others."""
        loop = asyncio.get_running_loop()
        for each in self._accepting:
            loop.remove_reader(each.fileno())
        self._accepting = [self._sockets[index] for index in indices]
        self._resume()

    def stop(self) -> None:
        self.accept_on(())
        for each in self._sockets:
            each.close()
        self.should_exit = True

    def _resume(self) -> None:
        for each in self._accepting:
            asyncio.get_running_loop().add_reader(each.fileno(), self._accept, each)

    def _accept(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while len(self._open) < self._limit or self._make_room():
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the system is out of descriptors or memory, for now
                break
            connection = Connection(self._service, self.config, self.server_state)
            self._open[connection] = task = loop.create_task(self._hold(connection, accepted))
            task.add_done_callback(partial(self._open.pop, connection))  # the task is the default
            if len(self._open) >= self._limit:  # room is made only for one that is known to wait
                return
        for each in self._accepting:
            loop.remove_reader(each.fileno())
        loop.call_later(_PAUSE_SECONDS, self._resume)

    def _make_room(self) -> bool:
        idlest = min(self._open, key=Connection.idle_since)
        if idlest.idle_since() > monotonic() - _GRACE_SECONDS:
            return False
        self._open.pop(idlest).cancel()
        return True

    async def _hold(self, connection: Connection, accepted: socket.socket) -> None:
        """From before a TLS handshake to the connection's end. Cancelling this closes it."""
        loop, tls = asyncio.get_running_loop(), self.config.ssl
        with contextlib.suppress(OSError):  # the transport owns the socket, even if it fails
            transport, _ = await loop.connect_accepted_socket(lambda: connection, accepted, ssl=tls)
            try:
                await connection.ended.wait()
            finally:
                transport.abort()
