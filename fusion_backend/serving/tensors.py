"""Tensors as the protocol writes them: a datatype, a shape, and values or little-endian bytes.

Nothing is allocated from a shape alone. It is first held against the data that came with it.
"""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.errors import FusionError, InputError, suggest
from fusion_backend.graph import Array, dtypes
from fusion_backend.serving.refusal import Refusal, quote

MAX_SIZE = 1 << 31  # of a shape, as the product of its sizes other than 0
MAX_TEXTS = 2048  # in one request, as at OpenAI
BYTES = "text"  # the dtype of an input that the protocol calls BYTES. It holds UTF-8

# Each dtype's name in the protocol, and the code by which `struct` packs a value of it.
DATATYPES = {
    "bool": ("BOOL", "?"),
    "uint8": ("UINT8", "B"),
    "uint16": ("UINT16", "H"),
    "uint32": ("UINT32", "I"),
    "uint64": ("UINT64", "Q"),
    "int8": ("INT8", "b"),
    "int16": ("INT16", "h"),
    "int32": ("INT32", "i"),
    "int64": ("INT64", "q"),
    "float16": ("FP16", "e"),
    "bfloat16": ("BF16", "f"),
    "float32": ("FP32", "f"),
    "float64": ("FP64", "d"),
}
# JSON has no such numbers. These are protobuf's words for them, which NumPy reads too.
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_EXACT = 2**53  # beyond this, a float no longer says which integer was meant
_PAST_BFLOAT16 = 2.0**128 - 2.0**119  # the least that rounds to infinity


def finite_float(text: str) -> float:
    """For `json.loads`, which would read 1e999 as infinity."""
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {quote(text)[1:-1]} is too large")
    return value


class Datatype:
    def __init__(self, dtype: str) -> None:
        self.name, self._code = DATATYPES[dtype]
        self.numpy = dtypes.numbers(dtype)
        self._packed = np.dtype("float32") if dtype == "bfloat16" else self.numpy
        self._is_float = dtype in dtypes.FLOATS
        self._plain: set[type] = (
            {int, float} if self._is_float else {bool if dtype == "bool" else int}
        )

    def from_bytes(self, name: str, shape: list[int], data: bytes) -> Array:
        if len(data) != (size := math.prod(shape) * self.numpy.itemsize):
            raise InputError(
                f"input {name!r} has {len(data)} bytes, but {self.name} {shape} takes {size}"
            )
        if self.name == "BOOL":
            return np.asarray(np.ndarray(shape, np.uint8, data) != 0)
        return np.ndarray(shape, self.numpy, data)

    def from_values(self, name: str, shape: list[int], values: list[Any]) -> Array:
        """The values are flat, or nested as the shape is."""
        if values and type(values[0]) is list:
            values = _flatten(name, shape, values)
        if len(values) != (count := math.prod(shape)):
            raise InputError(
                f"input {name!r} has {len(values)} values, but its shape {shape} takes {count}"
            )
        if not self._plain.issuperset(map(type, values)):
            values = [self._number(name, value) for value in values]
        try:
            array = np.ndarray(shape, self._packed, struct.pack(f"<{count}{self._code}", *values))
        except (struct.error, OverflowError):
            raise self._outside(name, next(x for x in values if not self._holds(x))) from None
        if self.name != "BF16":
            return array
        if (overflows := np.isfinite(array) & (abs(array) >= _PAST_BFLOAT16)).any():
            raise self._outside(name, values[overflows.argmax()])
        return array.astype(self.numpy)

    def _outside(self, name: str, value: Any) -> InputError:
        return InputError(
            f"input {name!r} holds {quote(value)}, which is outside the range of {self.name}"
        )

    def _number(self, name: str, value: Any) -> Any:
        """A value of another type serves where it says the same: 3.0 for 3, and 1 for true."""
        if type(value) in self._plain:
            return value
        if self._is_float:
            if type(value) is str and value in NOT_FINITE:
                return NOT_FINITE[value]
        elif self.name == "BOOL":
            if value in (0, 1):
                return bool(value)
        elif type(value) is float and value.is_integer() and abs(value) < _EXACT:
            return int(value)
        raise InputError(f"input {name!r} holds {quote(value)}, which is no {self.name} value")

    def _holds(self, value: Any) -> bool:
        try:
            struct.pack(f"<{self._code}", value)
        except (struct.error, OverflowError):
            return False
        return True


def require_few_texts(count: int) -> None:
    if count > MAX_TEXTS:
        raise Refusal(413, f"the request has {count} texts, past the limit of {MAX_TEXTS}")


