"""A copy of the model's weights, and putting the model back as it was."""

import contextlib
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from fusion_backend import native
from fusion_backend.calling.tensors import dtype_name
from fusion_backend.errors import CaptureError
from fusion_backend.frontend.arrays import to_array, to_tensor
from fusion_backend.graph import Node
from fusion_backend.graph.build import constant


class Snapshot:
    """Tied weights are copied once, and become one constant."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._copies: dict[Hashable, tuple[torch.Tensor, Node]] = {}
        self._modules = list(model.modules()) if model is not None else []
        if model is not None:
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                self.constant(tensor, name)

    def constant(self, tensor: torch.Tensor, name: str) -> Node:
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(f"the weight {name!r} is not initialised: call the model once first")
        if tensor.device.type != "cpu":
            raise CaptureError(f"the weight {name!r} is on {tensor.device}: call model.cpu() first")
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise CaptureError(f"the weight {name!r} is sparse or quantized; we read dense ones")
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj())
        if key not in self._copies:
            source = to_array(tensor)
            copy = native.allocate(source.nbytes).view(source.dtype).reshape(source.shape)
            copy[...] = source
            self._copies[key] = tensor, constant(copy, dtype_name(tensor), name)
        return self._copies[key][1]

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo what running the model does to it: to its attributes, and to its tensors."""
        tables: list[Any] = [t for m in self._modules for t in (vars(m), m._parameters, m._buffers)]
        contents = [dict(table) for table in tables]
        versions = [(tensor, node, _version(tensor)) for tensor, node in self._copies.values()]
        try:
            yield
        finally:
            for table, content in zip(tables, contents, strict=True):
                for added in table.keys() - content.keys():
                    del table[added]
                table.update(content)
            for tensor, node, version in versions:
                if _version(tensor) != version:
                    tensor.data.copy_(to_tensor(node.value, node.dtype))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
