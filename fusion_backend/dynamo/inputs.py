"""Sorting the arguments of one of dynamo's graphs into data, weights, sizes and floats."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from fusion_backend._util.decline import require
from fusion_backend._util.torch_internals import (
    expression_of,
    is_passed_as_tensor,
    source_of,
    version_of,
)
from fusion_backend.dynamo.admission import fake_value


class Inputs:
    """The core takes data, then a tensor for each loose size, then weights, then floats.

    A loose size is an integer that is not a dimension of any input. It is passed as the length of
    an empty tensor, and so is a free dimension like any other.
    """

    def __init__(self, graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
        self._nodes = nodes = graph.find_nodes(op="placeholder")
        self._data: list[int] = []
        self._weights: list[int] = []
        self._floats: list[int] = []
        sizes = []
        for index, (node, value) in enumerate(zip(nodes, example_inputs, strict=True)):
            if not isinstance(value, torch.Tensor):
                sizes += [index] if node.users else []
            elif _is_float(node):
                self._floats.append(index)
            else:
                (self._weights if _is_weight(node, value) else self._data).append(index)

        self._dimensions = {
            expression_of(size): (nodes[index], axis)
            for index in self._data
            for axis, size in enumerate(fake_value(nodes[index]).shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes = sizes
        self._loose = [i for i in sizes if _expression(nodes[i]) not in self._dimensions]
        self.weight_names: list[str] = []
        for node in (nodes[index] for index in self._weights):
            name = _weight_name(node)  # which two modules of one graph may share
            self.weight_names.append(node.name if name in self.weight_names else name)
        # Batch norm updates its statistics without counting the change.
        self.statistics = [n for n, i in enumerate(self._weights) if _is_statistic(nodes[i])]
        # The positions, among the data, of the tensors that the graph changes.
        self.changed = {n for n, i in enumerate(self._data) if _is_changed(nodes[i])}

    def data(self, args: Sequence[Any]) -> list[torch.Tensor]:
        tensors = [args[index] for index in self._data]
        for index in self._loose:
            require(args[index] >= 0, "it takes a negative integer that varies")
            tensors.append(torch.empty(args[index], 0))
        return tensors

    def weights(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [args[index] for index in self._weights]

    def floats(self, args: Sequence[Any]) -> list[float]:
        return [args[index].item() for index in self._floats]

    def dynamic_shapes(self) -> list[Any]:
        """What dynamo left free, for each input of the core, in torch.export's form."""
        auto = torch.export.Dim.AUTO
        shapes = (fake_value(self._nodes[index]).shape for index in self._data)
        return [
            *([auto if isinstance(n, torch.SymInt) else None for n in shape] for shape in shapes),
            *({0: auto} for _ in self._loose),
            *(None for _ in (*self._weights, *self._floats)),
        ]

    def declare(self, core: fx.Graph) -> dict[fx.Node, fx.Node]:
        """Give `core` its inputs. Returns what stands there for each of dynamo's."""
        order = (*self._data, *self._loose, *self._weights, *self._floats)
        values = {self._nodes[i]: core.placeholder(self._nodes[i].name) for i in order}
        for node in (self._nodes[index] for index in self._sizes):
            tensor, axis = self._dimensions.get(_expression(node), (node, 0))
            values[node] = core.call_method("size", (values[tensor], axis))
        for node in (self._nodes[index] for index in self._floats):
            values[node] = core.call_function(_Boxed, (values[node],))
        return values


class _Boxed:
    """Dynamo passes a float that varies as a tensor, and reads it back with `item`."""

    def __init__(self, value: float) -> None:
        self._value = value

    def item(self) -> float:
        return self._value


def _expression(size: fx.Node) -> Any:
    return expression_of(fake_value(size))


def _is_float(node: fx.Node) -> bool:
    is_boxed = "grapharg" in node.meta and is_passed_as_tensor(node.meta["grapharg"])
    is_float = is_boxed and fake_value(node).dtype == torch.float64
    return is_float and all(user.target == "item" for user in node.users)


def _is_weight(node: fx.Node, value: torch.Tensor) -> bool:
    """A tensor made in inference mode keeps no count of its changes, so no copy can be trusted."""
    is_held = isinstance(value, nn.Parameter) or "._buffers[" in _source(node)
    is_fixed = all(isinstance(size, int) for size in fake_value(node).shape)
    return is_held and is_fixed and not value.is_inference() and not _is_changed(node)


def _is_statistic(node: fx.Node) -> bool:
    readers = {getattr(user.target, "__name__", "") for user in node.users}
    return "._buffers[" in _source(node) and bool(readers & {"batch_norm", "instance_norm"})


def _is_changed(node: fx.Node) -> bool:
    fake = fake_value(node)
    return not fake.is_inference() and version_of(fake) > 0


def _source(node: fx.Node) -> str:
    """Such as `L['self']._modules['fc']._parameters['weight']`."""
    source = source_of(node.meta["grapharg"]) if "grapharg" in node.meta else None
    return "" if source is None else str(source.name)


def _weight_name(node: fx.Node) -> str:
    path = re.findall(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", _source(node))
    return ".".join(path) or node.name
