"""Reading a `.params` file: a list of NDArrays, of any version, and then their names.

The whole file is indexed, and each size checked against its length, before any array is read.
"""

import io
import math
import os
import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from fusion_backend._util.decline import require
from fusion_backend.graph import Array, dtypes

# By MXNet's type flag.
DTYPES = {
    **dict(enumerate("float32 float64 float16 uint8 int32 int8 int64 bool".split())),
    12: "bfloat16",
}
DENSE, ROW_SPARSE, CSR = range(3)

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = range(0xF993FAC8, 0xF993FACB)  # 64-bit sizes; storage types; NumPy's shapes
_INDEX_COUNTS = {DENSE: 0, ROW_SPARSE: 1, CSR: 2}
_MAX_RANK = 32


def working_dtype(dtype: str) -> str:
    """Every kind of float is computed in float32."""
    return "float32" if dtype in dtypes.FLOATS else dtype


@dataclass(frozen=True)
class _Block:
    """Numbers that lie side by side in the file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, file: BinaryIO) -> Array:
        array = np.empty(self.shape, dtypes.storage(self.dtype))
        file.seek(self.offset)
        count = file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        require(count == array.nbytes, "it was cut short while it was being read")
        return dtypes.encoded(array.view(dtypes.numbers(self.dtype)), working_dtype(self.dtype))


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    storage: int
    values: _Block
    indices: tuple[_Block, ...]

    @property
    def dtype(self) -> str:
        return working_dtype(self.values.dtype)

    def read(self, file: BinaryIO) -> Array:
        """As a dense array."""
        if self.storage == DENSE:
            return self.values.read(file)
        require(self.storage == ROW_SPARSE, "it is stored as CSR. Save it with tostype('default')")
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fits = math.prod(self.shape) * np.dtype(self.dtype).itemsize <= memory
        require(fits, f"its shape {list(self.shape)} is more than this machine's memory")
        rows = self.indices[0].read(file)
        is_list = rows.dtype.kind == "i" and rows.ndim == 1 and len(self.shape) > 0
        fits = is_list and self.values.shape == (len(rows), *self.shape[1:])
        require(fits, "its stored rows do not match their indices")
        are_inside = np.all((rows >= 0) & (rows < self.shape[0])) and np.all(rows[1:] > rows[:-1])
        require(
            are_inside, f"its row indices are out of order, or outside its {self.shape[0]} rows"
        )
        dense = np.zeros(self.shape, self.dtype)
        dense[rows] = self.values.read(file)
        return dense


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._length = file, file.seek(0, io.SEEK_END)
        file.seek(0)

    def _claim(self, count: int) -> int:
        """The offset of the next `count` bytes, which the file must have."""
        offset = self._file.tell()
        require(
            count <= self._length - offset,
            f"it is truncated or damaged: it needs {count:,} bytes at offset {offset:,}, "
            f"and is {self._length:,} bytes long",
        )
        return offset

    def take(self, count: int) -> bytes:
        self._claim(count)
        return self._file.read(count)

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0])

    def sizes(self, rank: int, code: str = "q") -> tuple[int, ...]:
        require(0 <= rank <= _MAX_RANK, f"it is damaged: an array has {rank} axes")
        return tuple(self.number(code) for _ in range(rank))

    def shape(self) -> tuple[int, ...]:
        return self.sizes(self.number("i"))

    def dtype(self) -> str:
        flag = self.number("i")
        require(flag in DTYPES, f"it is damaged: an array has the unknown type {flag}")
        return DTYPES[flag]

    def block(self, dtype: str, shape: tuple[int, ...]) -> _Block:
        _check_shape(shape)
        count = math.prod(shape) * dtypes.storage(dtype).itemsize
        offset = self._claim(count)
        self._file.seek(offset + count)
        return _Block(dtype, shape, offset)


def _check_shape(shape: tuple[int, ...]) -> None:
    is_shape = min(shape, default=0) >= 0 and math.prod(n or 1 for n in shape) < 1 << 56
    require(is_shape, f"it is damaged: an array has the shape {list(shape)}")


def index_arrays(file: BinaryIO) -> tuple[list[StoredArray | None], list[str]]:
    """The arrays, with None for one that was saved empty, and their names if they have any."""
    cursor = _Cursor(file)
    require(cursor.number("Q") == _LIST_MAGIC, "it is not a file of MXNet 0.8 to 1.9's NDArrays")
    cursor.number("Q")  # reserved
    arrays = [_array(cursor) for _ in range(cursor.number("Q"))]
    names = [cursor.take(cursor.number("Q")) for _ in range(cursor.number("Q"))]
    return arrays, [name.decode(errors="replace") for name in names]


def index_params(file: BinaryIO) -> dict[str, StoredArray]:
    """By name, without the `arg:` or `aux:` of a checkpoint."""
    arrays, names = index_arrays(file)
    require(len(names) == len(arrays), f"it has {len(arrays)} arrays and {len(names)} names")
    named: dict[str, StoredArray] = {}
    for name, array in zip(names, arrays, strict=True):
        name = name[4:] if name.startswith(("arg:", "aux:")) else name
        require(name not in named, f"it has two arrays named {name!r}")
        if array is not None:
            named[name] = array
    return named


def _array(cursor: _Cursor) -> StoredArray | None:
    version = cursor.number("I")
    storage = cursor.number("i") if version in (_V2, _V3) else DENSE
    require(storage in _INDEX_COUNTS, f"it is damaged: an array has the unknown storage {storage}")
    stored_shape = () if storage == DENSE else cursor.shape()
    # The first format has no magic number. It starts with the rank, and has sizes of 32 bits.
    rank, code = (cursor.number("i"), "q") if version in (_V1, _V2, _V3) else (version, "I")
    if rank == (-1 if version == _V3 else 0):
        return None
    _check_shape(shape := cursor.sizes(rank, code))
    cursor.take(8)  # the device that it was on
    dtype = cursor.dtype()
    index_types = [(cursor.dtype(), cursor.shape()) for _ in range(_INDEX_COUNTS[storage])]
    # MXNet may write 0 for the number of stored rows. It goes by the last index's length, as we do.
    values_shape = (*index_types[-1][1][:1], *stored_shape[1:]) if index_types else shape
    values = cursor.block(dtype, values_shape)
    return StoredArray(shape, storage, values, tuple(cursor.block(*x) for x in index_types))
