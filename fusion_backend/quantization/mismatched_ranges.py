"""Values that must not be concatenated, pooled or added in int8, as one scale cannot serve them.

The inputs of an int8 concat share one scale, so a branch with a narrow range beside a wide one gets
few quantization levels. With the concat in float32, its result is quantized for the layers alone,
and smoothing gives each channel its own factor.
"""

from collections.abc import Callable, Iterable, Mapping

from fusion_backend.graph import Node
from fusion_backend.quantization.params import QuantParams
from fusion_backend.quantization.region import Int8Region
from fusion_backend.quantization.statistics import Statistics

_MAX_NOISE = 8  # times the variance that a layer's best parameters would add; ResNet-50 reaches 5
_MAX_RANGE = 4  # times the narrowest branch's, where no weights show what each branch is worth


def mismatched_values(
    region: Int8Region,
    observed: Mapping[Node, Statistics],
    params_of: Mapping[Node, QuantParams],
    sources: Iterable[Node],
    excess_noise: Callable[[Node, QuantParams | None], float],
) -> set[Node]:
    """`sources` are the values that layers read.

    `excess_noise(source, params)` is the noise in those layers, as a multiple of the least that any
    parameters give. None stands for a single scale over the source's own range.
    """
    groups = {value: group for group in region.groups() for value in group}
    mismatched = set[Node]()
    for source in sources:
        group = groups[source]
        if len(group) > 1 and excess_noise(source, params_of[source]) > _MAX_NOISE:
            mismatched.update(x for node in group if node in region.movers for x in node.inputs)
        earlier = _rounded_before(region, source).difference(group)
        if earlier and excess_noise(source, None) > _MAX_NOISE:
            mismatched |= earlier
    for join in region.boundary_concats:
        spans = [float(observed[x].high.max() - observed[x].low.min()) for x in join.inputs]
        if max(spans) > _MAX_RANGE * min(spans):
            mismatched.update(join.inputs)
    return mismatched


def _rounded_before(region: Int8Region, value: Node) -> set[Node]:
    """The values whose bytes reach `value` with no layer between, channel for channel."""
    seen, pending = set[Node](), [value]
    while pending:
        node = pending.pop()
        for x in node.inputs:
            if x not in seen and region.passes_on_bytes(node, x):
                seen.add(x)
                pending.append(x)
    return seen
