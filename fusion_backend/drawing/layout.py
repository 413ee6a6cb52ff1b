"""Placing boxes in rows, so that every edge runs down and few cross (after Sugiyama)."""

import graphlib
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fusion_backend.drawing.folding import Band, Box

MARGIN = 28.0
FRAME_TOP, FRAME_BOTTOM = 34.0, 14.0  # from the frame of a repeated block to its boxes
_ROW_GAP, _COLUMN_GAP, _EDGE_GAP = 18.0, 20.0, 14.0
_SWEEPS = 6


@dataclass(eq=False)
class Cell:
    """A box's place, or where an edge passes through a row. `x` and `y` are its centre."""

    row: int
    width: float = 0.0
    height: float = 0.0
    x: float = 0.0
    y: float = 0.0
    row_height: float = 0.0
    above: list["Cell"] = field(default_factory=list)
    below: list["Cell"] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    cells: dict[Box, Cell]
    routes: dict[tuple[Box, Box], list[Cell]]  # by source and reader, with both ends
    width: float
    height: float


def lay_out(bands: Sequence[Band], size: Callable[[Box], tuple[float, float]]) -> Layout:
    cells = {box: Cell(row, *size(box)) for box, row in _rows(bands).items()}
    # The edges that leave one box share their way down, so a mask costs one line, not twelve.
    trunks = {box: [cell] for box, cell in cells.items()}
    routes = {}
    for box, cell in cells.items():
        for source in box.sources:
            trunk = trunks[source]
            while trunk[-1].row < cell.row - 1:
                trunk.append(Cell(trunk[-1].row + 1))
                _link(*trunk[-2:])
            routes[source, box] = route = [*trunk[: cell.row - trunk[0].row], cell]
            _link(*route[-2:])

    rows: list[list[Cell]] = [[] for _ in {x.row for x in cells.values()}]
    for cell in itertools.chain.from_iterable(trunks.values()):
        rows[cell.row].append(cell)
    _untangle(rows)
    width = _place_across(rows)
    frames = [[cells[x].row for x in band.boxes] for band in bands if band.repeats > 1]
    height = _place_down(rows, set(map(min, frames)), set(map(max, frames)))
    return Layout(cells, routes, width, height)


def _link(upper: Cell, lower: Cell) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _rows(bands: Sequence[Band]) -> dict[Box, int]:
    """Each box as late as its band allows, which puts an input beside its first use."""
    rows: dict[Box, int] = {}
    top = 0
    for band in bands:
        rise = dict.fromkeys(band.boxes, 0)
        for box in reversed(band.boxes):
            for source in filter(rise.__contains__, box.sources):
                rise[source] = max(rise[source], rise[box] + 1)
        bottom = top + max(rise.values(), default=-1)
        rows |= {box: bottom - steps for box, steps in rise.items()}
        top = bottom + 1
    return rows


def _untangle(rows: list[list[Cell]]) -> None:
    """Sort each row by where its neighbours stand, up and down in turn, and keep the best."""
    place = {cell: index for row in rows for index, cell in enumerate(row)}

    def crossings() -> int:
        edges = ([(place[x], place[y]) for x in row for y in x.below] for row in rows)
        pairs = (pair for row in edges for pair in itertools.combinations(row, 2))
        return sum(a < c and b > d for (a, b), (c, d) in pairs)

    def pull(cell: Cell, is_down: bool) -> float:
        neighbours = cell.above if is_down else cell.below
        return statistics.fmean([place[x] for x in neighbours]) if neighbours else place[cell]

    best, fewest = [row.copy() for row in rows], crossings()
    for is_down in (False, True) * _SWEEPS:
        if not fewest:
            break
        for row in rows if is_down else reversed(rows):
            row.sort(key=lambda cell, is_down=is_down: pull(cell, is_down))  # type: ignore[misc]
            place |= {cell: index for index, cell in enumerate(row)}
        if (count := crossings()) < fewest:
            best, fewest = [row.copy() for row in rows], count
    rows[:] = best


def _columns(rows: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
    """Runs of cells to draw in a straight line. No two cross, so all can be straight at once."""
    place = {cell: index for row in rows for index, cell in enumerate(row)}
    column_of = {cell: [cell] for row in rows for cell in row}

    def crookedness(edge: tuple[Cell, Cell]) -> tuple[float, ...]:
        upper, lower = edge
        off_centre = abs(place[lower] - statistics.median(place[x] for x in upper.below))
        off_centre += abs(place[upper] - statistics.median(place[x] for x in lower.above))
        # At a merge the longer column goes on, or each residual block would step sideways.
        length = len(column_of[upper])
        return bool(upper.width) != bool(lower.width), bool(upper.width), off_centre, -length

    for row in rows:
        taken: list[tuple[int, int]] = []
        for upper, lower in sorted(((x, y) for x in row for y in x.below), key=crookedness):
            if all((place[upper] - a) * (place[lower] - b) > 0 for a, b in taken):
                taken.append((place[upper], place[lower]))
                column_of[lower] = column_of[upper]
                column_of[lower].append(lower)
    return [column for cell, column in column_of.items() if cell is column[0]]


def _place_across(rows: Sequence[Sequence[Cell]]) -> float:
    columns = _columns(rows)
    number = {cell: index for index, column in enumerate(columns) for cell in column}
    left: list[dict[int, float]] = [{} for _ in columns]  # how far each neighbour must stay
    right: list[dict[int, float]] = [{} for _ in columns]
    for a, b in itertools.chain.from_iterable(map(itertools.pairwise, rows)):
        apart = (a.width + b.width) / 2 + (_COLUMN_GAP if a.width and b.width else _EDGE_GAP)
        i, j = number[a], number[b]
        right[i][j] = left[j][i] = max(apart, right[i].get(j, 0))

    order = list(graphlib.TopologicalSorter(dict(enumerate(left))).static_order())
    x = [0.0] * len(columns)
    for i in order:
        x[i] = max((x[j] + apart for j, apart in left[i].items()), default=0)
    linked = [
        [number[y] for cell in column for y in (*cell.above, *cell.below) if number[y] != i]
        for i, column in enumerate(columns)
    ]
    for i in filter(linked.__getitem__, [*reversed(order), *order] * _SWEEPS):
        lowest = max((x[j] + apart for j, apart in left[i].items()), default=-math.inf)
        highest = min((x[j] - apart for j, apart in right[i].items()), default=math.inf)
        x[i] = min(max(statistics.median(x[j] for j in linked[i]), lowest), highest)

    start = min((x[i] - cell.width / 2 for cell, i in number.items()), default=0)
    for cell, i in number.items():
        cell.x = x[i] - start + MARGIN
    return max((cell.x + cell.width / 2 for cell in number), default=0) + MARGIN


def _place_down(rows: Sequence[Sequence[Cell]], opening: set[int], closing: set[int]) -> float:
    y = MARGIN - _ROW_GAP
    for index, row in enumerate(rows):
        # An edge that runs far sideways needs room to bend.
        sideways = max((abs(cell.x - x.x) for cell in row for x in cell.above), default=0)
        y += _ROW_GAP + min(sideways / 14, 4 * _ROW_GAP) + FRAME_TOP * (index in opening)
        height = max(cell.height for cell in row)
        for cell in row:
            cell.y, cell.row_height = y + height / 2, height
        y += height + FRAME_BOTTOM * (index in closing)
    return y + MARGIN
