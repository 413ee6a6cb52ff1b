"""The gRPC service. It runs on the same event loop as HTTP, so both fill the same batches."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from fusion_backend.errors import InputError
from fusion_backend.serving.bodies import refuse_extensions
from fusion_backend.serving.costs import AS_BYTES
from fusion_backend.serving.exchange import Exchange
from fusion_backend.serving.messages import CLASSES, DATA_TYPES, SERVICE
from fusion_backend.serving.refusal import as_refusal, quote
from fusion_backend.serving.service import VERSION, Service
from fusion_backend.serving.settings import Address
from fusion_backend.serving.texts import items_of, tokenize
from fusion_backend.text.tokens import Reading

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
# Where values of each datatype lie, if they are not sent as bytes. The 16-bit floats have no field.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_MAX_PARAMETERS = 1024  # an empty one takes two bytes to send, and far longer to read
_MAX_RANK = 65  # more than any model takes, so the rest of a shape need not be read
_IDLE_MS = 75_000  # after which a connection is closed; a client opens another unasked
_MAX_DETAILS = 2000  # characters: a status travels in a header, and clients limit those


def make_server(service: Service, address: Address, max_connections: int) -> Any:
    """A server that is yet to start. Each worker has its own, and all share the port."""
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_allowed_incoming_connections": max_connections,
        "grpc.max_connection_idle_ms": _IDLE_MS,
        "grpc.max_receive_message_length": min(service.settings.max_body, 2**31 - 1),
    }
    server = grpc.aio.server(handlers=[_Methods(service).handler()], options=list(options.items()))
    target = address.with_port(address.grpc_port)
    if address.tls_cert and address.tls_key:
        pair = address.tls_key.read_bytes(), address.tls_cert.read_bytes()
        server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(target)
    return server


class _Methods:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> Any:
        methods = {
            "ServerLive": self._method(self._live, "Empty", is_open=True),
            "ServerReady": self._method(self._ready, "Empty", is_open=True),
            "ModelReady": self._method(self._model_ready, "ModelRequest"),
            "ServerMetadata": self._method(self._metadata, "Empty"),
            "ModelMetadata": self._method(self._model_metadata, "ModelRequest"),
            "ModelConfig": self._method(self._model_config, "ModelRequest"),
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _method(self, answer: Callable[[Any], Any], takes: str, is_open: bool = False) -> Any:
        """One that runs no model. Only its refusals are counted."""

        async def handle(data: bytes, context: Any) -> Any:
            try:
                if not is_open:
                    self._authorize(context)
                return answer(parse(takes, data)).SerializeToString()
            except Exception as error:
                self._service.unnamed.count_request(_refuse(context, error), 0)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _authorize(self, context: Any) -> None:
        if self._service.settings.token:
            header = dict(context.invocation_metadata()).get("authorization", "")
            self._service.authorize(header.encode())

    def _live(self, _: Any) -> Any:
        return CLASSES["Flag"](value=True)

    def _ready(self, _: Any) -> Any:
        return CLASSES["Flag"](value=self._service.takes_requests())

    def _model_ready(self, request: Any) -> Any:
        return CLASSES["Flag"](value=self._service.takes_requests(request.name, request.version))

    def _metadata(self, _: Any) -> Any:
        return CLASSES["ServerMetadata"](**self._service.describe())

    def _model_metadata(self, request: Any) -> Any:
        described = self._service.describe_model(request.name, request.version)
        return CLASSES["ModelMetadata"](**described)

    def _model_config(self, request: Any) -> Any:
        config = self._service.describe_config(request.name, request.version)
        for tensor in (*config["input"], *config["output"]):
            tensor["data_type"] = DATA_TYPES.index(tensor["data_type"])
        return CLASSES["ModelConfig"](config=config)

    async def _infer(self, data: bytes, context: Any) -> bytes:
        """When the client leaves, or at its own deadline, gRPC cancels this."""
        exchange, status = self._service.begin(), 499
        context.add_done_callback(lambda _: exchange.hold(0))  # once the answer has gone out
        if (seconds := context.time_remaining()) is not None:
            exchange.deadline = min(exchange.deadline, exchange.start + seconds)
        try:
            self._authorize(context)
            answer = await infer(self._service, parse("InferRequest", data), exchange)
            status = 200
            return answer
        except Exception as error:
            status = _refuse(context, error)
            return b""
        finally:
            exchange.count(status)


def _refuse(context: Any, error: Exception) -> int:
    refusal = as_refusal(error)
    context.set_code(_CODES[refusal.status])
    context.set_details(str(refusal)[:_MAX_DETAILS])
    return refusal.status


def parse(kind: str, data: bytes) -> Any:
    try:
        return CLASSES[kind].FromString(data)
    except DecodeError as error:
        raise InputError(f"the message is not valid protobuf: {error}") from None


async def infer(service: Service, request: Any, exchange: Exchange) -> bytes:
    exchange.counters = service.counters.get(request.model_name, exchange.counters)
    batcher = service.find(request.model_name, request.model_version)
    signature = batcher.model.signature
    tensors = signature.read(_inputs(request))
    wanted = signature.find_outputs(output.name for output in request.outputs)
    for output in request.outputs:
        _parameters(output)
    exchange.shorten(_parameters(request).get("timeout"))
    if tokenizer := batcher.model.tokenizer:
        tensors = await tokenize(tokenizer, items_of(tensors), Reading(), exchange)
    results = await batcher.submit(tensors, exchange, AS_BYTES)

    response = CLASSES["InferResponse"](
        model_name=request.model_name, model_version=VERSION, id=request.id
    )
    for index in wanted or range(len(results)):
        name, datatype = signature.outputs[index].name, signature.output_types[index]
        response.outputs.add(name=name, datatype=datatype, shape=results[index].shape)
        response.raw_output_contents.append(results[index].tobytes())
    answer: bytes = response.SerializeToString()
    exchange.hold(2 * len(answer))  # gRPC makes a copy
    return answer


def _inputs(request: Any) -> Iterator[tuple[str, str, list[int], Any]]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InputError(
            f"the request has {len(request.inputs)} inputs, but {len(raw)} raw_input_contents"
        )
    for index, tensor in enumerate(request.inputs):
        _parameters(tensor)
        if raw and tensor.contents.ListFields():
            raise InputError(f"input {quote(tensor.name)} has both contents and raw contents")
        if raw:
            data = raw[index]
        elif tensor.datatype in _CONTENTS:
            data = list(getattr(tensor.contents, _CONTENTS[tensor.datatype]))
        else:
            data = b""
        yield tensor.name, tensor.datatype, tensor.shape[:_MAX_RANK], data


def _parameters(owner: Any) -> dict[str, Any]:
    if len(owner.parameters) > _MAX_PARAMETERS:
        raise InputError(f"the request is past the limit of {_MAX_PARAMETERS} parameters")
    parameters = {entry.key: _value(entry.value) for entry in owner.parameters}
    refuse_extensions(parameters)
    return parameters


def _value(choice: Any) -> Any:
    fields = choice.ListFields()
    return fields[-1][1] if fields else None
