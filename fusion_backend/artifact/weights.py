"""Constants as tensors: plain, row-major, and each stored once."""

import re
from collections.abc import Mapping

import numpy as np

from fusion_backend.artifact.container import Tensor
from fusion_backend.artifact.values import Json, expect, part
from fusion_backend.graph import Array, Node, dtypes
from fusion_backend.graph.weights import digest

_RARE = re.compile(r"uint(16|32|64)|complex(64|128)|float8_e[458]m[023](fn|fnu|fnuz)?")


def encode_dtype(node: Node) -> str:
    expect(_is_known(node.dtype), f"{node.name!r} is {node.dtype}, which a file cannot hold")
    return node.dtype


def decode_dtype(owner: Json) -> str:
    dtype = part(owner, "dtype", str)
    expect(_is_known(dtype), f"{dtype!r} is not a dtype")
    return dtype


def _is_known(dtype: str) -> bool:
    return dtype in (*dtypes.PLAIN, dtypes.TUPLE, dtypes.SCALAR) or bool(_RARE.fullmatch(dtype))


def _stored(array: Array, dtype: str) -> Array:
    """What safetensors' NumPy reader lacks is raw words, or pairs of floats."""
    if dtype.startswith("complex"):
        return np.stack([array.real, array.imag], -1)
    return array.view(dtypes.storage(dtype))


class WeightWriter:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, Json] = {}
        self._keys: dict[Node, str] = {}
        self._by_content: dict[object, str] = {}

    def key(self, node: Node) -> str:
        """What nodes call the constant: its own name, unless another has that too."""
        if node not in self._keys:
            key = re.sub("[\ud800-\udfff]", "?", node.name)
            while not key or key in self.constants or key == "__metadata__":
                key = f"{key}#{len(self.constants)}"
            self._keys[node] = key
            dtype, tensor = encode_dtype(node), self._store(node, key)
            self.constants[key] = {"name": node.name, "dtype": dtype, "tensor": tensor}
        return self._keys[node]

    def _store(self, node: Node, key: str) -> str:
        """Passes make a constant anew where they meet it, so equal ones share a tensor."""
        array = _stored(node.value, node.dtype)
        content = (node.name, array.dtype, array.shape, digest(array))
        if self._by_content.setdefault(content, key) == key:
            self.tensors[key] = Tensor(
                array.dtype, array.shape, lambda: _stored(node.value, node.dtype)
            )
        return self._by_content[content]


def decode_constant(entry: Json, tensors: Mapping[str, Array]) -> Node:
    name, dtype = part(entry, "tensor", str), decode_dtype(entry)
    expect(name in tensors, f"it lacks the tensor {name!r}")
    array = tensors[name]
    message = f"the tensor {name!r} is {array.dtype}{list(array.shape)}, which holds no {dtype}"
    expect(dtype not in (dtypes.TUPLE, dtypes.SCALAR), message)
    if dtype.startswith("complex"):
        expect(array.shape[-1:] == (2,) and array.dtype == np.finfo(dtype).dtype, message)
        array = array.view(dtype)[..., 0]
    expect(array.dtype == dtypes.storage(dtype), message)
    expect(dtype != "bool" or array.view(np.uint8).max(initial=0) <= 1, message)
    array = array.view(dtypes.numbers(dtype))
    return Node("constant", (), {}, dtype, array.shape, part(entry, "name", str), _data=array)
