"""A card of facts for each node, before fusion and after."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from fusion_backend.calling.results import Output
from fusion_backend.graph import Dim, Graph, Node, dtypes
from fusion_backend.graph.graph import parts_of, with_replaced
from fusion_backend.graph.inline import unfused
from fusion_backend.ops import LAYERS
from fusion_backend.report import Declined, Profile, Report, TimedStep

Role: TypeAlias = Literal["input", "output", "view", "op", "fused", "torch"]

_CONVERSIONS = frozenset({"amp_cast", "quantize", "dequantize", "round_rows"})


@dataclass(eq=False)
class Card:
    name: str
    op: str
    role: Role
    precision: str
    shape: str
    sized: str  # the shape in short: as in the timed call, or with ? for a derived size
    sources: list["Card"]
    module_path: str = ""
    post_ops: tuple[str, ...] = ()
    attrs: Mapping[str, str] = field(default_factory=dict)
    weights: Mapping[str, str] = field(default_factory=dict)  # each one's type, by name
    pattern: str = ""
    became: "Card | None" = None  # of a node before fusion
    why_torch: str = ""
    declined: Sequence[Declined] = ()
    steps: Sequence[TimedStep] = ()

    @property
    def family(self) -> str:
        """The fused op that this is, or is part of."""
        whole = self.became or self
        return whole.op if whole.pattern else ""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def signature(self) -> Hashable:
        """Equal for nodes that one box may stand for."""
        return self.op, self.role, self.precision, self.shape, self.post_ops, self.family


def describe(
    graph: Graph,
    outputs: Mapping[str, Output],
    report: Report,
    profile: Profile | None = None,
    sizes: Mapping[str, int] | None = None,
) -> tuple[list[Card], list[Card]]:
    """The cards before fusion and after, each after its sources."""
    before = _cards(unfused(graph), outputs, sizes or {})
    after = _cards(graph, outputs, sizes or {})

    declined: dict[str, list[Declined]] = defaultdict(list)
    for refusal in report.declined:
        declined[refusal.node].append(refusal)
    steps: dict[str, list[TimedStep]] = defaultdict(list)
    for step in profile.steps if profile else ():
        steps[step.node].append(step)
    in_torch = {entry.node: entry.reason for entry in report.torch_ops}

    became: dict[str, Card] = {}
    for node, card in after.items():
        if isinstance(node, Node) and card.role != "input":
            names = [x.name for x in with_replaced(node) if x.name]
            became |= dict.fromkeys(names, card)
            card.declined = [x for name in dict.fromkeys(names) for x in declined[name]]
            card.steps = steps.pop(node.name, ())
            if node.name in in_torch:
                card.role, card.why_torch = "torch", in_torch[node.name]
    for key, card in before.items():
        if card.role in ("input", "output"):
            card.became = after[key]
        else:
            card.became, card.declined = became.get(card.name), declined[card.name]
    return list(before.values()), list(after.values())


def precision(node: Node) -> str:
    """What the node computes in: that of its layers, which its result need not have."""
    parts = parts_of(node)
    if any(x.op == "dequantize_rows" for part in parts for x in (part, *part.inputs)):
        return "int8"
    typed = [x for x in parts if x.op in LAYERS] or [x for x in parts if x.dtype != dtypes.TUPLE]
    return typed[-1].dtype if typed else node.dtype


def _cards(
    graph: Graph, outputs: Mapping[str, Output], sizes: Mapping[str, int]
) -> dict[Node | str, Card]:
    """A card for each node, and by name for each output. What is made of weights alone has none."""

    def shapes(*nodes: Node) -> tuple[str, str]:
        return ", ".join(map(_shape, nodes)), " ".join(_sized(x, sizes) for x in nodes)

    cards: dict[Node | str, Card] = {
        node: Card(node.name, "input", "input", node.dtype, *shapes(node), [])
        for node in graph.inputs
    }

    def sources(nodes: Iterable[Node]) -> list[Card]:
        wholes = (x.inputs[0] if x.op == "getitem" else x for x in nodes)
        return list(dict.fromkeys(cards[x] for x in wholes if x in cards))

    for node in graph.nodes:
        if node.op == "getitem" or _is_weight(node):
            continue
        is_light = node.kind == "view" or node.op in _CONVERSIONS
        weights = [x for part in with_replaced(node) for x in _constants(part) if x.name]
        post_ops = node.attrs.get("post_ops")
        cards[node] = Card(
            node.name,
            node.op,
            "fused" if node.subgraph else "view" if is_light else "op",
            precision(node),
            *shapes(*(node.subgraph.outputs if node.subgraph else [node])),
            sources(node.inputs),
            node.module_path,
            tuple(map(str, post_ops)) if isinstance(post_ops, tuple | list) else (),
            {name: str(value) for name, value in node.attrs.items()},
            {x.name: f"{x.dtype}{_shape(x)}" for x in weights},
            node._fusion.pattern if node._fusion else "",
        )
    for name, output in outputs.items():
        node = graph.outputs[output.index]
        cards[name] = Card(name, "output", "output", node.dtype, *shapes(node), sources([node]))
    return cards


def _is_weight(node: Node) -> bool:
    is_conversion = node.op in ("amp_cast", "dequantize_rows")
    return node.is_constant or (is_conversion and all(map(_is_weight, node.inputs)))


def _constants(node: Node) -> Iterator[Node]:
    for source in filter(_is_weight, node.inputs):
        yield from [source] if source.is_constant else _constants(source)


def _shape(node: Node) -> str:
    return "" if node.dtype in (dtypes.TUPLE, dtypes.SCALAR) else str(list(node.shape))


def _sized(node: Node, sizes: Mapping[str, int]) -> str:
    def text(size: int | Dim) -> str:
        if isinstance(size, int):
            return str(size)
        if sizes.keys() >= set(size.names):
            return str(size.evaluate(sizes))
        return size.text if size.is_name else "?"

    return _shape(node) and f"[{','.join(map(text, node.shape))}]"


def families(cards: Iterable[Card]) -> list[str]:
    """The fused ops, the commonest first."""
    return [name for name, _ in Counter(x.family for x in cards if x.family).most_common()]
