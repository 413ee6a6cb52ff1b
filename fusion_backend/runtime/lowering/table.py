"""The table of lowerings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph import Node, dtypes
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.units import Unit

Lowering: TypeAlias = Callable[[PlanBuilder, Unit], None]
Check: TypeAlias = Callable[[Node], None]

NO_ONEDNN = "oneDNN is not installed"
_MAX_RANK = 8


@dataclass(frozen=True)
class _Rule:
    lower: Lowering
    check: Check
    needs_onednn: Callable[[Node], bool]


_RULES: dict[str, _Rule] = {}


def float32_only(node: Node) -> None:
    for value in (node, *node.inputs):
        require(value.dtype == "float32", f"we have no {value.dtype} kernel for it")


def any_dtype(node: Node) -> None:
    """For what only moves data."""


def lowers(
    ops: str | Iterable[str],
    check: Check = float32_only,
    *,
    needs_onednn: Callable[[Node], bool] = lambda node: False,
) -> Callable[[Lowering], Lowering]:
    """Register a lowering for the units that these ops lead. `check` declines a node."""

    def register(lowering: Lowering) -> Lowering:
        names = ops.split() if isinstance(ops, str) else ops
        _RULES.update(dict.fromkeys(names, _Rule(lowering, check, needs_onednn)))
        return lowering

    return register


def why_not_native(node: Node, has_onednn: bool) -> str | None:
    if node.op == "getitem" and node.inputs[0].op in _RULES:
        return why_not_native(node.inputs[0], has_onednn)
    try:
        require(node.op in _RULES, node.attrs.get("reason", "we have no kernel for it"))
        for value in (*node.inputs, *([] if node.dtype == dtypes.TUPLE else [node])):
            require(value.dtype in dtypes.PLAIN, f"we have no {value.dtype} kernel for it")
            require(len(value.shape) <= _MAX_RANK, f"it has more than {_MAX_RANK} axes")
        _RULES[node.op].check(node)
        require(has_onednn or not _RULES[node.op].needs_onednn(node), NO_ONEDNN)
    except Decline as reason:
        return str(reason)
    return None


def lower(builder: PlanBuilder, unit: Unit) -> None:
    _RULES[unit.lead.op].lower(builder, unit)


def lower_alone(builder: PlanBuilder, node: Node) -> None:
    """Lower one node of a unit by its own rule. Its inputs are bound."""
    lower(builder, Unit(node, (node,), node.inputs, (node,)))
