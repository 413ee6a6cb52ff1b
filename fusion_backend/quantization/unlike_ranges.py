"""The values whose bytes must not be moved, pooled or added, as one scale would not serve them.

Bytes that pass through a concat share one scale, so a quiet branch beside a loud one gets few of
its steps. With the concat in float32, its result is quantized for the layers alone, and smoothing
gives each channel its own factor.
"""

from collections.abc import Callable, Iterable, Mapping

from fusion_backend.graph import Node
from fusion_backend.quantization.codes import Code
from fusion_backend.quantization.extent import Extent
from fusion_backend.quantization.statistics import Statistics

_MOST_NOISE = 8  # times the variance that a layer's best code would add; ResNet-50 reaches 5
_MOST_RANGE = 4  # times the narrowest branch's, where no weights show what each branch is worth


def uneven_values(
    extent: Extent,
    watched: Mapping[Node, Statistics],
    codes: Mapping[Node, Code],
    sources: Iterable[Node],
    excess_noise: Callable[[Node, Code | None], float],
) -> set[Node]:
    """`sources` are the values that layers read.

    `excess_noise(source, code)` is the noise in those layers over the least that any code gives.
    With None it is of one scale over the source's own range.
    """
    groups = {value: group for group in extent.groups() for value in group}
    uneven = set[Node]()
    for source in sources:
        group = groups[source]
        if len(group) > 1 and excess_noise(source, codes[source]) > _MOST_NOISE:
            uneven.update(x for node in group if node in extent.movers for x in node.inputs)
        earlier = _rounded_before(extent, source).difference(group)
        if earlier and excess_noise(source, None) > _MOST_NOISE:
            uneven |= earlier
    for join in extent.loose_joins:
        spans = [float(watched[x].high.max() - watched[x].low.min()) for x in join.inputs]
        if max(spans) > _MOST_RANGE * min(spans):
            uneven.update(join.inputs)
    return uneven


def _rounded_before(extent: Extent, value: Node) -> set[Node]:
    """The values whose bytes reach `value` with no layer between, channel for channel."""
    seen, pending = set[Node](), [value]
    while pending:
        node = pending.pop()
        for x in node.inputs:
            if x not in seen and extent.passes_on_bytes(node, x):
                seen.add(x)
                pending.append(x)
    return seen
