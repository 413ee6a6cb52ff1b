"""Which sizes `warmup` prepares, from 1 up to those of its example."""

import itertools
import math
from collections.abc import Iterator, Mapping

# All sizes up to here also make each piece of rows for which oneDNN needs a primitive.
_MAX_SIZES = 1056


def sizes_up_to(largest: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """All, if they are few. Else a grid that reaches each plan, and a sweep along each axis."""
    axes = [range(1, top + 1) for top in largest.values()]
    points = list(itertools.product(*axes)) if math.prod(map(len, axes)) <= _MAX_SIZES else []
    if not points:
        factor = 1.5
        while math.prod(len(_ladder(len(axis), factor)) for axis in axes) > _MAX_SIZES:
            if (factor := 2 * factor) > max(largest.values()):
                return
        points += itertools.product(*(_ladder(len(axis), factor) for axis in axes))
        for index, axis in enumerate(axes):
            points += ((*[1] * index, n, *[1] * len(axes[index + 1 :])) for n in axis[:_MAX_SIZES])
    yield from (dict(zip(largest, point, strict=True)) for point in dict.fromkeys(points))


def _ladder(top: int, factor: float) -> list[int]:
    steps = [1, 2]
    while steps[-1] < top:
        steps.append(math.ceil(steps[-1] * factor))
    return [*(step for step in steps if step < top), top]
