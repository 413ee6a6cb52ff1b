"""uvicorn, as a worker runs it."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fusion_backend.serving.asgi import App
from fusion_backend.serving.ports import BACKLOG
from fusion_backend.serving.service import Service
from fusion_backend.serving.settings import Address

MAX_HEAD = 1 << 16  # bytes of a request's line and headers
_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, so that it is the one to close
_JOINED = 1 << 14  # bytes of a body that are cheaper to copy than to send apart


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, address: Address) -> None:
        config = uvicorn.Config(
            App(service),
            http=_Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=int(service.settings.timeout) + 1,
            ssl_certfile=address.tls_cert and str(address.tls_cert),
            ssl_keyfile=address.tls_key and str(address.tls_key),
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker has its own use for them."""
        yield


class _Connection(HttpToolsProtocol):
    """uvicorn's own would keep headers of any size, and drop the body that follows an `Upgrade`.

    Java's client, unless told otherwise, offers an upgrade to HTTP/2 in its first request.
    """

    _unparsed = 0  # bytes since the last part of a body, or the last end of a request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._joining = _Joining(transport)
        super().connection_made(self._joining)  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        self._unset_keepalive_if_required()
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                self._decline_upgrade(rest=data[offer.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("the request is not valid HTTP/1.1")
        else:
            if self._unparsed > MAX_HEAD:
                self.send_400_response(f"the headers are past the limit of {MAX_HEAD >> 10} KB")

    def _should_upgrade(self) -> bool:
        """So uvicorn starts no answer to the request that makes an offer."""
        return True

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again, as if it had made no offer."""
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._joining.flush()
        super().on_response_complete()


class _Joining:
    """A transport that sends an answer's head with its body: one system call, and one packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if head := self._head:
            self._head = b""
            if len(data) > _JOINED:
                self._transport.write(head)
            else:
                data = head + data
        elif data.startswith(b"HTTP/1.1 200 "):
            self._head = data
            return
        self._transport.write(data)

    def flush(self) -> None:
        """No body follows the answer to HEAD."""
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
