"""Placing a plan's temporaries in one arena."""

import bisect
from collections.abc import Iterable, Mapping, Sequence

from fusion_backend import native

ALIGNMENT = 64
# Kept free on both sides of each temporary, and checked after each step. The tests turn it on.
GUARD_BYTES = ALIGNMENT if native.SANITIZED else 0


def place(
    sizes: Mapping[int, int], steps: Sequence[Iterable[int]], guard: int = 0
) -> dict[int, tuple[int, int]]:
    """An (offset, size) for each slot of `sizes` that a step touches.

    A slot lives from the first step that touches it to the last. It takes the lowest gap that
    fits, so what was just freed, and is still in cache, is used again first.
    """
    touched = [sorted(sizes.keys() & slots) for slots in steps]
    last = {slot: index for index, slots in enumerate(touched) for slot in slots}
    places: dict[int, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []
    for index, slots in enumerate(touched):
        for slot in slots:
            if slot not in places:
                size = guard + sizes[slot] + guard
                places[slot] = (_lowest_gap(live, size), size)
                bisect.insort(live, places[slot])
        for slot in slots:
            if last[slot] == index:
                live.remove(places[slot])
    return {slot: (start + guard, sizes[slot]) for slot, (start, _) in places.items()}


def _lowest_gap(live: Sequence[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, length in live:
        if offset + size <= start:
            break
        offset = max(offset, -(-(start + length) // ALIGNMENT) * ALIGNMENT)
    return offset
