"""The HTTP bodies of an inference: JSON, and after it the bytes of the binary tensor extension."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from fusion_backend.errors import InputError
from fusion_backend.graph import Array, dtypes
from fusion_backend.serving.refusal import Refusal, quote
from fusion_backend.serving.tensors import Signature, describe, finite_float

MAX_CONTAINERS = 1 << 20  # arrays and objects: two bytes of JSON each, but 64 of memory
MAX_NESTING = 1024  # where the parser stops

_PART = 1 << 16
_NONE: dict[str, Any] = {}


@dataclass(slots=True)
class Request:
    tensors: list[Array]
    outputs: list[tuple[int, bool]]  # which to send, and whether as bytes
    id: str | None = None
    timeout: Any = None  # in microseconds, as it was sent


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is past the limit of {limit >> 20} MB (--max-body-mb)")


def unpack(body: bytes, encoding: bytes, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in (b"", b"identity"):
        return body
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise Refusal(415, f"Content-Encoding is {_shown(encoding)}; expected gzip or deflate")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        unpacked = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"the body cannot be unpacked: {error}") from None
    if len(unpacked) > limit:
        raise too_large(limit)
    if not stream.eof or stream.unused_data:
        raise InputError("the body cannot be unpacked: it is not one whole compressed stream")
    return unpacked


def read_request(signature: Signature, body: bytes, json_length: bytes | None = None) -> Request:
    """`json_length` is the header Inference-Header-Content-Length."""
    end = len(body)
    if json_length is not None:
        if not json_length.isdigit() or len(json_length) > 18 or int(json_length) > end:
            raise InputError(
                f"Inference-Header-Content-Length is {_shown(json_length)}; "
                f"expected a number up to the body's length, {end}"
            )
        if not (end := int(json_length)):
            return _read_raw(signature, body)

    document = parse(body[:end])
    if type(document) is not dict or type(entries := document.get("inputs")) is not list:
        raise InputError('the body must be a JSON object with a list of "inputs"')
    tensors = signature.read(_inputs(entries, body, end))
    if len(document) == 1:
        return Request(tensors, [(index, False) for index in range(len(signature.outputs))])
    parameters = _parameters(document)
    outputs = _outputs(signature, document, _flag(parameters, "binary_data_output", False))
    return Request(tensors, outputs, _id(document), parameters.get("timeout"))


def write_response(
    signature: Signature, head: dict[str, Any], request: Request, results: Sequence[Array]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if bytes follow that."""
    entries, blobs = [], []
    for index, is_binary in request.outputs:
        array, datatype = results[index], signature.output_types[index]
        entry: dict[str, Any] = {
            "name": signature.outputs[index].name,
            "datatype": datatype,
            "shape": array.shape,
        }
        if is_binary:
            blobs.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            is_low = datatype in ("FP16", "BF16")
            entry["data"] = (array.astype(np.float32) if is_low else array).ravel()
        entries.append(entry)
    document = {**head, "outputs": entries}
    if request.id is not None:
        document["id"] = request.id

    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # which orjson writes for NaN and for both infinities
        for entry in entries:
            if "data" in entry:
                entry["data"] = _with_words(entry["data"])
        text = orjson.dumps(document)
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)


def _with_words(values: Array) -> orjson.Fragment:
    """In parts, as Python's numbers take eight times the memory of an array's."""
    parts = (values[start : start + _PART].tolist() for start in range(0, len(values), _PART))
    texts = (orjson.dumps([*map(_spelled, part)])[1:-1] for part in parts)
    return orjson.Fragment(b"[%b]" % b",".join(texts))


