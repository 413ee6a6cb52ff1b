"""How far a model in low precision is from its float32 form, on some data.

The error is measured at the outputs, with three exceptions:

- An integer, or anything else that jumps, is judged by the floats that it comes from.
- A probability is judged by its logits, since it may be saturated or tiny.
- A value of a few numbers may be near 0 by chance. It gets more room, and what it comes from is
  judged too.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_backend import config
from fusion_backend.checking.closeness import relative_error
from fusion_backend.checking.comparison import Side, compare_sides, same_random_numbers
from fusion_backend.errors import InputError
from fusion_backend.graph import Array, Graph, Node, dims, dtypes
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.ops import QUANTIZERS
from fusion_backend.quantization.batches import Batch
from fusion_backend.quantization.calibration import values_of
from fusion_backend.report import Deviation
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.groups import opened
from fusion_backend.symbol import Symbol

# Models that score well come to 1.4% in bfloat16, and to 10% in int8.
_LIMITS = {"bfloat16": 0.05, "float16": 0.05, "int8": 0.15}
_JUDGED_BY_INPUT = ("sigmoid", "softmax", "cast", "round", "floor", "ceil", "aten.sign.default")
_FEW = 16  # numbers other than 0; with fewer, the limit grows in proportion
# A number from here up that comes through unchanged is a mask, and would hide the rest.
_MASK_MAGNITUDE = 1e4
_BUDGET = 1 << 25  # the numbers that all nodes compute, on one kind of data
_MAX_HELD = 1 << 28  # the same, for which `compare` may still hold every value
# Nothing has run on a program's example, which may hold bad ids or be fake tensors.
_CANNOT_RUN = (InputError, IndexError, RuntimeError, TypeError)


@dataclass(frozen=True)
class _Finding:
    error: float
    limit: float
    data: str
    batch: Batch  # the one on which it is worst


def measure(
    reference: Symbol,
    candidate: Symbol,
    precision: str,
    data: Mapping[str, Sequence[Batch]],
    options: Mapping[str, Any],
) -> Deviation | None:
    """The worst deviation on any of `data`. None if there is no float32 value to compare."""
    options = {**options, "tune": False, "strict": False, "fold_budget_mb": 0}
    options["safe_accumulation"] = bool(reference._safe_accumulation)
    findings: list[_Finding] = []
    for name, batches in data.items():
        with contextlib.suppress(*_CANNOT_RUN):
            sample = _within_budget(reference, batches)
            findings += _findings(reference, candidate, _LIMITS[precision], name, sample, options)
    if not findings:
        return None
    worst = max(findings, key=lambda x: x.error / x.limit)
    is_large, layer = worst.error > worst.limit, None
    if is_large and _work(reference._graph, worst.batch) <= _MAX_HELD:
        sides = (Side(x, worst.batch.tensors, options) for x in (reference, candidate))
        node = compare_sides(*sides).worst
        layer = node.module_path or node.node
    return Deviation(precision, worst.error, worst.data, is_large, layer)


def _within_budget(symbol: Symbol, batches: Sequence[Batch]) -> list[Batch]:
    """The first batches. Of one that is too large, the first rows, if they are independent."""
    taken, left = list[Batch](), _BUDGET
    for batch in batches:
        work = _work(symbol._graph, batch)
        if work > left and taken:
            break
        if work > left and why_rows_interact(symbol._graph) is None:
            rows = math.ceil(len(batch.tensors[0]) * left / work)
            tensors = [x[:rows] for x in batch.tensors]
            with contextlib.suppress(InputError):  # the model may need more rows
                batch = Batch(batch.name, tensors, symbol._interface.limits.check(tensors))
        taken.append(batch)
        left -= work
    return taken


def _work(graph: Graph, batch: Batch) -> int:
    return sum(_count(x, batch) or 0 for x in graph.nodes if x.kind != "view")


def _count(node: Node, batch: Batch) -> int | None:
    """The number of its elements, or None if that depends on the data."""
    if not dims.names_in(node.shape) <= batch.sizes.keys():
        return None
    return int(math.prod(dims.evaluate(node.shape, batch.sizes)))


def _findings(
    reference: Symbol,
    candidate: Symbol,
    limit: float,
    name: str,
    batches: Sequence[Batch],
    options: Mapping[str, Any],
) -> Iterator[_Finding]:
    theirs, ours = (opened(x._graph, _body) for x in (reference, candidate))
    if not batches or not (pairs := list(_judged(ours, theirs, batches))):
        return
    actual = _values(candidate, ours, [x for x, _ in pairs], batches, options)
    expected = _values(reference, theirs, [x for _, x in pairs], batches, options)
    for parts in zip(actual, expected, strict=True):
        counted = [_comparable_values(*pair) for pair in zip(*parts, strict=True)]
        got, wanted = map(np.concatenate, zip(*counted, strict=True))
        if wanted.any():
            worst = int(np.argmax([relative_error(*pair) for pair in counted]))
            room = max(_FEW / np.count_nonzero(wanted), 1)
            yield _Finding(relative_error(got, wanted), limit * room, name, batches[worst])


def _body(node: Node) -> Graph | None:
    return node._fusion.body if node._fusion and not node._fusion.kernel else None


def _judged(ours: Graph, theirs: Graph, batches: Sequence[Batch]) -> Iterator[tuple[Node, Node]]:
    """Pairs of values, found by walking back from the outputs of both graphs in step."""
    pending, seen = list(zip(ours.outputs, theirs.outputs, strict=True)), set[Node]()
    while pending:
        low, full = pending.pop()
        if full in seen or not full.inputs:
            continue
        seen.add(full)
        low_origin, origin = _origin(low), _origin(full)
        counts = [_count(full, batch) for batch in batches]
        is_float = full.dtype in dtypes.FLOATS and low.dtype in dtypes.FLOATS
        is_judged = is_float and None not in counts and origin.op not in _JUDGED_BY_INPUT
        if is_judged:
            yield low, full
        if low_origin.op == origin.op and not (is_judged and sum(filter(None, counts)) >= _FEW):
            pending += zip(map(_unrounded, low_origin.inputs), origin.inputs, strict=False)


def _unrounded(node: Node) -> Node:
    while node.op == "amp_cast" or node.op in QUANTIZERS:
        node = node.inputs[0]
    return node


def _origin(node: Node) -> Node:
    """The node that computes the numbers which `node` shows."""
    while (node := _unrounded(node)).kind == "view":
        node = node.inputs[0]
    return node


def _values(
    symbol: Symbol,
    graph: Graph,
    nodes: Sequence[Node],
    batches: Sequence[Batch],
    options: Mapping[str, Any],
) -> list[tuple[Array, ...]]:
    """For each node, its value in each batch."""
    context = Context(config.resolve(options))
    with same_random_numbers():
        results = values_of(graph, symbol._interface, nodes, batches, context)
        return list(zip(*(arrays for _, arrays in results), strict=True))


def _comparable_values(actual: Array, expected: Array) -> tuple[Array, Array]:
    is_mask = (actual == expected) & (abs(expected) >= _MASK_MAGNITUDE)
    counts = np.isfinite(expected) & ~is_mask
    return actual[counts], expected[counts]
