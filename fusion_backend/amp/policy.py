"""Which rule holds for a node: from the caller's lists, and else from the defaults."""

import enum
from collections.abc import Collection, Mapping
from typing import Any

from fusion_backend.amp import lists
from fusion_backend.errors import suggest
from fusion_backend.graph import Node
from fusion_backend.ops import OPS


class Rule(enum.Enum):
    LOW = "target_dtype_ops"
    ORIGINAL = "fp32_ops"
    WIDEST = "widest_dtype_ops"
    CONDITIONAL = "conditional_fp32_ops"
    FOLLOW = "none"


def string_list(argument: str, value: Any) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{argument} must be a list of strings, not {value!r}")
    return list(value)


class Policy:
    def __init__(self, dtype: str, given: Mapping[Rule, Any], known_ops: Collection[str]) -> None:
        """`given` has the caller's list for each rule, or None for the default."""
        defaults: dict[Rule, Any] = {
            Rule.LOW: lists.list_lp16_ops(dtype),
            Rule.ORIGINAL: lists.list_fp32_ops(dtype),
            Rule.WIDEST: lists.list_widest_type_cast(dtype),
            Rule.CONDITIONAL: lists.list_conditional_fp32_ops(dtype),
        }
        self._rules: dict[str, Rule] = {}
        self._asked: dict[str, Rule] = {}
        for rule, default in defaults.items():
            listed = default if given[rule] is None else given[rule]
            if rule is Rule.CONDITIONAL:
                self._conditions = _conditions(listed)
                listed = [op for op, _, _ in self._conditions]
            for op in string_list(rule.value, listed):
                if op not in known_ops:
                    raise ValueError(f"{rule.value} names no op {op!r}. {suggest(op, known_ops)}")
                if given[rule] is None:
                    self._rules[op] = rule
                elif (other := self._asked.setdefault(op, rule)) is not rule:
                    raise ValueError(f"the op {op!r} is in both {other.value} and {rule.value}")
        self._defaults, self._rules = self._rules, self._rules | self._asked

    def rule(self, node: Node) -> Rule:
        """The node's rule, with a condition resolved. Where that fails, the default holds."""
        rule = self._rules.get(node.op, Rule.FOLLOW)
        if rule is not Rule.CONDITIONAL:
            return rule
        for op, attribute, values in self._conditions:
            if (
                op == node.op
                and attribute in node.attrs
                and _is_among(node.attrs[attribute], values)
            ):
                return Rule.ORIGINAL
        default = self._defaults.get(node.op, Rule.FOLLOW)
        return default if default in (Rule.LOW, Rule.WIDEST) else Rule.FOLLOW

    def was_asked(self, node: Node) -> bool:
        return node.op in self._asked


def _is_among(value: Any, values: list[Any]) -> bool:
    """MXNet spells every value as text. A tuple, such as `post_ops`, counts for its items too."""
    spellings = {str(tuple(x) if isinstance(x, list) else x) for x in values}
    parts = (value, *value) if isinstance(value, tuple) else (value,)
    return any(part in values or str(part) in spellings for part in parts)


def _conditions(rules: Any) -> list[tuple[str, str, list[Any]]]:
    if not isinstance(rules, list | tuple):
        raise TypeError(f"conditional_fp32_ops must be a list of rules, not {rules!r}")
    checked = []
    for rule in rules:
        match rule:
            case (str(op), str(attribute), [*values]):
                if op in OPS and attribute not in OPS[op].attrs:
                    raise ValueError(
                        f"conditional_fp32_ops: {op} has no attribute {attribute!r}; "
                        f"it has {list(OPS[op].attrs)}"
                    )
                checked.append((op, attribute, values))
            case _:
                raise TypeError(
                    f"a rule of conditional_fp32_ops is (op, attribute, [values]), not {rule!r}"
                )
    return checked
