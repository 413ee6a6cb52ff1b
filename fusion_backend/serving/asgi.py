"""The HTTP routes, as a bare ASGI app: a framework's routing would cost more than a small model."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Any, TypeAlias

import orjson

from fusion_backend.serving import bodies, metrics
from fusion_backend.serving.refusal import Refusal, as_refusal, quote
from fusion_backend.serving.service import VERSION, Service

Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]
_Headers: TypeAlias = list[tuple[bytes, bytes]]
_Reply: TypeAlias = tuple[int, _Headers, bytes]

_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_CLOSE = (b"connection", b"close")
_JSON_LENGTH = b"inference-header-content-length"
_ADVICE = {
    401: (b"www-authenticate", b"Bearer"),
    408: _CLOSE,
    429: (b"retry-after", b"1"),
    503: (b"retry-after", b"1"),
}
_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/infer|/ready|)/?")


class App:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._max_body = service.settings.max_body
        self._arriving = 0  # bytes of the bodies that are not whole yet

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        route = _MODEL_ROUTE.fullmatch(scope["path"])
        name, version, action = route.groups("") if route else ("", "", "")
        try:
            if action == "/infer" and scope["method"] == "POST":
                status, headers, body = await self._infer(name, version, scope, receive)
            else:
                status, headers, body = self._look_up(name, version, action, scope)
        except Exception as error:
            refusal = as_refusal(error)
            status, headers, body = _json({"error": str(refusal)}, refusal.status)
        headers.append((b"content-length", b"%d" % len(body)))
        if self._service.is_draining:
            headers.append(_CLOSE)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _infer(
        self, name: str, version: str, scope: Mapping[str, Any], receive: Receive
    ) -> _Reply:
        service, start, status = self._service, monotonic(), 499  # unless the client stays
        headers = dict(scope["headers"])
        service.authorize(headers.get(b"authorization", b""))
        counters = service.find(name, version).counters
        try:
            if int(headers.get(b"content-length", 0)) > self._max_body:
                raise bodies.too_large(self._max_body)
            message = await receive()
            if message.get("more_body") or "body" not in message:
                body = await self._read_rest(message, receive)
            elif len(body := message["body"]) > self._max_body:
                raise bodies.too_large(self._max_body)
            if b"content-encoding" in headers:
                body = bodies.unpack(body, headers[b"content-encoding"], self._max_body)

            batcher = service.find(name)  # which may be a newer one by now
            signature = batcher.model.signature
            request = bodies.read_request(signature, body, headers.get(_JSON_LENGTH))
            del body, message
            deadline = start + service.seconds_for(request.timeout)
            results = await batcher.submit(request.tensors, deadline)
            head = {"model_name": name, "model_version": VERSION}
            body, json_length = bodies.write_response(signature, head, request, results)
            status = 200
        except Exception as error:
            refusal = as_refusal(error)
            status = refusal.status
            return _json({"error": str(refusal)}, status)
        finally:
            counters.count_request(status, monotonic() - start)
        if json_length is None:
            return 200, [_JSON], body
        return 200, [_BINARY, (_JSON_LENGTH, b"%d" % json_length)], body

    async def _read_rest(self, message: Mapping[str, Any], receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self._service.settings.timeout):
                while message["type"] == "http.request":
                    body += (part := message.get("body", b""))
                    self._arriving += len(part)
                    if len(body) > self._max_body:
                        raise bodies.too_large(self._max_body)
                    if self._arriving > self._service.settings.max_memory:
                        raise Refusal(429, "too many large requests are arriving: try again")
                    if not message.get("more_body"):
                        return bytes(body)
                    message = await receive()
        except TimeoutError:
            raise Refusal(408, "the deadline passed before the whole body had come") from None
        finally:
            self._arriving -= len(body)
        raise Refusal(499, "the client left")

    def _look_up(self, name: str, version: str, action: str, scope: Mapping[str, Any]) -> _Reply:
        """Every route but inference. Probes carry no token, so health needs none."""
        service, path = self._service, scope["path"].rstrip("/")
        is_health = path in ("/v2/health/live", "/v2/health/ready")
        if not (is_health or name or path in ("/v2", "/metrics")):
            raise Refusal(404, f"there is no route {quote(scope['path'])}. See /v2/models/NAME")
        allowed = ["POST"] if action == "/infer" else ["GET", "HEAD"]
        if scope["method"] not in allowed:
            status, headers, body = _json({"error": f"this route takes {allowed[0]}"}, 405)
            return status, [*headers, (b"allow", ", ".join(allowed).encode())], body
        if path == "/v2/health/live":
            return _json({"live": True})
        if is_health:
            is_ready = service.takes_requests()
            return _json({"ready": is_ready}, 200 if is_ready else 503)

        service.authorize(dict(scope["headers"]).get(b"authorization", b""))
        if path == "/metrics":
            return 200, [(b"content-type", metrics.CONTENT_TYPE)], service.render_metrics()
        if path == "/v2":
            return _json(service.describe())
        if action == "/ready":
            service.find(name, version)
            is_ready = service.takes_requests(name, version)
            return _json({"name": name, "ready": is_ready}, 200 if is_ready else 503)
        return _json(service.describe_model(name, version))


def _json(document: Any, status: int = 200) -> _Reply:
    headers = [_JSON, _ADVICE[status]] if status in _ADVICE else [_JSON]
    return status, headers, orjson.dumps(document)
