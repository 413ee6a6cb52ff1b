"""A copy of the model's weights, and putting the model back as it was."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from fusion_backend import native
from fusion_backend.calling.tensors import dtype_name
from fusion_backend.errors import CaptureError
from fusion_backend.frontend.arrays import to_array, to_tensor
from fusion_backend.graph import Node
from fusion_backend.graph.build import constant

_HOOK_TABLES = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}


class Snapshot:
    """Tied weights are copied once, and become one constant."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._copies: dict[Hashable, tuple[torch.Tensor, Node]] = {}
        self._modules = dict(model.named_modules()) if model is not None else {}
        if model is not None:
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                self.constant(tensor, name)
        for name, value in self._attributes():
            if isinstance(value, torch.Tensor) and not _why_unreadable(value):
                self.constant(value, name)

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
        tables: list[tuple[str, Any]] = [(path, vars(m)) for path, m in self._modules.items()]
        tables += [(name, x) for name, x in self._attributes() if isinstance(x, dict | list | set)]
        contents = [_contents(table) for _, table in tables]
        versions = [(tensor, node, _version(tensor)) for tensor, node in self._copies.values()]
        changed: list[str] = []
        try:
            yield changed
        finally:
            for (path, table), before in zip(tables, contents, strict=True):
                changed += [f"{path}.{key}".strip(".") for key in _restore(table, before)]
            for tensor, node, version in versions:
                if _was_changed(tensor, node, version):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(to_tensor(node.value, node.dtype))

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, module in self._modules.items():
            for name, value in vars(module).items():
                if name not in _HOOK_TABLES:
                    yield f"{path}.{name}".lstrip("."), value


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
        if isinstance(table, list):
            table.extend(before.values())
        else:
            table.update(before if isinstance(table, dict) else before.values())
    return keys


def _version(tensor: torch.Tensor) -> int | None:
    """None where a change may not show in it, as when batch norm updates its statistics."""
    may_be_statistic = tensor.dim() == 1 and not isinstance(tensor, nn.Parameter)
    return None if may_be_statistic or tensor.is_inference() else tensor._version


def _was_changed(tensor: torch.Tensor, copy: Node, version: int | None) -> bool:
    if version is not None:
        return tensor._version != version
    return to_array(tensor).tobytes() != copy.value.tobytes()
