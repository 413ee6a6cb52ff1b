"""From a symbol's nodes to ours, one operator at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fusion_backend._util.decline import Decline, require
from fusion_backend.errors import suggest
from fusion_backend.graph import Dim, Graph, Node, dims
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators import OPERATORS, Csr, Value
from fusion_backend.importers.mxnet.symbol_file import Entry, SymbolFile, SymbolNode

_MAX_SIZE_TEXT = 2000  # a symbol could double the length of a size's expression at each node
_RNN_OUTPUTS = ("output", "state_output", "statecell_output")
_WAYS_OUT = {
    r".*quantiz.*|_sg_(mkldnn|onednn).*": "MXNet has already fused or quantized this graph. Load "
    "the float32 model that it was made from, and fuse or quantize that here",
    r"Custom": "its code is in Python, and not in the file",
    r"_(random|sample|npi_(uniform|normal))\w*|_shuffle": "it draws random numbers",
}


class Subgraph:
    """The part of a symbol that inference needs for some outputs."""

    def __init__(self, symbol: SymbolFile, output_names: Sequence[str] | None) -> None:
        self._symbol = symbol
        heads = symbol.heads if output_names is None else map(self._find_output, output_names)
        self.outputs: dict[str, Entry] = {}
        for position, head in enumerate(heads):
            name = self._output_name(head)
            self.outputs[f"{name}_{position}" if name in self.outputs else name] = head
        require(self.outputs, "output_names keeps no output")

        needed = {head.node for head in self.outputs.values()}
        for index in reversed(symbol.order):
            if index in needed:
                needed.update(entry.node for entry in _read_by(symbol.nodes[index]))
        self._nodes = {index: symbol.nodes[index] for index in symbol.order if index in needed}
        self.variables = {node.name: node for node in self._nodes.values() if node.is_variable}
        self._refuse_unknown_operators()

    def _output_name(self, entry: Entry) -> str:
        """As `list_outputs` gives it."""
        node = self._symbol.nodes[entry.node]
        if node.is_variable:
            return node.name
        if node.op == "RNN" and entry.output < len(_RNN_OUTPUTS):
            return f"{node.name}_{_RNN_OUTPUTS[entry.output]}"
        is_numbered = entry.output or node.op in ("SliceChannel", "split")
        return f"{node.name}_output{entry.output if is_numbered else ''}"

    def _find_output(self, name: str) -> Entry:
        """Any node's output may be asked for, as through `get_internals`."""
        nodes = self._symbol.nodes
        entries = [*(x for node in nodes for x in node.inputs), *self._symbol.heads]
        known = {self._output_name(x): x for x in entries if not nodes[x.node].is_variable}
        if name not in known:
            raise Decline(f"it has no output {name!r}. {suggest(name, known)}")
        return known[name]

    def _refuse_unknown_operators(self) -> None:
        unknown = defaultdict(list)
        for node in self._nodes.values():
            if not node.is_variable and node.op not in OPERATORS:
                unknown[node.op].append(node.name)
        lines = []
        for op, names in unknown.items():
            why = "".join(f": {text}" for ops, text in _WAYS_OUT.items() if re.fullmatch(ops, op))
            lines.append(f"\n  {op}, in {some_of(names)}{why}")
        require(
            not unknown,
            f"it has operators that we lack:{''.join(lines)}\nName outputs that come before these "
            "nodes in output_names (--output-name), and compute the rest yourself",
        )

    def convert(self, variables: Mapping[str, Value], guards: Guards) -> Graph:
        """Each of our nodes has the name of its MXNet node as its module's path."""
        values: dict[int, Sequence[Value]] = {}
        paths: dict[Node, str] = {}

        def value_of(entry: Entry) -> Value:
            name, results = self._nodes[entry.node].name, values[entry.node]
            require(entry.output < len(results), f"we compute no output {entry.output} of {name!r}")
            return results[entry.output]

        for index, node in self._nodes.items():
            if node.is_variable:
                values[index] = [variables[node.name]]
                continue
            guards.node = node.name
            try:
                results = OPERATORS[node.op](guards, [*map(value_of, _read_by(node))], node.attrs)
                for new in _new_nodes(results, paths):
                    paths[new] = node.name
                    _require_elements(new, guards)
            except (Decline, ValueError, OverflowError) as error:
                raise Decline(f"node {node.name!r} ({node.op}): {error}") from None
            values[index] = results

        outputs = [x for x in map(value_of, self.outputs.values()) if isinstance(x, Node)]
        require(len(outputs) == len(self.outputs), "a CSR input cannot be an output")
        inputs = [x for value in variables.values() for x in tensors_of(value) if x.op == "input"]
        return Graph(inputs, outputs).rewrite(
            lambda node, sources: node.replace(
                inputs=sources, name=paths[node], module_path=paths[node]
            )
        )


def tensors_of(value: Value) -> Sequence[Node]:
    return [value.ids, value.values, value.offsets] if isinstance(value, Csr) else [value]


def some_of(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _read_by(node: SymbolNode) -> Sequence[Entry]:
    has_label = node.op in OPERATORS and OPERATORS[node.op].has_label
    return () if node.is_variable else node.inputs[:1] if has_label else node.inputs


def _new_nodes(results: Sequence[Node], known: Mapping[Node, str]) -> Iterator[Node]:
    pending = list(results)
    while pending:
        if (node := pending.pop()) not in known:
            yield node
            pending += node.inputs


def _require_elements(node: Node, guards: Guards) -> None:
    """MXNet has no empty tensors, so an image must be large enough for every window."""
    for size in node.shape if node.op != "input" else ():
        if isinstance(size, Dim):
            require(len(size.text) <= _MAX_SIZE_TEXT, "its size is too long an expression")
            if size.evaluate(dict.fromkeys(size.names, 1)) >= 1:
                continue
        what = node.name if node.is_constant else "its result"
        guards.require(dims.at_most(1, size), f"{what} would have the shape {list(node.shape)}")
