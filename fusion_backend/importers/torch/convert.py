"""From an ExportedProgram to our graph."""

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec

from fusion_backend._util.decline import Decline
from fusion_backend._util.torch_internals import tree_leaves
from fusion_backend.calling.shapes import Limits, TensorSpec
from fusion_backend.errors import CaptureError
from fusion_backend.fallback.interpreter import Input
from fusion_backend.graph import Array, Dim, Graph, Node, Shape, Size, dims, dtypes, weights
from fusion_backend.graph.build import apply, constant, placeholder
from fusion_backend.graph.recipes import clipped_rows
from fusion_backend.graph.weights import Weight
from fusion_backend.importers.torch import frames, mutation
from fusion_backend.importers.torch.aten.layers import training_error
from fusion_backend.importers.torch.operators import Call, keep_in_torch, nodes_in, translate
from fusion_backend.importers.torch.sizes import SYMBOLIC, Sizes
from fusion_backend.importers.torch.snapshot import Snapshot
from fusion_backend.ops import COUNTERS, OPS

_NO_EFFECT = {
    "aten._assert_tensor_metadata.default",
    "aten.sym_constrain_range.default",
    "aten.sym_constrain_range_for_size.default",
}
_WINDOWED = {"conv", "conv_transpose", "max_pool", "avg_pool"}

# What an output updates: whether it is an argument, and its name, which a buffer may have too.
_Target: TypeAlias = tuple[bool, str]


@dataclass(frozen=True)
class Converted:
    graph: Graph  # its outputs: the program's, then new values of inputs, then mere effects
    limits: Limits
    updates: dict[int, int]
    state: tuple[Array, ...]
    squeezed: tuple[Dim, ...]  # free sizes whose axis a `squeeze` would remove if they were 1
    probes: tuple[Node, ...]
    weights: dict[str, Weight]


def convert(
    program: ExportedProgram,
    names: Sequence[str],
    snapshot: Snapshot,
    *,
    prefix: str = "",
    probes: int = 0,
) -> Converted:
    """`names` are for the tensor inputs. `prefix` is cut from the paths of modules and weights.

    The program's last `probes` outputs are there to be looked at, and stay out of the graph.
    """
    return _Converter(mutation.functionalised(program), names, snapshot, prefix).run(probes)