def _spelled(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


def parse(text: bytes) -> Any:
    if len(text) > MAX_CONTAINERS and text.count(b"[") + text.count(b"{") > MAX_CONTAINERS:
        raise Refusal(
            413, f"the JSON is past the limit of {MAX_CONTAINERS} arrays and objects: send it flat"
        )
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The slower parser also takes a byte-order mark, UTF-16, and the bare NaN that Python writes.
    try:
        return json.loads(text, parse_float=finite_float)
    except RecursionError:
        raise InputError(f"the JSON is nested past the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None


def _inputs(entries: list[Any], body: bytes, start: int) -> Iterator[tuple[Any, Any, Any, Any]]:
    for entry in entries:
        if type(entry) is not dict:
            raise InputError(f'each of "inputs" must be an object, not {quote(entry)}')
        name, data = entry.get("name"), entry.get("data")
        if "parameters" in entry:
            size = _parameters(entry).get("binary_data_size")
            if size is not None:
                if data is not None:
                    raise InputError(f"input {quote(name)} has both data and binary_data_size")
                if type(size) is not int or not 0 <= size <= len(body) - start:
                    raise InputError(
                        f"input {quote(name)} has binary_data_size {quote(size)}, "
                        f"but {len(body) - start} bytes are left after the JSON"
                    )
                data, start = body[start : start + size], start + size
        yield name, entry.get("datatype"), entry.get("shape"), data
    if start < len(body):
        raise InputError(f"the body ends in {len(body) - start} bytes that no input claims")


def _outputs(
    signature: Signature, document: dict[str, Any], as_bytes: bool
) -> list[tuple[int, bool]]:
    if (entries := document.get("outputs")) in (None, []):
        return [(index, as_bytes) for index in range(len(signature.outputs))]
    if type(entries) is not list or not all(type(entry) is dict for entry in entries):
        raise InputError(f'"outputs" must be a list of objects, not {quote(entries)}')
    indices = signature.find_outputs(entry.get("name") for entry in entries)
    flags = [_flag(_parameters(entry), "binary_data", as_bytes) for entry in entries]
    return list(zip(indices, flags, strict=True))


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    if (parameters := owner.get("parameters")) is None:
        return _NONE
    if type(parameters) is not dict:
        raise InputError(f'"parameters" must be an object, not {quote(parameters)}')
    refuse_extensions(parameters)
    return parameters


def refuse_extensions(parameters: dict[str, Any]) -> None:
    """Other parameters are ignored. To ignore these would give another answer than was meant."""
    for name in ("classification", "shared_memory_region"):
        if name in parameters:
            raise InputError(f"the parameter {name!r} belongs to an extension that is not served")
    for name in ("sequence_id", "sequence_start", "sequence_end"):
        if parameters.get(name):  # Triton takes 0, false and "" for no sequence
            raise InputError(
                f"the parameter {name!r} asks for a sequence, which is not served: "
                "a model has one state, which all clients share"
            )


def _flag(parameters: dict[str, Any], name: str, default: bool) -> bool:
    if type(value := parameters.get(name, default)) is not bool:
        raise InputError(f"the parameter {name!r} must be true or false, not {quote(value)}")
    return value


def _id(document: dict[str, Any]) -> str | None:
    value = document.get("id")
    if value is None or (type(value) is str and value.encode(errors="ignore").decode() == value):
        return value
    raise InputError(f'"id" must be a string of valid Unicode, not {quote(value)}')


def _read_raw(signature: Signature, body: bytes) -> Request:
    """A body with no JSON is the model's one input, and its length gives the one free size."""
    described = [describe(spec) for spec in signature.inputs]
    if len(described) != 1 or described[0]["shape"].count(-1) > 1:
        raise InputError("a body with no JSON needs a model of one input, with one free size")
    name, datatype, shape = described[0].values()
    outputs = [(index, True) for index in range(len(signature.outputs))]
    if datatype == "BYTES":  # the body is one text
        return Request(signature.read([(name, datatype, [1], [body])]), outputs)
    unit = abs(math.prod(shape)) * dtypes.numbers(signature.inputs[0].dtype).itemsize
    shape = [len(body) // max(unit, 1) if size == -1 else size for size in shape]
    return Request(signature.read([(name, datatype, shape, body)]), outputs)


def _shown(header: bytes) -> str:
    return quote(header.decode("latin-1"))
