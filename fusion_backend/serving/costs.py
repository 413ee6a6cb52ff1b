"""What a call will cost, judged from the graph's shapes before anything runs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusion_backend.graph import Graph, Node, Shape, dtypes
from fusion_backend.graph.inline import with_bodies
from fusion_backend.ops import LAYERS
from fusion_backend.ops.dims import evaluate, names_in

LEAST_CALL_WORK = 32 << 20
# The memory that an answer takes while it is put together, as a multiple of its tensors' bytes.
AS_BYTES, AS_JSON = 4, 8

_Type: TypeAlias = tuple[Shape, int]  # of a tensor: its shape, and the bytes of an element


class Cost(NamedTuple):
    work: int  # to which the time is roughly proportional: bytes computed, or tokens
    peak_bytes: int = 0  # of the tensors that are alive together
    answer_bytes: int = 0


class Costs:
    """Every node is taken to write its result to memory, so the peak errs on the high side."""

    def __init__(self, graph: Graph, answer: Sequence[Node]) -> None:
        graph = with_bodies(graph)
        self._computed = _count([node for node in graph.nodes if node.kind != "view"])
        self._answer = _count(answer)
        self._moments = _live_sets(graph)
        self._names = {
            each: names_in(each[0]) for each in _count([*graph.inputs, *graph.nodes, *answer])
        }
        # A call reads every layer's weight once, which it should do for enough rows to pay.
        weights = (node.inputs[1].shape for node in graph.nodes if node.op in LAYERS)
        weight_bytes = 4 * sum(math.prod(shape) for shape in weights if not names_in(shape))
        self.call_work: int = max(LEAST_CALL_WORK, 2 * weight_bytes)

    def at(self, sizes: Mapping[str, int]) -> Cost:
        """A tensor whose size depends on data counts once `sizes` has that size."""
        nbytes = {
            each: int(math.prod(evaluate(each[0], sizes))) * each[1] if names <= sizes.keys() else 0
            for each, names in self._names.items()
        }

        def total(counts: Mapping[_Type, int]) -> int:
            return sum([nbytes[each] * count for each, count in counts.items()])

        return Cost(total(self._computed), max(map(total, self._moments)), total(self._answer))


def _count(nodes: Sequence[Node]) -> Counter[_Type]:
    tensors = (node for node in nodes if node.dtype not in (dtypes.TUPLE, dtypes.SCALAR))
    return Counter((node.shape, _width(node.dtype)) for node in tensors)


def _width(dtype: str) -> int:
    return dtypes.storage(dtype).itemsize if dtype in dtypes.PLAIN else 8


def _live_sets(graph: Graph) -> list[dict[_Type, int]]:
    """The tensors of a free size that are alive at each node, with no set twice."""

    def growing(nodes: Sequence[Node]) -> Counter[_Type]:
        return _count([node for node in nodes if names_in(node.shape)])

    live = growing(graph.inputs)
    moments = {frozenset(live.items())}
    for node in graph.nodes:
        live += growing([node])
        moments.add(frozenset(live.items()))
        last_read = [x for x in set(node.inputs) if graph.readers(x)[-1] is node]
        live -= growing([x for x in last_read if x.op != "input" and not graph.is_output(x)])
    return [dict(moment) for moment in moments]