class _Converter:
    def __init__(
        self, program: ExportedProgram, names: Sequence[str], snapshot: Snapshot, prefix: str
    ) -> None:
        self._program, self._snapshot, self._prefix = program, snapshot, prefix
        self._values: dict[fx.Node, Any] = {}
        self._origins: dict[Node, dict[str, Any]] = {}
        self._effects: list[Node] = []
        self._mask_sizes: dict[Size, Size] = {}  # for each count of a mask
        self._asserted: list[Dim] = []
        self._squeezed: list[Dim] = []

        holders = [node for node in program.graph.nodes if node.op == "placeholder"]
        self._holders = list(zip(holders, program.graph_signature.input_specs, strict=True))
        given = [node for node, spec in self._holders if spec.kind is InputKind.USER_INPUT]
        tensors = [node for node in given if isinstance(node.meta.get("val"), torch.Tensor)]
        self._sizes = Sizes(program, [node.meta["val"] for node in tensors])
        self._inputs: dict[_Target, Node] = {}
        for node, name in zip(tensors, names, strict=True):
            self._values[node] = placeholder(name, *self._sizes.type_of(node.meta["val"]))
            self._inputs[True, node.name] = self._values[node]
        self._specs = tuple(TensorSpec(x.name, x.dtype, x.shape) for x in self._inputs.values())

    def run(self, probes: int) -> Converted:
        signature = self._program.graph_signature
        state = self._bind_weights(set(map(_target, signature.output_specs)))
        for node in self._program.graph.nodes:
            if node.op == "call_function":
                try:
                    self._values[node] = self._convert(node)
                except CaptureError as error:
                    raise CaptureError(f"{error}{_where(node)}") from None
                self._record_origin(self._values[node], node)
            elif node.op == "get_attr":
                self._values[node] = operator.attrgetter(str(node.target))(
                    self._program.graph_module
                )

        outputs, changed = [], {}
        returned = self._read(self._program.graph.output_node().args[0])
        for value, spec in zip(returned, signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                outputs += [] if value is None or isinstance(value, str) else [_as_tensor(value)]
            elif spec.kind is not OutputKind.TOKEN:
                changed[list(self._inputs).index(_target(spec))] = value
        outputs, probed = outputs[: len(outputs) - probes], outputs[len(outputs) - probes :]
        updates = {index: len(outputs) + number for number, index in enumerate(changed)}

        graph = Graph(self._inputs.values(), [*outputs, *changed.values(), *self._effects])
        graph = self._with_counters(graph)
        limits = Limits(self._specs, self._sizes.ranges, self._conditions(graph))
        stamped = graph.rewrite(
            lambda node, inputs: node.replace(inputs=inputs, **self._origins.get(node, {}))
        )
        squeezed = tuple(dict.fromkeys(self._squeezed))
        named = dict(self._snapshot.weights)
        return Converted(stamped, limits, updates, state, squeezed, tuple(probed), named)

    def _with_counters(self, graph: Graph) -> Graph:
        """A node that gives a size stays in the graph, though that size may be all that is read."""
        counters = (node for node in reversed(self._origins) if node.op in COUNTERS)
        first = {str(x.shape[0]): x for x in counters if dims.is_from_data(x.shape[0])}
        while True:
            unknown, missing = dict(first), []
            for node in graph.nodes:
                if node.op in COUNTERS:
                    unknown.pop(str(node.shape[0]), None)
                used = dims.names_in((node.shape, node.attrs)) if unknown else set()
                missing += [unknown.pop(name) for name in sorted(used & unknown.keys())]
            if not (missing := [node for node in missing if node not in graph.outputs]):
                return graph
            graph = Graph(graph.inputs, [*graph.outputs, *missing])

    def _bind_weights(self, changed: set[_Target]) -> tuple[Array, ...]:
        """Weights become constants. One that the model changes becomes an input: its state."""
        tensors = {**self._program.constants, **self._program.state_dict}
        state = []
        for node, spec in self._holders:
            if spec.kind is InputKind.USER_INPUT:
                if isinstance(node.meta.get("val"), SYMBOLIC):
                    raise CaptureError(f"the argument {node.name!r} is a free number: use a tensor")
                self._values.setdefault(node, getattr(spec.arg, "value", None))
            elif spec.kind is InputKind.TOKEN:
                self._values[node] = constant([], "float32")
            elif not isinstance(tensor := tensors[str(spec.target)], torch.Tensor):
                self._values[node] = tensor
            else:
                weight = self._snapshot.weight(tensor, str(spec.target).removeprefix(self._prefix))
                if (target := (False, str(spec.target))) in changed:
                    state.append(weight.value)
                    weight = placeholder(weight.name, weight.dtype, weight.shape)
                    self._inputs[target] = weight
                self._values[node] = weight
        return tuple(state)

    def _conditions(self, graph: Graph) -> tuple[Dim, ...]:
        # Export never asks whether an image is as large as the window that moves over it.
        windows = (node for node in graph.nodes if node.op in _WINDOWED)
        fits = [dims.call(">=", size, 1) for node in windows for size in node.shape[2:]]
        # A node that no output needs may still have lent its shape to one.
        ones = [condition for node in self._origins for condition in _assumed_ones(node)]
        free = (x for x in (*fits, *ones) if isinstance(x, Dim))
        known = (x for x in free if set(x.names) <= self._sizes.ranges.keys())
        return tuple(dict.fromkeys((*self._sizes.conditions(), *self._asserted, *known)))

    def _read(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self._values[argument]
        if isinstance(argument, list | tuple):
            items = [self._read(item) for item in argument]
            return items if isinstance(argument, list) else tuple(items)
        if isinstance(argument, dict):
            return {key: self._read(item) for key, item in argument.items()}
        return argument

    def _convert(self, node: fx.Node) -> Any:
        value, target = node.meta.get("val"), node.target
        if isinstance(value, (*SYMBOLIC, int, float)) and self._sizes.is_known(value):
            return self._sizes.number(value)
        args = self._read(node.args)
        if str(target) == "aten.sym_size.int" and self._sizes.number(value) in self._mask_sizes:
            return self._sizes.number(value)
        if target is operator.getitem:
            if isinstance(args[0], Node):
                return self._sizes.type_of(value).emit("getitem", args[0], index=args[1])
            return args[0][args[1]]
        if str(target) in _NO_EFFECT:
            return None
        if str(target) == "aten._assert_scalar.default" and not isinstance(args[0], Node):
            self._asserted += [args[0]] if isinstance(args[0], Dim) else []
            return None
        if str(target) == "aten._assert_scalar.default":
            condition: Any = node.args[0]
            if self._sizes.is_true_of_any_mask(condition.meta["val"], self._mask_sizes):
                return None
        if target is mutation.RENORM:
            return self._clip_rows(mutation.renormed_table(node), *args[2:])

        if str(target) == "aten._native_batch_norm_legit_functional.default":
            raise training_error("a batch norm of the model")

        call = Call(node, args, self._read(node.kwargs))
        if str(call.target).startswith(("aten.squeeze.", "aten.squeeze_copy.")):
            self._note_squeeze(self._sizes.type_of(value).shape, *args)
        try:
            return translate(call, self._sizes)
        except (Decline, OverflowError) as reason:
            kept = keep_in_torch(call, self._sizes, str(reason))
        if call.has_effect and not node.users:
            self._effects.append(kept)
        return kept

    def _note_squeeze(self, result: Shape, x: Node, axes: Any = None) -> None:
        axes = range(len(x.shape)) if axes is None else tree_leaves(axes)
        for size in dims.dims_in([x.shape[axis] for axis in axes if x.shape]):
            if result.count(size) < x.shape.count(size):  # it is 1 in the example
                self._asserted.append(dims.equal(size, 1))
            else:
                self._squeezed.append(size)

    def _clip_rows(self, table: fx.Node, max_norm: float, order: float) -> None:
        weight = self._values[table]
        if not weight.is_constant:
            raise CaptureError("an embedding with max_norm changes a table that is an input")
        clip = functools.partial(clipped_rows, max_norm=max_norm, order=order)
        self._values[table] = weights.without_sources(
            weights.computed(clip, weight, dtype=weight.dtype)
        )

    def _record_origin(self, value: Any, origin: fx.Node) -> None:
        """Give the nodes that `origin` became the module and the autocast mode that it ran in."""
        path, _ = next(reversed(origin.meta.get("nn_module_stack", {}).values()), ("", None))
        path = f"{path}.".removeprefix(self._prefix).removesuffix(".")
        stamp = {"module_path": path, "_autocast_off": mutation.is_autocast_off(origin)}
        pending = nodes_in(value)
        while pending:
            if (node := pending.pop()) not in self._origins:
                self._origins[node] = stamp
                if node.op == "nonzero":
                    self._mask_sizes[node.shape[0]] = dims.product(node.inputs[0].shape)
                elif node.op == "repeat_indices":  # whose count has no limit
                    self._mask_sizes[node.shape[0]] = node.shape[0]
                pending += node.inputs


def _assumed_ones(node: Node) -> list[Any]:
    """The conditions under which a 1 in the node's shape is what its op gives.

    Where a size such as `(d0 + 1) // 3` is 1 in the example, export writes 1 for it in later
    shapes, and may leave no guard that says so.
    """
    shapes = [x.shape for x in node.inputs]
    is_suspect = 1 in node.shape or dims.names_in(shapes) - dims.names_in(node.shape)
    is_derived = not all(size.is_name for size in dims.dims_in(shapes))
    if not (node.op in OPS and node.shape and is_suspect and is_derived):
        return []
    if node.op == "reshape":
        return [dims.equal(dims.product(shapes[0]), dims.product(node.shape))]
    pairs = zip(OPS[node.op].shape(node.shape, *shapes, **node.attrs), node.shape, strict=True)
    return [dims.equal(size, 1) for size, claimed in pairs if claimed == 1]


def _where(node: fx.Node) -> str:
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    place = frames.innermost_place((file, int(line)) for file, line in lines)
    return place and f". It is called{place}"


def _target(spec: OutputSpec) -> _Target:
    return spec.kind is OutputKind.USER_INPUT_MUTATION, str(spec.target)


def _as_tensor(value: Any) -> Node:
    """An output may be a number. The caller's side turns it back into one."""
    if isinstance(value, Node) and value.dtype != dtypes.SCALAR:
        return value
    if isinstance(value, Node):
        attrs = {"args": (Input(0),), "kwargs": {}, "reason": "it is a number that depends on data"}
        return Node("torch.as_tensor", (value,), attrs, dtypes.SCALAR, ())
    sample = value.evaluate(dict.fromkeys(value.names, 2**20)) if isinstance(value, Dim) else value
    dtype = {bool: "bool", int: "int64"}.get(type(sample), "float64")
    return apply("full", dtype=dtype, shape=(), value=value)
