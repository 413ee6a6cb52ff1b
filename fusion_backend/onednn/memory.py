"""Memory descriptors."""

from ctypes import POINTER, byref, c_int, c_int64

from fusion_backend._util.locks import cached_property
from fusion_backend.onednn.api import BLOCKED_FORMAT, DATA_TYPES, Api, Handle, Query

_DTYPE_NAMES = {code: name for name, code in DATA_TYPES.items()}


class Layout:
    """How a tensor lies in memory. Two layouts are equal where oneDNN holds them to be."""

    def __init__(self, api: Api, handle: Handle) -> None:
        self._api = api
        self.handle = handle

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self._integers(Query.DIMS, self._integer(Query.RANK))

    @property
    def dtype(self) -> str:
        return _DTYPE_NAMES[self._integer(Query.DATA_TYPE)]

    @cached_property
    def nbytes(self) -> int:
        return int(self._api.call("memory_desc_get_size", self.handle))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The elements from one block to the next on each axis; empty if oneDNN does not tell."""
        return self._integers(Query.STRIDES, len(self.shape)) if self._is_blocked else ()

    @cached_property
    def blocks(self) -> tuple[tuple[int, int], ...]:
        """The (axis, size) of each level within a block, the outermost first."""
        count = self._integer(Query.BLOCK_COUNT) if self._is_blocked else 0
        axes = self._integers(Query.BLOCK_AXES, count)
        return tuple(zip(axes, self._integers(Query.BLOCK_SIZES, count), strict=True))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Layout)
            and self._api is other._api
            and bool(self._api.call("memory_desc_equal", self.handle, other.handle))
        )

    def __hash__(self) -> int:
        # Not the strides: those of an axis of size 1 do not count for equality.
        return hash((self.shape, self.blocks))

    def __repr__(self) -> str:
        return f"Layout({self.dtype}, {self.shape}, strides={self.strides}, blocks={self.blocks})"

    @property
    def _is_blocked(self) -> bool:
        return self._integer(Query.FORMAT_KIND) == BLOCKED_FORMAT

    def _integer(self, query: Query) -> int:
        result = c_int()
        self._api.check("memory_desc_query", self.handle, query, byref(result))
        return result.value

    def _integers(self, query: Query, count: int) -> tuple[int, ...]:
        if count == 0:
            return ()
        result = POINTER(c_int64)()
        self._api.check("memory_desc_query", self.handle, query, byref(result))
        return tuple(result[:count])
