"""`convert_symbol`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusion_backend.amp.conversion import Conversion
from fusion_backend.amp.exemptions import excluded_names, sensitive_nodes
from fusion_backend.amp.lists import low_dtype
from fusion_backend.amp.policy import Policy, Rule, string_list
from fusion_backend.calling.interface import Interface
from fusion_backend.errors import suggest
from fusion_backend.graph import Graph, Node
from fusion_backend.graph.graph import every_node, with_replaced
from fusion_backend.ops import LAYERS
from fusion_backend.report import Declined
from fusion_backend.subgraph.registry import known_ops
from fusion_backend.symbol import Symbol


def convert_symbol(
    sym: Symbol,
    target_dtype: Any,
    *,
    target_dtype_ops: Sequence[str] | None = None,
    fp32_ops: Sequence[str] | None = None,
    conditional_fp32_ops: Sequence[tuple[str, str, Sequence[Any]]] | None = None,
    excluded_sym_names: Sequence[str] | None = None,
    data_names: Sequence[str] | None = None,
    cast_params_offline: bool = False,
    widest_dtype_ops: Sequence[str] | None = None,
) -> Symbol:
    """A new Symbol that computes in float16 or bfloat16 where that is safe.

    A list that is given replaces its default, and may name fused ops too. `excluded_sym_names`
    takes names of nodes, also inside fused ones, and module paths or globs. Inputs that
    `data_names` leaves out count as parameters. With `cast_params_offline`, a parameter that is
    only read in the target dtype is stored in it. Outputs keep their dtypes.
    """
    if not isinstance(sym, Symbol):
        raise TypeError(f"sym must be a Symbol, not {type(sym).__name__}")
    dtype, graph = low_dtype(target_dtype), sym._graph
    given = {
        Rule.LOW: target_dtype_ops,
        Rule.ORIGINAL: fp32_ops,
        Rule.WIDEST: widest_dtype_ops,
        Rule.CONDITIONAL: conditional_fp32_ops,
    }
    known = known_ops(graph)
    policy = Policy(dtype, given, known)
    parameters = _parameter_inputs(sym, data_names)
    excluded = string_list(
        "excluded_sym_names", () if excluded_sym_names is None else excluded_sym_names
    )
    sensitive = sensitive_nodes(graph)
    exempt = excluded_names(graph, excluded) | sensitive.keys()

    results = [node.dtype for node in graph.outputs]
    conversion = Conversion(dtype, policy, exempt)
    converted, interface = conversion.run(graph, graph.inputs, results), sym._interface
    if cast_params_offline:
        inputs, stored = _cast_offline(graph, conversion.wanted, parameters, dtype)
        converted = Conversion(dtype, policy, exempt, stored).run(graph, inputs, results)
        interface = _with_input_dtypes(interface, inputs)
    declined = (*sym._declined, *_sensitive_layers(graph, sensitive, dtype))
    return dataclasses.replace(
        sym,
        _graph=_name_casts(converted),
        _interface=interface,
        _declined=declined,
        _deviation=None,
    )


def _sensitive_layers(graph: Graph, reasons: Mapping[str, str], dtype: str) -> Iterator[Declined]:
    """For the report, which lists them under the dtype that they do not get."""
    for node in graph.nodes:
        inside = with_replaced(node)
        found = [reasons[x.name] for x in inside if x.name in reasons]
        if found and any(x.op in LAYERS and x.dtype == "float32" for x in inside):
            yield Declined(node.name, dtype, found[0])


def _cast_offline(
    graph: Graph, wanted: Mapping[Node, set[str]], parameters: set[Node], dtype: str
) -> tuple[list[Node], list[Node]]:
    """The graph's new inputs and the constants to store low: those only ever read in `dtype`."""
    only_low = {x for x, read in wanted.items() if read == {dtype} and x.dtype != dtype}
    inputs = [x.replace(dtype=dtype) if x in parameters & only_low else x for x in graph.inputs]
    return inputs, [x for x in only_low if x.is_constant]


def _with_input_dtypes(interface: Interface, inputs: Sequence[Node]) -> Interface:
    """An input that has changed its dtype may still be passed in the old one."""
    specs = tuple(
        dataclasses.replace(spec, dtype=x.dtype, also=spec.dtype) if x.dtype != spec.dtype else spec
        for spec, x in zip(interface.limits.inputs, inputs, strict=False)
    )
    limits = dataclasses.replace(interface.limits, inputs=specs)
    return dataclasses.replace(interface, limits=limits)


def _parameter_inputs(sym: Symbol, data_names: Sequence[str] | None) -> set[Node]:
    if data_names is None:
        return set()
    known = [spec.name for spec in sym._interface.limits.inputs]
    for name in string_list("data_names", data_names):
        if name not in known:
            raise ValueError(f"data_names names no input {name!r}. {suggest(name, known)}")
    inputs = enumerate(sym._graph.inputs[: len(known)])
    return {x for i, x in inputs if x.name not in data_names and i not in sym._interface.updates}


def _name_casts(graph: Graph) -> Graph:
    """The new casts get the next free names, first outside the fused nodes and then inside."""
    taken = {node.name for node in (*graph.inputs, *every_node(graph, bodies=False))}
    free = itertools.filterfalse(taken.__contains__, map("amp_cast_{}".format, itertools.count()))

    def name(node: Node, inputs: tuple[Node, ...]) -> Node:
        return node.replace(inputs=inputs, name=node.name or next(free))

    def descend(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if (fusion := node._fusion) is None:
            return None
        subgraph = fusion.subgraph.rewrite(name).rewrite(descend)
        return node.replace(inputs=inputs, _fusion=dataclasses.replace(fusion, subgraph=subgraph))

    return graph.rewrite(name).rewrite(descend)
