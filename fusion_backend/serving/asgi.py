"""The HTTP routes, as a bare ASGI app: a framework's routing would cost more than a small model."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import orjson

from fusion_backend.serving import bodies, metrics, text_routes
from fusion_backend.serving.costs import AS_BYTES, AS_JSON
from fusion_backend.serving.exchange import SMALL_BYTES, Exchange
from fusion_backend.serving.refusal import Refusal, as_refusal, quote
from fusion_backend.serving.service import VERSION, Service
from fusion_backend.serving.texts import items_of, tokenize
from fusion_backend.text.tokens import Reading

Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]
_Scope: TypeAlias = Mapping[str, Any]
_Headers: TypeAlias = list[tuple[bytes, bytes]]
_Reply: TypeAlias = tuple[int, _Headers, bytes]

HAS_LEFT = "fusion.has_left"  # in a scope's state: a function that says if the client has gone

_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_CLOSE = (b"connection", b"close")
_JSON_LENGTH = b"inference-header-content-length"
_ADVICE = {401: (b"www-authenticate", b"Bearer"), 408: _CLOSE}
_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/infer|/ready|/config|)/?")
_TEXT_ROUTE = re.compile(
    r"(?:/models/([^/]+))?(/v1/embeddings|/v1/models(?:/.+)?|/embed|/rerank|/predict|)/?"
)
_CHUNK = 1 << 16  # bytes of a large answer that are handed to the transport at a time


class App:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._max_body = service.settings.max_body

    async def __call__(self, scope: _Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        exchange = self._service.begin(scope.get("state", {}).get(HAS_LEFT))
        try:
            status, headers, body = await self._answer(scope, receive, exchange)
            headers.append((b"content-length", b"%d" % len(body)))
            if self._service.is_draining:
                headers.append(_CLOSE)
            await send({"type": "http.response.start", "status": status, "headers": headers})
            if len(body) > SMALL_BYTES:  # each send waits for the client to read the one before
                for start in range(0, len(body), _CHUNK):
                    part = body[start : start + _CHUNK]
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                body = b""
            await send({"type": "http.response.body", "body": body})
        finally:
            exchange.hold(0)

    async def _answer(self, scope: _Scope, receive: Receive, exchange: Exchange) -> _Reply:
        route = _MODEL_ROUTE.fullmatch(scope["path"])
        name, version, action = route.groups("") if route else ("", "", "")
        path = ""  # of a route for texts, less the model's name
        try:
            if action == "/infer":
                reply = await self._infer(name, version, scope, receive, exchange)
            elif text_route := _TEXT_ROUTE.fullmatch(scope["path"]):
                name, path = text_route[1] or "", text_route[2] or "/"
                if path.startswith("/v1/models"):
                    return self._list_models(path.removeprefix("/v1/models").strip("/"), scope)
                reply = await self._run_texts(name, path, scope, receive, exchange)
            else:
                return self._look_up(name, version, action, scope)
            exchange.hold(len(reply[2]))
        except asyncio.CancelledError:  # which is how Ray Serve says that the client has left
            exchange.count(499)
            raise
        except Exception as error:
            refusal = as_refusal(error)
            exchange.count(refusal.status)
            exchange.hold(0)
            document = text_routes.error(path, refusal) if path else {"error": str(refusal)}
            return _refuse(refusal, document)
        exchange.count(499 if exchange.has_left() else 200)
        return reply

    async def _infer(
        self, name: str, version: str, scope: _Scope, receive: Receive, exchange: Exchange
    ) -> _Reply:
        service, headers = self._service, dict(scope["headers"])
        exchange.counters = service.counters.get(name, exchange.counters)
        _require_method(scope, "POST")
        service.authorize(headers.get(b"authorization", b""))
        service.find(name, version)
        body = await self._read_body(headers, receive, exchange)

        batcher = service.find(name)  # which may be a newer one by now
        signature = batcher.model.signature
        request = bodies.read_request(signature, body, headers.get(_JSON_LENGTH))
        del body
        exchange.shorten(request.timeout)
        factor = AS_BYTES if all(is_binary for _, is_binary in request.outputs) else AS_JSON
        if tokenizer := batcher.model.tokenizer:
            request.tensors = await tokenize(
                tokenizer, items_of(request.tensors), Reading(), exchange
            )
        results = await batcher.submit(request.tensors, exchange, factor)
        head = {"model_name": name, "model_version": VERSION}
        body, json_length = bodies.write_response(signature, head, request, results)
        if json_length is None:
            return 200, [_JSON], body
        return 200, [_BINARY, (_JSON_LENGTH, b"%d" % json_length)], body

    async def _run_texts(
        self, name: str, path: str, scope: _Scope, receive: Receive, exchange: Exchange
    ) -> _Reply:
        headers, route = dict(scope["headers"]), text_routes.ROUTES[path]
        _require_method(scope, "POST")
        self._service.authorize(headers.get(b"authorization", b""))
        body = await self._read_body(headers, receive, exchange)
        request = text_routes.find(self._service, route, name, bodies.parse(body), exchange)
        del body
        return _json(await route.answer(request))

    def _list_models(self, name: str, scope: _Scope) -> _Reply:
        _require_method(scope, "GET", "HEAD")
        self._service.authorize(dict(scope["headers"]).get(b"authorization", b""))
        return _json(text_routes.list_models(self._service, name))

    async def _read_body(
        self, headers: Mapping[bytes, bytes], receive: Receive, exchange: Exchange
    ) -> bytes:
        if int(headers.get(b"content-length", 0)) > self._max_body:
            raise bodies.too_large(self._max_body)
        message = await receive()
        if message.get("more_body") or "body" not in message:
            body = await self._read_rest(message, receive, exchange)
        elif len(body := message["body"]) > self._max_body:
            raise bodies.too_large(self._max_body)
        if b"content-encoding" in headers:
            body = bodies.unpack(body, headers[b"content-encoding"], self._max_body)
        return body

    async def _read_rest(
        self, message: Mapping[str, Any], receive: Receive, exchange: Exchange
    ) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self._service.settings.timeout):
                while message["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > self._max_body:
                        raise bodies.too_large(self._max_body)
                    exchange.hold(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
                    message = await receive()
        except TimeoutError:
            raise Refusal(408, "the deadline passed before the whole body had come") from None
        raise Refusal(499, "the client left")

    def _look_up(self, name: str, version: str, action: str, scope: _Scope) -> _Reply:
        """Every route that runs no model. Probes carry no token, so health needs none."""
        service, path = self._service, scope["path"].rstrip("/")
        is_health = path in ("/v2/health/live", "/v2/health/ready", "/health")
        if not (is_health or name or path in ("/v2", "/metrics")):
            raise Refusal(404, f"there is no route {quote(scope['path'])}. See /v2/models/NAME")
        _require_method(scope, "GET", "HEAD")
        if path == "/v2/health/live":
            return _json({"live": True})
        if is_health:
            return _readiness({}, service.takes_requests())

        service.authorize(dict(scope["headers"]).get(b"authorization", b""))
        if path == "/metrics":
            return 200, [(b"content-type", metrics.CONTENT_TYPE)], service.render_metrics()
        if path == "/v2":
            return _json(service.describe())
        if action == "/ready":
            service.find(name, version)
            return _readiness({"name": name}, service.takes_requests(name, version))
        if action == "/config":
            return _json(service.describe_config(name, version))
        return _json(service.describe_model(name, version))


class _WrongMethod(Refusal):
    def __init__(self, allowed: tuple[str, ...]) -> None:
        super().__init__(405, f"this route takes {allowed[0]}")
        self.allowed = ", ".join(allowed).encode()


def _require_method(scope: _Scope, *allowed: str) -> None:
    if scope["method"] not in allowed:
        raise _WrongMethod(allowed)


def _json(document: Any) -> _Reply:
    return 200, [_JSON], orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _readiness(document: dict[str, Any], is_ready: bool) -> _Reply:
    document = {**document, "ready": is_ready}
    return _json(document) if is_ready else _refuse(Refusal(503, "not ready"), document)


def _refuse(refusal: Refusal, document: Any) -> _Reply:
    headers = [_JSON]
    if refusal.status in _ADVICE:
        headers.append(_ADVICE[refusal.status])
    elif refusal.status in (429, 503):
        headers.append((b"retry-after", b"%d" % refusal.retry_seconds))
    elif isinstance(refusal, _WrongMethod):
        headers.append((b"allow", refusal.allowed))
    return refusal.status, headers, orjson.dumps(document)
