"""Running nodes in torch: the ops of the table, and those that only torch has."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_backend.calling.tensors import to_array
from fusion_backend.fallback.arrays import to_tensor, torch_dtype
from fusion_backend.fallback.meanings import BY_ATTRS, BY_TYPE
from fusion_backend.graph import Array, Dim, Graph, Node, dims, dtypes
from fusion_backend.ops import ACCUMULATORS

AS_STRIDED = {f"aten.as_strided{form}.default" for form in ("", "_copy", "_scatter")}
# These read their input's memory as it lies. So may a custom operator, and a branch.
_READ_MEMORY = AS_STRIDED | {
    *("aten.view.default", "aten._unsafe_view.default", "aten.view_as.default"),
    *("aten.view.dtype", "aten.view_as_complex.default"),
}
# The ops whose inputs' values, and not their sizes, say how many elements they allocate.
_ELEMENTS: dict[str, Callable[..., Any]] = {
    "aten.bincount.default": lambda ids, *_, **__: int(ids.max()) + 1,
    "aten.one_hot.default": lambda ids, *_, **__: ids.numel() * (int(ids.max()) + 1),
    "aten.repeat_interleave.Tensor": lambda counts, **_: counts.double().sum(),
    "aten.repeat_interleave.self_Tensor": lambda x, counts, *_, **__: (
        x.numel() * counts.double().mean()
    ),
}


@dataclass(frozen=True)
class Input:
    """Where one of its inputs stands in the `args` and `kwargs` of a torch op's node."""

    index: int


@dataclass(frozen=True)
class Operator:
    """An operator that is the argument of another."""

    name: str


@dataclass(frozen=True, repr=False)
class Routine:
    """A branch or a loop's body. Its values are its inputs, and then the result of each call."""

    calls: tuple[tuple[str, Any, Any], ...]  # an operator, its args and its kwargs
    result: Any

    def __call__(self, *inputs: Any) -> Any:
        values = list(inputs)
        for name, args, kwargs in self.calls:
            values.append(find_torch_op(name)(*_fill(args, values), **_fill(kwargs, values)))
        return _fill(self.result, values)

    def __repr__(self) -> str:
        return f"<{', '.join(name for name, _, _ in self.calls)}>"


def evaluate(node: Node, inputs: Sequence[Any], sizes: dict[str, int], safe: bool = False) -> Any:
    """The value of `node`. Sizes that depend on data are added to `sizes` as they turn up.

    With `safe`, sums of float32 are kept in float64.
    """
    attrs = dims.evaluate(node.attrs, sizes)
    if node.subgraph:
        results = run_graph(node.subgraph, inputs, sizes)
        return results if node.dtype == dtypes.TUPLE else results[0]
    if _needs_plain_layout(node):
        inputs = list(map(_laid_out, inputs))
    if "." in node.op:
        function = find_torch_op(node.op)
        value = function(*_fill(attrs["args"], inputs), **_fill(attrs["kwargs"], inputs))
    elif node.op in BY_TYPE:
        shape = dims.evaluate(node.shape, sizes)
        value = BY_TYPE[node.op](shape, torch_dtype(node.dtype), *inputs, **attrs)
    elif safe and node.op in ACCUMULATORS and node.dtype == "float32":
        inputs = [x.double() if x.dtype == torch.float32 else x for x in inputs]
        value = BY_ATTRS[node.op](*inputs, **attrs).float()
    elif _mixes_precisions(node):
        # Low precision beside a number or a mask in float32, which must not be rounded.
        wide = [x.float() if x.is_floating_point() else x for x in inputs]
        value = BY_ATTRS[node.op](*wide, **attrs).to(torch_dtype(node.dtype))
    else:
        value = BY_ATTRS[node.op](*inputs, **attrs)
    for axis, size in enumerate(node.shape):
        if isinstance(size, Dim) and size.is_name and size.text not in sizes:
            sizes[size.text] = value.shape[axis]
    return value


def foresee_bytes(node: Node, inputs: Sequence[Any], sizes: dict[str, int]) -> int:
    """The bytes of a result whose size depends on data, or 0 if its inputs' sizes bound them."""
    if "." not in node.op:
        return 0
    attrs = dims.evaluate(node.attrs, sizes)
    args, kwargs = _fill(attrs["args"], inputs), _fill(attrs["kwargs"], inputs)
    if node.op in _ELEMENTS:
        return int(_ELEMENTS[node.op](*args, **kwargs)) * 8 if args[0].numel() else 0
    if all(source.dtype != dtypes.SCALAR for source in node.inputs):
        return 0
    # Its sizes are numbers that were read from data, so a run with no data gives its shape.
    empty = [x.to("meta") if isinstance(x, Tensor) else x for x in inputs]
    args, kwargs = _fill(attrs["args"], empty), _fill(attrs["kwargs"], empty)
    if "device" in kwargs:
        kwargs["device"] = "meta"
    try:
        result: Tensor = find_torch_op(node.op)(*args, **kwargs)
    except (NotImplementedError, RuntimeError):  # the real run has the last word
        return 0
    return result.nbytes


def _needs_plain_layout(node: Node) -> bool:
    if "max_pool" in node.op:  # torch's kernel for channels last counts pixels in the input's dtype
        return node.inputs[0].dtype in dtypes.INTEGERS
    return node.op in _READ_MEMORY or ("." in node.op and not node.op.startswith("aten."))


def _laid_out(value: Any) -> Any:
    """The tensor, contiguous and with no offset. Capture drops the calls that made it so."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    is_ready = value.is_contiguous() and not value.storage_offset()
    return value if is_ready else value.clone(memory_format=torch.contiguous_format)


def _mixes_precisions(node: Node) -> bool:
    types = {x.dtype for x in (node, *node.inputs)}
    return "float32" in types and not types.isdisjoint(dtypes.LOW_FLOATS) and node.op != "getitem"


def run_graph(graph: Graph, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
    values = dict(zip(graph.inputs, inputs, strict=True))

    def value(node: Node) -> Any:
        return to_tensor(node.value, node.dtype) if node.is_constant else values[node]

    for node in graph.nodes:
        values[node] = evaluate(node, [value(source) for source in node.inputs], sizes)
        for source in node.inputs:
            if graph.readers(source)[-1] is node and not graph.is_output(source):
                values.pop(source, None)
    return [value(node) for node in graph.outputs]


def evaluate_constant(node: Node, safe: bool) -> Array | list[Array] | None:
    """The value to fold the node to. None if it fails, or if its result is not a plain tensor."""
    try:
        value = evaluate(node, [to_tensor(c.value, c.dtype) for c in node.inputs], {}, safe)
        return to_array(value) if isinstance(value, Tensor) else [*map(to_array, value)]
    except Exception:
        return None


@functools.cache
def find_torch_op(name: str) -> Any:
    """An operator such as `aten.sort.default`, or a function on numbers such as `operator.add`."""
    space, *path = name.split(".")
    is_python = space in ("operator", "math", "torch")
    root = importlib.import_module(space) if is_python else getattr(torch.ops, space)
    return functools.reduce(getattr, path, root)


def _fill(template: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(template, Input):
        return inputs[template.index]
    if isinstance(template, Operator):
        return find_torch_op(template.name)
    if isinstance(template, list | tuple):
        return type(template)([_fill(item, inputs) for item in template])
    if isinstance(template, dict):
        return {key: _fill(item, inputs) for key, item in template.items()}
    return template
