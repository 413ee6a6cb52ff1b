"""Which sizes `warmup` prepares, from 1 up to those of its example."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

from fusion_backend.ops.dims import Dim, is_from_data

# All sizes up to here also make each piece of rows for which oneDNN needs a primitive.
_MAX_SIZES = 1056


def sizes_to_warm(
    last: Mapping[str, int],
    largest: Mapping[str, int],
    fixed: Collection[str],
    allows: Callable[[Mapping[str, int]], bool],
) -> Iterator[dict[str, int]]:
    """A segment's sizes, which end with those of its `last` call. The `fixed` ones keep those."""
    counts = {name for name in last if is_from_data(Dim(name)) and name not in fixed}
    free = {n: largest[n] for n in last if n not in {*counts, *fixed} and largest.get(n, 0) > 1}
    top = {**largest, **last, **free}
    # Two inputs may have one size under two names. Neither can then shrink alone.
    bound = [name for name in free if not allows({**top, name: top[name] - 1})]
    leaders = {name: name for name in free}
    for name in bound:
        both = (x for x in bound if allows({**top, x: top[x] - 1, name: top[name] - 1}))
        leaders[name] = min(name, next(both, name))

    for point in (*_up_to({name: free[name] for name in leaders.values()}), {}):
        sizes = {**largest, **last, **{x: point[lead] for x, lead in leaders.items() if point}}
        # The count of a mask is taken to grow with the other sizes.
        growth = math.prod(size / max(last[name], 1) for name, size in point.items())
        if allows(sizes := sizes | {name: math.ceil(last[name] * growth) for name in counts}):
            yield sizes


def _up_to(largest: Mapping[str, int]) -> Iterator[dict[str, int]]:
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
        # Often the batch alone varies, as beside a history that is always padded to one length.
        points += ((n, *map(len, axes[1:])) for n in axes[0][:_MAX_SIZES])
    yield from (dict(zip(largest, point, strict=True)) for point in dict.fromkeys(points))


def _ladder(top: int, factor: float) -> list[int]:
    steps = [1, 2]
    while steps[-1] < top:
        steps.append(math.ceil(steps[-1] * factor))
    return [*(step for step in steps if step < top), top]
