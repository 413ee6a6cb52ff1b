"""Finding which sizes of the inputs may stay free.

A symbol says nothing of that. So every size starts free, and the symbol is converted under guards.
Sizes that the guards hold equal get one name, a size that they keep from growing becomes a number,
and the conversion is repeated until neither happens.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from fusion_backend.graph import Dim, Graph, Shape, Size, dims
from fusion_backend.importers.mxnet.guards import Guards

Shapes: TypeAlias = Mapping[str, Shape]

_TRIALS = 128  # sizes, from twice the example's. A pyramid may allow only one in 128


@dataclass
class FreeSizes:
    shapes: Shapes
    example: Mapping[str, int]  # the size of each free dimension
    why_fixed: str = field(default="", compare=False)  # the cause, if a first axis is

    def replace(self, changes: Mapping[str, Size]) -> "FreeSizes":
        """With those changes, and the names that remain numbered in order."""
        sizes = {name: changes.get(name, Dim(name)) for name in self.example}
        shapes = dims.evaluate(dict(self.shapes), sizes)
        kept = dict.fromkeys(name for size in dims.dims_in(shapes) for name in size.names)
        renamed = {old: Dim(f"d{number}") for number, old in enumerate(kept)}
        example = {new.text: self.example[old] for old, new in renamed.items()}
        return FreeSizes(dims.evaluate(shapes, renamed), example, self.why_fixed)


def find_free_sizes(
    examples: Mapping[str, tuple[int, ...]], convert: Callable[[Shapes, Guards], Graph]
) -> FreeSizes:
    names = (Dim(f"d{number}") for number in itertools.count())
    shapes = {name: tuple(next(names) for _ in shape) for name, shape in examples.items()}
    sizes = itertools.chain.from_iterable(examples.values())
    free = FreeSizes(shapes, {f"d{number}": size for number, size in enumerate(sizes)})
    while True:
        graph = convert(free.shapes, guards := Guards(free.example))
        if not (changes := _equal_names(guards) or _fixed_names(free, graph, guards)):
            return free
        free = free.replace(changes)


def _equal_names(guards: Guards) -> dict[str, Size]:
    changes: dict[str, Size] = {}
    for condition in guards.conditions:
        if condition.op == "==" and all(isinstance(x, Dim) and x.is_name for x in condition.args):
            first, second = condition.args
            if first.text not in changes and second not in changes.values():
                changes.setdefault(second.text, first)
    return changes


def _fixed_names(free: FreeSizes, graph: Graph, guards: Guards) -> dict[str, Size]:
    """Besides those that cannot grow, a width is fixed if only some of its columns are read."""
    leading = dims.names_in([shape[:1] for shape in free.shapes.values()])
    used = leading | dims.names_in([node.shape for node in (*graph.nodes, *graph.outputs)])
    stuck = {name: node for name in free.example if (node := _obstacle(name, guards)) is not None}
    batches = [name for name in stuck if name in leading]
    for first, second in itertools.combinations(batches, 2):
        if free.example[first] == free.example[second]:  # perhaps they can grow together
            return {second: Dim(first)}
    if batches:
        free.why_fixed = f"the symbol's node {stuck[batches[0]]!r} takes no other"
    return {name: size for name, size in free.example.items() if name in stuck or name not in used}


def _obstacle(name: str, guards: Guards) -> str | None:
    """The node that keeps a size from doubling, unless some such size suits them all."""
    conditions = [(x, node) for x, node in guards.conditions.items() if name in x.names]
    node = None
    for extra in range(_TRIALS):
        trial = {**guards.example, name: 2 * guards.example[name] + extra}
        if (node := next((node for x, node in conditions if not x.evaluate(trial)), None)) is None:
            break
    return node
