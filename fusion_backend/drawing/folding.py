"""Finding what a graph repeats, from its structure alone.

Side by side: nodes with alike ancestors and alike descendants, as a recommender's columns have,
share a box. One after another: of a run of blocks with the same nodes and wiring, as an encoder's
layers are, the first stands for all.
"""

import graphlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fusion_backend.drawing.cards import Card

_MIN_PARALLEL = 3
_MIN_HIDDEN = 3  # boxes, for a run to be worth its frame


@dataclass(eq=False)
class Box:
    cards: list[Card]
    copies: int = 1  # how many of the cards stand side by side
    sources: list["Box"] = field(default_factory=list)


@dataclass(frozen=True)
class Band:
    """Boxes, each after its sources, that are drawn below all earlier bands."""

    boxes: Sequence[Box]
    repeats: int = 1


def unfolded(cards: Sequence[Card]) -> list[Band]:
    return [Band(_wired([Box([card]) for card in cards]))]


def folded(cards: Sequence[Card]) -> list[Band]:
    boxes = _shared_values_first(_in_order(_wired(_side_by_side(cards))))
    bands = list(_bands(boxes))
    _wired([box for band in bands for box in band.boxes], forward_only=True)
    return bands


def _wired(boxes: list[Box], forward_only: bool = False) -> list[Box]:
    """`forward_only` leaves out the edge from each repeat to the next, which folding turns back."""
    place = {card: index for index, box in enumerate(boxes) for card in box.cards}
    for index, box in enumerate(boxes):
        reads = dict.fromkeys(place[x] for card in box.cards for x in card.sources)
        box.sources = [boxes[read] for read in reads if read < index or not forward_only]
    return boxes


def _side_by_side(cards: Sequence[Card]) -> list[Box]:
    numbers: dict[Hashable, int] = {}

    def number(card: Card, neighbours: Iterator[int]) -> int:
        return numbers.setdefault((card.signature, *sorted(neighbours)), len(numbers))

    readers = defaultdict(list)
    above: dict[Card, int] = {}
    below: dict[Card, int] = {}
    for card in cards:
        above[card] = number(card, (above[x] for x in card.sources))
        for source in card.sources:
            readers[source].append(card)
    for card in reversed(cards):
        below[card] = number(card, (below[x] for x in readers[card]))

    alike = defaultdict(list)
    for card in cards:
        alike[above[card], below[card]].append(card)
    boxes = []
    for card in cards:
        group = alike[above[card], below[card]]
        if len(group) < _MIN_PARALLEL:
            boxes.append(Box([card]))
        elif card is group[0]:
            boxes.append(Box(group, len(group)))
    return boxes


def _in_order(boxes: Sequence[Box]) -> list[Box]:
    """Each after its sources, and else as they came."""
    place = {box: index for index, box in enumerate(boxes)}
    sorter = graphlib.TopologicalSorter({place[x]: [place[s] for s in x.sources] for x in boxes})
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(first := heapq.heappop(ready))
        ordered.append(boxes[first])
    return ordered


def _shared_values_first(boxes: Sequence[Box]) -> list[Box]:
    """What all blocks read, such as a mask, is computed inside the first and would set it apart."""
    place = {box: index for index, box in enumerate(boxes)}
    depth: dict[Box, int] = {}
    last_reader: dict[Box, int] = {}
    for box in boxes:
        depth[box] = 1 + max((depth[x] for x in box.sources), default=0)
        last_reader |= dict.fromkeys(box.sources, place[box])
    reads = Counter(source for box in boxes for source in box.sources)

    urgency = dict.fromkeys(boxes, math.inf)
    for box in reversed(boxes):
        if reads[box] > 1 and last_reader[box] - place[box] > len(boxes) / 4:
            urgency[box] = min(urgency[box], depth[box])
        for source in box.sources:
            urgency[source] = min(urgency[source], urgency[box])
    return sorted(boxes, key=urgency.__getitem__)


def _bands(boxes: Sequence[Box]) -> Iterator[Band]:
    if run := _best_run(boxes):
        start, length, repeats = run
        end = start + length * repeats
        block = [
            Box([card for box in boxes[at:end:length] for card in box.cards], boxes[at].copies)
            for at in range(start, start + length)
        ]
        yield from _bands(boxes[:start])
        yield Band(block, repeats)
        yield from _bands(boxes[end:])
    elif boxes:
        yield Band(boxes)


def _best_run(boxes: Sequence[Box]) -> tuple[int, int, int] | None:
    """The start, the block's length and the repeats of the run that hides most boxes."""
    numbers: dict[Hashable, int] = {}
    keys = ((x.cards[0].signature, x.copies, *x.cards[0].weights.values()) for x in boxes)
    labels = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    place = {box: index for index, box in enumerate(boxes)}
    sources = [[place.get(x, -1) for x in box.sources] for box in boxes]

    best, most = None, _MIN_HIDDEN - 1
    for length in range(1, len(boxes) // 2 + 1):
        same = np.concatenate([[False], labels[:-length] == labels[length:], [False]])
        stretches = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
        for first, last in stretches[np.diff(stretches)[:, 0] // length * length > most].tolist():
            # A block may begin at several places. The natural one cuts the fewest edges.
            starts = range(first, min(first + length, last - length + 1))
            for start in sorted(starts, key=lambda at: (_cut(sources, at + length, length), -at)):
                if (last - start) // length * length <= most:
                    continue
                repeats = _repeats(sources, start, length, last + length)
                if (repeats - 1) * length > most:
                    best, most = (start, length, repeats), (repeats - 1) * length
    return best


def _cut(sources: Sequence[Sequence[int]], start: int, length: int) -> int:
    """How many values the block at `start` takes from the one before it."""
    reads = {x for inputs in sources[start : start + length] for x in inputs}
    return sum(start - length <= x < start for x in reads)


def _repeats(sources: Sequence[Sequence[int]], start: int, length: int, end: int) -> int:
    """How many blocks from `start` on are wired alike, each reading the one before."""

    def wiring(at: int) -> list[list[int]]:
        return [[x - at for x in inputs if x >= at] for inputs in sources[at : at + length]]

    first, at = wiring(start), start + length
    while at + length <= end and wiring(at) == first and _cut(sources, at, length):
        at += length
    return (at - start) // length
