"""A copy of the model's weights, and putting the model back as it was."""

import contextlib
import sys
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from fusion_backend import native
from fusion_backend._util.torch_internals import version_of
from fusion_backend.calling.tensors import dtype_name, to_array
from fusion_backend.errors import CaptureError
from fusion_backend.fallback.arrays import to_tensor
from fusion_backend.graph import Array, Node
from fusion_backend.graph.build import constant
from fusion_backend.graph.weights import Weight

_TABLES = (dict, list, set, deque)
_DEPTH = 5  # how far state is followed from a module: it may lead to a trainer and all its data
_SMALL = 2**16  # bytes; a tensor up to this size is compared by value after each run


class Snapshot:
    """Tied weights are copied once, and become one constant.

    `arguments` has those of the example that are handed to the model as they are.
    """

    def __init__(
        self, model: nn.Module | None = None, arguments: Mapping[str, Any] | None = None
    ) -> None:
        self._copies: dict[Hashable, tuple[torch.Tensor, Node]] = {}
        self._tables: list[tuple[str, Any]] = []
        self._arrays: list[tuple[str, Array, Array]] = []
        self._tensors: dict[int, torch.Tensor] = {}
        self.weights: dict[str, Weight] = {}  # under each of their names
        if model is None:
            return
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self.weight(tensor, name)
        for path, value in _state_of({**dict(model.named_modules()), **(arguments or {})}):
            if isinstance(value, _TABLES):
                self._tables.append((path, value))
            elif isinstance(value, np.ndarray) and value.flags.writeable:
                self._arrays.append((path, value, value.copy()))
            elif isinstance(value, torch.Tensor) and not _why_unreadable(value):
                self.constant(value, path)
                self._tensors[id(value)] = value

    def weight(self, tensor: torch.Tensor, name: str) -> Node:
        """Like `constant`, for a name by which an update may refer to it."""
        node = self.constant(tensor, name)
        self.weights[node.name] = Weight(node.dtype, node.shape)
        self.weights.setdefault(name, Weight(node.dtype, node.shape, tied_to=node.name))
        return node

    def constant(self, tensor: torch.Tensor, name: str) -> Node:
        if reason := _why_unreadable(tensor):
            raise CaptureError(f"the weight {name!r} {reason}")
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj())
        if key not in self._copies:
            source = to_array(tensor)
            copy = native.allocate(source.nbytes).view(source.dtype).reshape(source.shape)
            copy[...] = source
            self._copies[key] = tensor, constant(copy, dtype_name(tensor), name)
        return self._copies[key][1]

    @contextlib.contextmanager
    def untouched(self) -> Iterator[list[str]]:
        """Undo what running the model does to it: to its attributes, and to its tensors.

        Afterwards the list names the attributes that had been set or extended.
        """
        contents = [_contents(table) for _, table in self._tables]
        memories = [(x, x.data, x.requires_grad) for x in self._tensors.values()]
        versions = [(tensor, node, _version(tensor)) for tensor, node in self._copies.values()]
        changed: list[str] = []
        try:
            yield changed
        finally:
            for (path, table), before in zip(self._tables, contents, strict=True):
                changed += [f"{path}.{key}".strip(".") for key in _restore(table, before)]
            for path, array, original in self._arrays:
                if array.tobytes() != original.tobytes():
                    array[...] = original
                    changed.append(path)
            for tensor, memory, requires_grad in memories:
                with torch.inference_mode(tensor.is_inference()):
                    if not tensor.is_set_to(memory):
                        tensor.data = memory
                    if tensor.requires_grad != requires_grad:
                        tensor.requires_grad_(requires_grad)
            for tensor, node, version in versions:
                if _was_changed(tensor, node, version):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(to_tensor(node.value, node.dtype))


def _state_of(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """All that `roots` hold, each once and by its shortest path. An object stands as its dict."""
    pending, seen = deque((path, value, 0) for path, value in roots.items()), set()
    while pending:
        path, value, depth = pending.popleft()
        if not isinstance(value, (*_TABLES, tuple, torch.Tensor)) and _is_plain_object(value):
            value = vars(value)
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if isinstance(value, (*_TABLES, tuple)) and depth < _DEPTH:
            parts = _contents(value).items()
            own = ((key, x) for key, x in parts if not isinstance(x, int | float | str | None))
            pending += ((f"{path}.{key}".lstrip("."), x, depth + 1) for key, x in own)


def _is_plain_object(value: Any) -> bool:
    """Not a class or a function, nor one of Python's own, such as a logger that threads share."""
    if isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names


def _why_unreadable(tensor: torch.Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "is not initialised: call the model once first"
    if tensor.device.type != "cpu":
        return f"is on {tensor.device}: call model.cpu() first"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "is sparse or quantized; we read dense ones"
    return ""


def _contents(table: Any) -> dict[Any, Any]:
    return dict(table) if isinstance(table, dict) else dict(enumerate(table))


def _restore(table: Any, before: dict[Any, Any]) -> list[Any]:
    """Put a dict, a list or a set back. Returns the keys at which it differed."""
    now = _contents(table)
    keys = [key for key in now | before if now.get(key, now) is not before.get(key, before)]
    if keys:
        table.clear()
        if isinstance(table, list | deque):
            table.extend(before.values())
        elif isinstance(table, set):
            table.update(before.values())
        else:
            for key, value in before.items():  # `update` would add to a Counter
                table[key] = value
    return keys


def _version(tensor: torch.Tensor) -> int | None:
    """The version counter, or None where it may miss a change, as of batch norm's statistics."""
    return None if tensor.nbytes <= _SMALL or tensor.is_inference() else version_of(tensor)


def _was_changed(tensor: torch.Tensor, copy: Node, version: int | None) -> bool:
    if version is not None:
        return bool(version_of(tensor) != version)
    return bool(to_array(tensor).tobytes() != copy.value.tobytes())
