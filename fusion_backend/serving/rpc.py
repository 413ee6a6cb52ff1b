"""The gRPC service. It runs on the same event loop as HTTP, so both fill the same batches."""

from collections.abc import Awaitable, Callable, Iterator
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from fusion_backend.errors import InputError
from fusion_backend.serving.bodies import refuse_extensions
from fusion_backend.serving.messages import CLASSES, SERVICE
from fusion_backend.serving.refusal import as_refusal, quote
from fusion_backend.serving.service import VERSION, Service
from fusion_backend.serving.settings import Address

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
    "UINT8": "uint_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}
_MAX_PARAMETERS = 1024  # an empty one takes two bytes to send, and far longer to read
_MAX_RANK = 65  # more than any model takes, so the rest of a shape need not be read
_MAX_DETAILS = 2000  # characters: a status travels in a header, and clients limit those


def make_server(service: Service, address: Address) -> Any:
    """A server that is yet to start. Each worker has its own, and all share the port."""
    options = {
        "grpc.so_reuseport": 1,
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
            "ModelInfer": self._method(self._infer, "InferRequest"),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _method(
        self, answer: Callable[[Any], Awaitable[Any]], takes: str, is_open: bool = False
    ) -> Any:
        async def handle(data: bytes, context: Any) -> Any:
            try:
                if self._service.settings.token and not is_open:
                    header = dict(context.invocation_metadata()).get("authorization", "")
                    self._service.authorize(header.encode())
                return (await answer(parse(takes, data))).SerializeToString()
            except Exception as error:
                refusal = as_refusal(error)
                context.set_code(_CODES[refusal.status])
                context.set_details(str(refusal)[:_MAX_DETAILS])
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _live(self, _: Any) -> Any:
        return CLASSES["Flag"](value=True)

    async def _ready(self, _: Any) -> Any:
        return CLASSES["Flag"](value=self._service.takes_requests())

    async def _model_ready(self, request: Any) -> Any:
        return CLASSES["Flag"](value=self._service.takes_requests(request.name, request.version))

    async def _metadata(self, _: Any) -> Any:
        return CLASSES["ServerMetadata"](**self._service.describe())

    async def _model_metadata(self, request: Any) -> Any:
        described = self._service.describe_model(request.name, request.version)
        return CLASSES["ModelMetadata"](**described)

    async def _infer(self, request: Any) -> Any:
        return await infer(self._service, request)


def parse(kind: str, data: bytes) -> Any:
    try:
        return CLASSES[kind].FromString(data)
    except DecodeError as error:
        raise InputError(f"the message is not valid protobuf: {error}") from None


async def infer(service: Service, request: Any) -> Any:
    """At the client's own deadline gRPC cancels this, and that takes the request off the queue."""
    start, status = monotonic(), 499
    batcher = service.find(request.model_name, request.model_version)
    signature = batcher.model.signature
    try:
        tensors = signature.read(_inputs(request))
        wanted = signature.find_outputs(output.name for output in request.outputs)
        for output in request.outputs:
            _parameters(output)
        seconds = service.seconds_for(_timeout(_parameters(request)))
        results = await batcher.submit(tensors, start + seconds)

        response = CLASSES["InferResponse"](
            model_name=request.model_name, model_version=VERSION, id=request.id
        )
        for index in wanted or range(len(results)):
            name, datatype = signature.outputs[index].name, signature.output_types[index]
            response.outputs.add(name=name, datatype=datatype, shape=results[index].shape)
            response.raw_output_contents.append(results[index].tobytes())
        status = 200
        return response
    except Exception as error:
        refusal = as_refusal(error)
        status = refusal.status
        raise refusal from None
    finally:
        batcher.counters.count_request(status, monotonic() - start)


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
    parameters = {entry.key: entry.value for entry in owner.parameters}
    refuse_extensions(parameters)
    return parameters


def _timeout(parameters: dict[str, Any]) -> Any:
    fields = parameters["timeout"].ListFields() if "timeout" in parameters else ()
    return fields[-1][1] if fields else None
