"""The signatures and constants of the C API, which are the same from oneDNN 3.2 to 3.13."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from enum import IntEnum
from typing import Any

from fusion_backend.errors import FusionError

MAX_RANK = 12
CPU_ENGINE = 1
OPENMP_RUNTIME = 2
IN_ORDER_STREAM = 1
FORMAT_ANY = 1
BLOCKED_FORMAT = 2
FORWARD_INFERENCE = 96
DIRECT_CONVOLUTION = 1
USER_SCRATCHPAD = 1
STRICT_MATH = 0

DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}


class Status(IntEnum):
    SUCCESS = 0
    OUT_OF_MEMORY = 1
    INVALID_ARGUMENTS = 2
    UNIMPLEMENTED = 3


class Arg(IntEnum):
    SRC = 1
    SRC_1 = 2
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    SCRATCHPAD = 80


class Query(IntEnum):
    IMPLEMENTATION_NAME = 8
    STRIDES = 14
    ARGUMENT_LAYOUT = 255
    RANK = 256
    DIMS = 257
    DATA_TYPE = 258
    FORMAT_KIND = 262
    BLOCK_COUNT = 263
    BLOCK_SIZES = 264
    BLOCK_AXES = 265


class Version(ctypes.Structure):
    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


class ExecutionArgument(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


_P = c_void_p
# The result's type, then the arguments' types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (POINTER(Version),),
    "status2str": (c_char_p, c_int),
    "cpu_isa2str": (c_char_p, c_int),
    "get_effective_cpu_isa": (c_int,),
    "engine_create": (c_int, _P, c_int, c_size_t),
    "engine_destroy": (c_int, _P),
    "stream_create": (c_int, _P, _P, c_uint),
    "stream_wait": (c_int, _P),
    "stream_destroy": (c_int, _P),
    "memory_desc_create_with_strides": (c_int, _P, c_int, _P, c_int, _P),
    "memory_desc_create_with_tag": (c_int, _P, c_int, _P, c_int, c_int),
    "memory_desc_clone": (c_int, _P, _P),
    "memory_desc_query": (c_int, _P, c_int, _P),
    "memory_desc_get_size": (c_size_t, _P),
    "memory_desc_equal": (c_int, _P, _P),
    "memory_desc_destroy": (c_int, _P),
    "memory_create": (c_int, _P, _P, _P, _P),
    "memory_destroy": (c_int, _P),
    "post_ops_create": (c_int, _P),
    "post_ops_append_eltwise": (c_int, _P, c_int, c_float, c_float),
    "post_ops_append_binary": (c_int, _P, c_int, _P),
    "post_ops_append_sum": (c_int, _P, c_float, c_int, c_int),
    "post_ops_destroy": (c_int, _P),
    "primitive_attr_create": (c_int, _P),
    "primitive_attr_set_scratchpad_mode": (c_int, _P, c_int),
    "primitive_attr_set_fpmath_mode": (c_int, _P, c_int),
    "primitive_attr_set_post_ops": (c_int, _P, _P),
    "primitive_attr_destroy": (c_int, _P),
    "inner_product_forward_primitive_desc_create": (c_int, _P, _P, c_int, *[_P] * 5),
    "matmul_primitive_desc_create": (c_int, *[_P] * 7),
    "convolution_forward_primitive_desc_create": (c_int, _P, _P, c_int, c_int, *[_P] * 9),
    "reorder_primitive_desc_create": (c_int, *[_P] * 6),
    "primitive_desc_query": (c_int, _P, c_int, c_int, _P),
    "primitive_desc_query_md": (_P, _P, c_int, c_int),
    "primitive_desc_clone": (c_int, _P, _P),
    "primitive_desc_next_impl": (c_int, _P),
    "primitive_desc_destroy": (c_int, _P),
    "primitive_create": (c_int, _P, _P),
    "primitive_execute": (c_int, _P, _P, c_int, _P),
    "primitive_destroy": (c_int, _P),
}


class RefusedError(FusionError):
    """oneDNN has no implementation for what was asked, or holds it to be invalid."""


class Handle:
    """An object of the C API, destroyed with its last reference. It can be passed to a function."""

    def __init__(self, pointer: c_void_p, destroy: Any) -> None:
        self._as_parameter_ = pointer
        self.address = pointer.value or 0
        # At exit, a daemon thread may still be running the object.
        weakref.finalize(self, destroy, pointer).atexit = False


class Api:
    """The functions of one library, by their names without `dnnl_`."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._functions = {name: getattr(self._library, f"dnnl_{name}") for name in _SIGNATURES}
        for name, (result, *arguments) in _SIGNATURES.items():
            self._functions[name].restype = result
            self._functions[name].argtypes = arguments

    def address_of(self, symbol: str) -> int:
        return ctypes.cast(getattr(self._library, symbol), c_void_p).value or 0

    def call(self, name: str, *arguments: object) -> Any:
        return self._functions[name](*arguments)

    def check(self, name: str, *arguments: object) -> None:
        """Call a function that returns a status, and raise unless that is success."""
        status = self.call(name, *arguments)
        if status == Status.SUCCESS:
            return
        message = f"oneDNN's dnnl_{name} failed: {self.call('status2str', status).decode()}"
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError(message)
        if status in (Status.INVALID_ARGUMENTS, Status.UNIMPLEMENTED):
            raise RefusedError(message)
        raise FusionError(message)

    def create(self, kind: str, name: str, *arguments: object) -> Handle:
        """Call a function that makes an object of `kind` through its first argument."""
        pointer = c_void_p()
        self.check(name, ctypes.byref(pointer), *arguments)
        return Handle(pointer, self._functions[f"{kind}_destroy"])


def dims(values: Sequence[int]) -> ctypes.Array[c_int64]:
    if len(values) > MAX_RANK:
        raise RefusedError(f"oneDNN takes at most {MAX_RANK} axes, not {len(values)}")
    return (c_int64 * MAX_RANK)(*values)
