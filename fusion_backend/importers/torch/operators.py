"""Converting one call of an operator: to our ops where a converter takes it, else to torch's."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion_backend._util.decline import require
from fusion_backend._util.torch_internals import (
    HigherOrderOperator,
    OperatorBase,
    OpOverload,
    guard_or_false,
    schema_of,
    statically_known_true,
    tree_leaves,
)
from fusion_backend.errors import CaptureError
from fusion_backend.fallback.interpreter import AS_STRIDED, Input, Operator, Routine
from fusion_backend.graph import Node, dtypes
from fusion_backend.graph.build import reshape
from fusion_backend.importers.torch import mutation
from fusion_backend.importers.torch.aten import CONVERTERS, Type
from fusion_backend.importers.torch.aten.masks import COUNT_A_MASK
from fusion_backend.importers.torch.patches import STAND_INS
from fusion_backend.importers.torch.sizes import Sizes
from fusion_backend.ops.dims import dims_in

_PURE_NAMESPACES = ("aten.", "operator.", "math.", "torch.")


@dataclass(frozen=True)
class Call:
    """A node of export's graph, with our values for its arguments."""

    origin: fx.Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_in_place(self) -> bool:
        return mutation.mutates(self.origin.target)

    @property
    def target(self) -> Any:
        """The operator, or for one that works in place its functional twin."""
        target = self.origin.target
        return mutation.functional_twin(target) if self.is_in_place else target

    @property
    def inputs(self) -> list[Node]:
        return nodes_in((self.args, self.kwargs))

    @property
    def has_effect(self) -> bool:
        """Whether it matters though nothing reads it, as a check or a random draw does."""
        if not isinstance(target := self.target, OpOverload):
            return False
        return not schema_of(target).returns or torch.Tag.nondeterministic_seeded in target.tags


def nodes_in(value: Any) -> list[Node]:
    """The nodes in nested lists, tuples and dicts, each once."""
    if isinstance(value, Node):
        return [value]
    if not isinstance(value, list | tuple | dict):
        return []
    parts = value.values() if isinstance(value, dict) else value
    return list(dict.fromkeys(node for part in parts for node in nodes_in(part)))


def translate(call: Call, sizes: Sizes) -> Any:
    """The result in our own ops: a node, or a list of them. Declines what only torch can do."""
    converter = CONVERTERS.get(_name_of(call.target))
    require(converter, "we have no such op")
    assert converter is not None
    value = call.origin.meta["val"]
    has_parts = isinstance(value, list | tuple)
    types = [sizes.type_of(part) for part in (value if has_parts else [value])]
    _require_plain_call(call, types, sizes)

    positional, keywords = _by_schema(call)
    result = converter(types if has_parts else types[0], *positional, **keywords)
    if not has_parts:
        return reshape(result, types[0].shape)  # the same sizes, in export's own spelling
    used: list[Any] = [part.args[1] for part in call.origin.users if part.users]
    require(all(result[index] for index in used), "its indices or statistics are used")
    return result


def _require_plain_call(call: Call, types: Sequence[Type], sizes: Sizes) -> None:
    """What every converter may take for granted."""
    inputs, name = call.inputs, _name_of(call.target)
    require(all(x.dtype != dtypes.SCALAR for x in inputs), "it takes a number that depends on data")
    known = {*(size for x in inputs for size in x.shape), *dims_in(call.args)}
    for result in types[:1] if "bag" in name else types:  # a bag's other results are for autograd
        is_known = name in COUNT_A_MASK or sizes.from_data(result.shape) <= known
        require(is_known, "its shape depends on data")

    values = tree_leaves([x.meta.get("val") for x in (call.origin, *call.origin.all_input_nodes)])
    layouts = {x.layout for x in values if isinstance(x, torch.Tensor)}
    require(layouts <= {torch.strided}, "it works on a sparse tensor")

    # In place, torch computes in the wider type and then narrows. An index takes no part in that.
    if call.is_in_place and not any(word in name for word in ("copy", "index", "scatter")):
        operands = {x.dtype for x in inputs if x.shape}
        require(operands <= {types[0].dtype, "bool"}, "it mixes dtypes in place")


def _by_schema(call: Call) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = list(call.args), {}
    for parameter in schema_of(call.target).arguments[len(call.args) :]:
        value = call.kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords


def keep_in_torch(call: Call, sizes: Sizes, reason: str) -> Node:
    name, inputs, value = _name_of(call.target), call.inputs, call.origin.meta.get("val")
    if name in AS_STRIDED:
        _require_known_memory(call)
    places = {source: Input(index) for index, source in enumerate(inputs)}
    args, kwargs = _template((call.args, call.kwargs), places)
    attrs = {"args": args, "kwargs": kwargs, "reason": reason}
    if call.has_effect or not name.startswith(_PURE_NAMESPACES):
        attrs["impure"] = True
    node = Node(name, tuple(inputs), attrs, *sizes.type_of(value))
    if not (call.is_in_place and len(inputs) > 1 and isinstance(value, torch.Tensor)):
        return node
    # The twin may give a wider type than that of the tensor that was changed.
    narrow = {"args": (Input(0), value.dtype), "kwargs": {}, "reason": reason}
    return Node("aten.to.dtype", (node,), narrow, node.dtype, node.shape)


def _template(value: Any, places: Mapping[Any, Any]) -> Any:
    """Arguments as plain data, which can be pickled and keeps nothing of the export alive."""
    if isinstance(value, Node | fx.Node):
        return places[value]
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_template(x, places) for x in value)
    if isinstance(value, dict):
        return {key: _template(item, places) for key, item in value.items()}
    if isinstance(value, torch.Generator):
        raise CaptureError("the model draws from a generator of its own: use torch's default one")
    if isinstance(value, fx.GraphModule):
        return _routine(value)
    return Operator(_name_of(value)) if isinstance(value, OperatorBase) else value


def _routine(module: fx.GraphModule) -> Routine:
    places: dict[fx.Node, Any] = {}
    calls, count = [], itertools.count()
    for node in module.graph.nodes:
        if node.op == "get_attr":
            places[node] = _template(operator.attrgetter(node.target)(module), {})
        elif node.op != "output":
            places[node] = Input(next(count))
        if node.op == "call_function":
            args, kwargs = _template((node.args, node.kwargs), places)
            calls.append((_name_of(node.target), args, kwargs))
    return Routine(tuple(calls), _template(module.graph.output_node().args[0], places))


def _require_known_memory(call: Call) -> None:
    """At a call the source is contiguous, and has memory of its own with nothing around it."""
    origin = call.origin
    args, kwargs = fx.map_arg((origin.args, origin.kwargs), lambda node: node.meta["val"])
    (source, *_, shape, strides, offset), _ = _by_schema(Call(origin, args, kwargs))
    if not source.is_contiguous():
        raise CaptureError("as_strided reads a tensor that is not contiguous: make it so")
    if statically_known_true(source.untyped_storage().nbytes() == source.numel() * source.itemsize):
        return
    is_shifted = offset is not None and not statically_known_true(source.storage_offset() == 0)
    last = sum(((n - 1) * step for n, step in zip(shape, strides, strict=True)), offset or 0)
    if is_shifted or guard_or_false(last >= source.numel()):
        raise CaptureError(
            "as_strided reads a part of a tensor, and the memory around it: give it the whole one"
        )


def _name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        namespace = "aten" if target.namespace == STAND_INS else target.namespace
        return f"{namespace}.{target.__name__}"
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.__name__}"
    return f"{target.__module__.lstrip('_')}.{target.__name__}"
