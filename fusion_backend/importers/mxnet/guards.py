"""Deciding on free sizes by the example, and recording what each decision takes for granted."""

from collections.abc import Mapping
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Dim, Shape, Size, dims


class Guards:
    def __init__(self, example: Mapping[str, int]) -> None:
        self.example = example
        self.conditions: dict[Dim, str] = {}  # each with the first node that needs it
        self.node = ""  # the one that is being converted

    def value(self, size: Any) -> Any:
        """What it is in the example. This records nothing."""
        return dims.evaluate(size, self.example)

    def holds(self, condition: Any) -> bool:
        """Whether a comparison of sizes holds in the example. Every call must then agree."""
        result = bool(self.value(condition))
        if isinstance(condition, Dim):
            agrees = condition if result else dims.choose(condition, False, True)
            self.conditions.setdefault(agrees, self.node)
        return result

    def require(self, condition: Any, reason: str) -> None:
        require(self.holds(condition), reason)

    def match(self, what: str, shape: Shape, expected: Shape) -> None:
        fits = len(shape) == len(expected) and all(
            map(self.holds, map(dims.equal, shape, expected))
        )
        require(fits, f"{what} has the shape {list(shape)}, where it needs {list(expected)}")

    def fixed(self, size: Size) -> int:
        """The size as a number, which it must then be in every call."""
        number: int = self.value(size)
        self.holds(dims.equal(size, number))
        return number
