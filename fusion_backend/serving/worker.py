"""One process that answers requests, and loads what its supervisor tells it to."""

import asyncio
import contextlib
import gc
import mmap
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import uvloop

from fusion_backend.errors import FusionError
from fusion_backend.serving import channel
from fusion_backend.serving.files import Snapshot
from fusion_backend.serving.listener import Listener, connection_limit
from fusion_backend.serving.metrics import Counters
from fusion_backend.serving.model import Loader
from fusion_backend.serving.service import Service
from fusion_backend.serving.settings import Address, Settings

# For so long a draining worker still answers, and ends each connection with its answer. To close
# one that is idle would lose a request that is already on its way.
_LINGER_SECONDS = 0.5


class Worker:
    """Its orders are the methods `count`, `load`, `drop`, `listen` and `ready`."""

    def __init__(
        self,
        index: int,
        orders: socket.socket,
        http: Sequence[socket.socket],
        address: Address,
        settings: Settings,
        loader: Loader,
    ) -> None:
        self._index, self._orders = index, orders
        self._address, self._loader = address, loader
        self._service = Service(settings)
        ports = 1 if address.grpc_port is None else 2
        self._max_connections = connection_limit(settings.max_connections, ports)
        self._http = Listener(self._service, address, http, self._max_connections)
        self._http_task: asyncio.Task[None] | None = None
        self._grpc: Any = None

    def run(self) -> None:
        # While a thread loads or plans in Python, the loop waits this long after each system call.
        sys.setswitchinterval(2e-4)
        gc.freeze()
        uvloop.run(self._main())

    async def _main(self) -> None:
        obeying = asyncio.create_task(self._obey())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, obeying.cancel)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        with contextlib.suppress(asyncio.CancelledError, ConnectionError):
            await obeying
        await self._drain()
        os._exit(0)  # with no wait for a load or a call that nobody wants any more

    async def _obey(self) -> None:
        """Until the supervisor hangs up, or dies."""
        loop = asyncio.get_running_loop()
        while True:
            arrived = asyncio.Event()
            loop.add_reader(self._orders.fileno(), arrived.set)
            try:
                await arrived.wait()
            finally:
                loop.remove_reader(self._orders.fileno())
            order, *arguments = channel.receive(self._orders)
            await getattr(self, order)(*arguments)

    async def count(self, name: str, table: IO[bytes]) -> None:
        with table:
            counters = Counters(mmap.mmap(table.fileno(), 0), self._index)
        counters.clear_queued()  # a worker that died here may have left a number
        self._service.counters[name] = counters

    async def load(self, name: str, path: str, copy: IO[bytes]) -> None:
        try:
            with copy:
                model = await self._service.load(Snapshot(name, Path(path), copy), self._loader)
        except FusionError as error:
            channel.send(self._orders, False, str(error)[: channel.MOST_TEXT])
        else:
            channel.send(self._orders, True, model.summary[: channel.MOST_TEXT])

    async def drop(self, name: str) -> None:
        self._service.remove(name)

    async def listen(self, sockets: list[int]) -> None:
        """On its own HTTP socket, and on those of any workers that cannot."""
        self._http.accept_on(sockets)
        if self._http_task is not None:
            return
        self._http_task = asyncio.create_task(self._http.serve([]))
        if self._address.grpc_port is not None:
            from fusion_backend.serving import rpc  # gRPC starts threads, so only after the fork

            self._grpc = rpc.make_server(self._service, self._address, self._max_connections)
            await self._grpc.start()

    async def ready(self) -> None:
        self._service.is_ready = True

    async def _drain(self) -> None:
        self._service.is_draining = True
        if self._http_task is None:
            return
        await asyncio.sleep(_LINGER_SECONDS)
        self._http.stop()
        if self._grpc is not None:
            await self._grpc.stop(self._service.settings.timeout)
        await self._http_task
