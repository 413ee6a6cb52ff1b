"""One HTTP connection: uvicorn's, with bounds on what a client can make it hold."""

import asyncio
import math
from collections.abc import Sized
from time import monotonic
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from fusion_backend.serving.asgi import HAS_LEFT
from fusion_backend.serving.service import Service

MAX_HEAD = 1 << 16  # bytes of a request's line and headers
_MAX_PIPELINED = 128  # requests that wait behind the one that is being answered
_JOINED = 1 << 14  # bytes of a body that are cheaper to copy than to send apart


class Connection(HttpToolsProtocol):
    """uvicorn's own would keep headers of any size, and drop the body that follows an `Upgrade`.

    Java's client, unless told otherwise, offers an upgrade to HTTP/2 in its first request.
    """

    _unparsed = 0  # bytes since the last part of a body, or the last end of a request
    _is_full = False
    _stall: asyncio.TimerHandle | None = None

    def __init__(self, service: Service, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._service, self._last_answer = service, monotonic()
        self.ended = asyncio.Event()

    def idle_since(self) -> float:
        """Headers that come slowly count as silence."""
        is_busy = self.cycle is not None and not self.cycle.response_complete
        return math.inf if is_busy else self._last_answer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._joining = _Joining(transport)
        super().connection_made(self._joining)  # type: ignore[arg-type]
        self.flow = _Flow(transport, self.pipeline)
        self.app_state[HAS_LEFT] = transport.is_closing
        transport.set_write_buffer_limits(high=1, low=0)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.resume_writing()
        self.ended.set()

    def pause_writing(self) -> None:
        """A client that takes nothing of its answer for a whole timeout is cut off."""
        super().pause_writing()
        self._stall = self.loop.call_later(self._service.settings.timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def send_400_response(self, msg: str) -> None:
        self._service.unnamed.count_request(400, 0)
        super().send_400_response(msg)

    def on_headers_complete(self) -> None:
        """With too many requests in line, the last one's answer closes the connection."""
        if len(self.pipeline) < _MAX_PIPELINED and not self._is_full:
            super().on_headers_complete()
        else:
            self._is_full, self.cycle.keep_alive = True, False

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
        if not self._is_full:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._joining.flush()
        self._last_answer = monotonic()
        super().on_response_complete()


class _Flow(FlowControl):
    """Reads nothing more while requests that were sent ahead wait in line."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not len(self._pipeline):
            super().resume_reading()


class _Joining:
    """A transport that sends an answer's head with its body: one system call, and one packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self.is_closing():  # uvicorn tells only the last request in line that its client left
            return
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
