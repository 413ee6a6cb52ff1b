"""Graphs as JSON. A node reads a value of its graph by number, and a constant by name."""

import logging
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from fusion_backend.artifact import values
from fusion_backend.artifact.values import Json, expect, part, typed
from fusion_backend.artifact.weights import WeightWriter, decode_dtype, encode_dtype
from fusion_backend.calling.arguments import Described
from fusion_backend.errors import ArtifactError
from fusion_backend.graph import Fusion, Graph, Node
from fusion_backend.graph.build import placeholder
from fusion_backend.report import Declined
from fusion_backend.subgraph.registry import find_pattern

_MAX_NESTING = 32  # of fused nodes


def encode_graph(graph: Graph, weights: WeightWriter) -> Json:
    places = {node: index for index, node in enumerate((*graph.inputs, *graph.nodes))}

    def references(nodes: Sequence[Node]) -> Json:
        return [weights.key(node) if node.is_constant else places[node] for node in nodes]

    def value(node: Node) -> Json:
        shape = values.encode_shape(node.shape)
        return {"name": node.name, "dtype": encode_dtype(node), "shape": shape}

    nodes = [
        {
            "op": node.op,
            **value(node),
            "module": node.module_path,
            "inputs": references(node.inputs),
            **_encode_meaning(node, weights),
            **({"autocast_off": True} if node._autocast_off else {}),
        }
        for node in graph.nodes
    ]
    inputs = [value(node) for node in graph.inputs]
    return {"inputs": inputs, "nodes": nodes, "outputs": references(graph.outputs)}


def _encode_meaning(node: Node, weights: WeightWriter) -> Json:
    if (fusion := node._fusion) is None:
        if "." in node.op:
            return {"attrs": _operators(node.op).encode_attrs(node)}
        return {"attrs": {name: values.encode(x) for name, x in node.attrs.items()}}
    return {
        # A pattern may note anything here, and nothing runs by it.
        "attrs": {
            str(name): values.encode(x, lambda x: repr(Described.of(x)))
            for name, x in node.attrs.items()
        },
        "fusion": {
            "pattern": fusion.pattern,
            "subgraph": encode_graph(fusion.subgraph, weights),
            "body": None if fusion.body is fusion.subgraph else encode_graph(fusion.body, weights),
            "kernel": fusion.kernel is not None,
        },
    }


def _operators(op: str) -> ModuleType:
    try:
        from fusion_backend.artifact import operators  # a model with no torch op needs no torch
    except ImportError as error:
        raise ArtifactError(
            f"its operator {op!r} runs in torch, which is absent: {error}"
        ) from None
    return operators


class GraphReader:
    def __init__(self, constants: Mapping[str, Node]) -> None:
        self._constants = constants
        self.declined: list[Declined] = []  # fused nodes that cannot run as they were saved

    def read(self, entry: Json, depth: int = 0) -> Graph:
        expect(depth <= _MAX_NESTING, f"its fused nodes nest more than {_MAX_NESTING} deep")
        inputs = [
            placeholder(part(x, "name", str), decode_dtype(x), values.decode_shape(x))
            for x in part(entry, "inputs", list)
        ]
        known = list(inputs)
        for node in part(entry, "nodes", list):
            name = part(node, "name", str)
            try:
                known.append(self._node(node, name, known, depth))
            except ArtifactError as error:
                raise ArtifactError(f"node {name!r}: {error}") from None
        return Graph(inputs, self._referred(part(entry, "outputs", list), known))

    def _referred(self, references: Sequence[Json], known: Sequence[Node]) -> tuple[Node, ...]:
        for x in references:
            exists = x in self._constants if type(x) is str else x in range(len(known))
            expect(exists, f"it reads {x!r}, which is neither a constant nor an earlier value")
        return tuple([self._constants[x] if type(x) is str else known[x] for x in references])

    def _node(self, entry: Json, name: str, known: Sequence[Node], depth: int) -> Node:
        op, given = part(entry, "op", str), part(entry, "attrs", dict)
        expect(op not in ("input", "constant"), f"{op!r} is not an op")
        inputs = self._referred(part(entry, "inputs", list), known)
        fusion = self._fusion(entry["fusion"], name, op, depth) if "fusion" in entry else None
        attrs: dict[str, Any]
        if "." in op and fusion is None:
            attrs = _operators(op).decode_attrs(op, given, len(inputs))
        else:
            attrs = {key: values.decode(x) for key, x in given.items()}
        dtype, shape = decode_dtype(entry), values.decode_shape(entry)
        module, is_off = part(entry, "module", str), entry.get("autocast_off") is True
        return Node(op, inputs, attrs, dtype, shape, name, module, fusion, _autocast_off=is_off)

    def _fusion(self, entry: Json, name: str, op: str, depth: int) -> Fusion:
        pattern = part(entry, "pattern", str)
        subgraph = self.read(part(entry, "subgraph", dict), depth + 1)
        has_kernel, body = part(entry, "kernel", bool), entry.get("body")
        installed = find_pattern(pattern)
        if installed is None and (has_kernel or body is not None):
            return self._without(name, pattern, subgraph, "the pattern is not installed")
        if installed is None or not has_kernel:
            made = subgraph if body is None else self.read(typed(body, dict, "a body"), depth + 1)
            return Fusion(pattern, subgraph, made, None)
        # Code is never in the file. The pattern that is installed here makes its kernel again.
        try:
            fused = installed.create_node(subgraph)
        except Exception as error:  # it declines, or is broken: neither is the file's fault
            return self._without(name, pattern, subgraph, f"the installed one raises {error!r}")
        if fused.op != op:
            return self._without(name, pattern, subgraph, f"the installed one makes {fused.op}")
        return Fusion(pattern, subgraph, fused.body or subgraph, fused.kernel)

    def _without(self, name: str, pattern: str, subgraph: Graph, why: str) -> Fusion:
        if all(entry.pattern != pattern for entry in self.declined):
            logger = logging.getLogger("fusion_backend")
            logger.warning("nodes of the pattern %r run their subgraphs: %s", pattern, why)
        self.declined.append(Declined(name, pattern, f"it runs its subgraph: {why}"))
        return Fusion(pattern, subgraph, subgraph, None)