class _Texts:
    """The datatype BYTES, as an array of strings. In binary, each has its length before it."""

    numpy = np.dtype(object)

    def from_bytes(self, name: str, shape: list[int], data: bytes) -> Array:
        require_few_texts(count := math.prod(shape))
        values: list[bytes] = []
        end = 0
        while end < len(data) and len(values) < count:
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            values.append(data[start:end])
        if end != len(data):
            raise InputError(f"the bytes of input {name!r} are not {count} lengths and texts")
        return self.from_values(name, shape, values)

    def from_values(self, name: str, shape: list[int], values: list[Any]) -> Array:
        require_few_texts(count := math.prod(shape))
        if len(values) != count:
            raise InputError(
                f"input {name!r} has {len(values)} values, but its shape {shape} takes {count}"
            )
        array = np.empty(count, object)
        for index, value in enumerate(values):
            if type(value) not in (str, bytes):
                raise InputError(f"input {name!r} holds {quote(value)}, which is no text")
            try:
                array[index] = value.decode() if type(value) is bytes else value
            except UnicodeDecodeError as error:
                raise InputError(f"text {index} of {name!r} is not UTF-8: {error.reason}") from None
        return array


def _flatten(name: str, shape: list[int], values: list[Any]) -> list[Any]:
    level = [values]
    for size in shape:
        if not all(type(part) is list and len(part) == size for part in level):
            raise InputError(f"input {name!r} has data that is not nested as its shape {shape}")
        level = list(chain.from_iterable(level))
    return level


class Signature:
    """A model's inputs and outputs, as a request names them."""

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        for spec in (*inputs, *outputs):
            if spec.dtype not in DATATYPES and spec.dtype != BYTES:
                raise FusionError(f"{spec.name!r} is {spec.dtype}, which the protocol cannot carry")
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.output_types = [Datatype(spec.dtype).name for spec in outputs]
        self._outputs = {spec.name: index for index, spec in enumerate(outputs)}
        self._inputs = {
            spec.name: (index, spec, *_datatypes_for(spec)) for index, spec in enumerate(inputs)
        }

    def read(self, given: Iterable[tuple[Any, Any, Any, Any]]) -> list[Array]:
        """The model's inputs in order, from a name, datatype, shape and data for each."""
        tensors: list[Any] = [None] * len(self.inputs)
        count = 0
        for name, datatype, shape, data in given:
            if type(name) is not str or name not in self._inputs:
                raise _unknown("input", name, self._inputs)
            index, spec, dtype, accepted = self._inputs[name]
            if tensors[index] is not None:
                raise InputError(f"input {name!r} is given twice")
            if type(datatype) is not str or datatype not in accepted:
                raise InputError(
                    f"input {name!r} has datatype {quote(datatype)}; "
                    f"expected {' or '.join(accepted)}"
                )
            shape = _read_shape(spec, shape)
            reader = accepted[datatype]
            if type(data) is list:
                array = reader.from_values(name, shape, data)
            elif type(data) is bytes:
                array = reader.from_bytes(name, shape, data)
            else:
                raise InputError(f"input {name!r} needs its data as a list, not {quote(data)}")
            tensors[index] = array if reader.numpy is dtype else array.astype(dtype)
            count += 1
        if count < len(tensors):
            missing = [spec.name for spec, x in zip(self.inputs, tensors, strict=True) if x is None]
            raise InputError(f"the request lacks input {', '.join(map(repr, missing))}")
        return tensors

    def find_outputs(self, names: Iterable[Any]) -> list[int]:
        found = []
        for name in names:
            if type(name) is not str or name not in self._outputs:
                raise _unknown("output", name, self._outputs)
            if self._outputs[name] in found:
                raise InputError(f"output {name!r} is asked for twice")
            found.append(self._outputs[name])
        return found


def describe(spec: TensorSpec) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    datatype = "BYTES" if spec.dtype == BYTES else DATATYPES[spec.dtype][0]
    return {"name": spec.name, "datatype": datatype, "shape": shape}


def _datatypes_for(spec: TensorSpec) -> tuple[np.dtype[Any], Mapping[str, Datatype | _Texts]]:
    """The input's own type, and a reader for each datatype that it may come in."""
    if spec.dtype == BYTES:
        return _Texts.numpy, {"BYTES": _Texts()}
    names = (spec.dtype, spec.also, "int32" if spec.dtype == "int64" else None)
    readers = {DATATYPES[name][0]: Datatype(name) for name in names if name in DATATYPES}
    return dtypes.numbers(spec.dtype), readers


def _read_shape(spec: TensorSpec, shape: Any) -> list[int]:
    """It must be a shape, of the right rank. The model knows which sizes it takes."""
    if type(shape) is list and len(shape) == len(spec.shape):
        volume = 1
        for size in shape:
            if type(size) is not int or size < 0:
                break
            volume *= size or 1
        else:
            if volume <= MAX_SIZE:
                return shape
            raise InputError(
                f"input {spec.name!r} has shape {quote(shape)}, "
                f"which is past the limit of {MAX_SIZE} elements"
            )
        if float in map(type, shape) and all(type(size) in (int, float) for size in shape):
            whole = [int(size) for size in shape if size % 1 == 0]
            if whole == shape:  # from a language whose numbers are all floats
                return _read_shape(spec, whole)
    raise InputError(
        f"input {spec.name!r} has shape {quote(shape)}; expected {len(spec.shape)} whole sizes "
        f"from 0 up, as in {list(spec.shape)}"
    )


def _unknown(kind: str, name: Any, known: Iterable[str]) -> InputError:
    return InputError(f"the model has no {kind} {quote(name)}. {suggest(quote(name)[1:-1], known)}")
