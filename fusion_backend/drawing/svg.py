"""Drawing folded cards. Elements are built as a tree, so a name can only ever be text."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from fusion_backend._util.text import duration
from fusion_backend.drawing.cards import Card
from fusion_backend.drawing.folding import Band, Box
from fusion_backend.drawing.layout import FRAME_BOTTOM, FRAME_TOP, MARGIN, Cell, Layout, lay_out

COLOURS = 10  # graph.css has a class for each
_LETTER, _SMALL_LETTER = 7.25, 6.35  # widths in the monospace fonts of graph.css
_PADDING = 9.0
_MAX_LETTERS = 34
_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Drawing:
    """How to draw the cards of one side."""

    ids: Mapping[Card, int]
    colours: Mapping[str, int]  # by family
    is_detailed: bool  # whether a box has a second line
    seconds: float = 0.0  # of the whole call, where it was timed

    def draw(self, bands: Sequence[Band]) -> str:
        layout = lay_out(bands, self._size)
        width, height = max(layout.width, 1), layout.height
        root = Element("svg", {"class": "fusion-graph", "viewBox": f"0 0 {width:.0f} {height:.0f}"})
        root.attrib |= {"width": f"{width:.0f}", "height": f"{height:.0f}"}
        repeated = [band for band in bands if band.repeats > 1]
        for band in repeated:
            _frame(root, band, layout)
        self._groups(root, layout)
        for (source, reader), route in layout.routes.items():
            edge = _add(root, "path", "edge", d=_path(route) + "m-3 -5l3 5l3 -5")
            edge.set("data-ends", f"{self.ids[source.cards[0]]} {self.ids[reader.cards[0]]}")
        for band in repeated:
            self._caption(root, band, layout)
        for box, cell in layout.cells.items():
            self._box(root, box, cell)
        return tostring(root, encoding="unicode", method="html")

    def _lines(self, box: Box) -> list[tuple[str, str]]:
        """The text at the left and at the right of each line."""
        card = box.cards[0]
        if card.role in ("input", "output"):
            title = _summary([x.name for x in box.cards])
        else:
            title = " + ".join([short_op(card.op), *card.post_ops])
        title = _cut(title) + (f" {_TIMES}{box.copies}" if box.copies > 1 else "")
        seconds = sum(x.seconds for x in box.cards)
        if not self.is_detailed or (card.role == "view" and not seconds):
            return [(title, _short_dtype(card.precision))]
        kind = f"{_short_dtype(card.precision)} {_cut(card.sized)}"
        kind = f"torch {kind}" if card.role == "torch" else kind
        if not (seconds and self.seconds):
            return [(title, ""), (kind, "")]
        return [(title, duration(seconds)), (kind, f"{seconds / self.seconds:.0%}")]

    def _size(self, box: Box) -> tuple[float, float]:
        lines = self._lines(box)
        widths = [
            len(left) * (_SMALL_LETTER if number else _LETTER)
            + (len(right) + 2 if right else 0) * _SMALL_LETTER
            for number, (left, right) in enumerate(lines)
        ]
        return max(widths) + 2 * _PADDING, 42 if lines[1:] else 22

    def _colour(self, card: Card) -> str:
        return f"c{self.colours[card.family] % COLOURS}" if card.family else "plain"

    def _box(self, root: Element, box: Box, cell: Cell) -> None:
        card, width, height = box.cards[0], cell.width, cell.height
        node = _add(root, "g", f"node {card.role} {self._colour(card)}", tabindex=0, role="button")
        node.set("transform", f"translate({cell.x - width / 2:.1f} {cell.y - height / 2:.1f})")
        node.set("data-cards", " ".join(str(self.ids[x]) for x in box.cards))
        reasons = [card.why_torch, *(f"{x.pattern} declined: {x.reason}" for x in card.declined)]
        tip = [_summary([x.name for x in box.cards]), card.module_path, *reasons]
        SubElement(node, "title").text = "\n".join(filter(None, tip))

        corner = min(height / 2, 14) if card.role in ("input", "output") else 5
        for shift in (5, 2.5, 0) if box.copies > 1 else (0,):
            _add(node, "rect", "body", x=shift, y=-shift, width=width, height=height, rx=corner)
        if self.seconds and (seconds := sum(x.seconds for x in box.cards)):
            length = (width - 2 * _PADDING) * seconds / self.seconds
            _add(node, "rect", "share", x=_PADDING, y=height - 5, width=max(length, 1), height=2.5)
        for number, (left, right) in enumerate(lines := self._lines(box)):
            y = 17 + 15 * number if lines[1:] else 15
            _add(node, "text", "minor" if number else "major", x=_PADDING, y=y).text = left
            if right:
                kind = "time" if lines[1:] and not number else "minor"
                _add(node, "text", f"{kind} right", x=width - _PADDING, y=y).text = right
        if any(x.declined for x in box.cards):
            _add(node, "circle", "declined", cx=1, cy=1, r=4)

    def _groups(self, root: Element, layout: Layout) -> None:
        """A patch of colour that joins the nodes which became one."""
        for (source, reader), route in layout.routes.items():
            first, second = source.cards[0], reader.cards[0]
            if first.became and first.became in (x.became for x in reader.cards):
                _add(root, "path", f"group {self._colour(second)}", d=_path(route))
        for box, cell in layout.cells.items():
            if (card := box.cards[0]).became and card.family:
                patch = {"x": cell.x - cell.width / 2, "y": cell.y - cell.height / 2, "rx": 5}
                patch |= {"width": cell.width, "height": cell.height}
                _add(root, "rect", f"group {self._colour(card)}", **patch)

    def _caption(self, root: Element, band: Band, layout: Layout) -> None:
        top = min(layout.cells[x].y - layout.cells[x].row_height / 2 for x in band.boxes)
        caption = _add(root, "text", "caption", x=MARGIN / 2 + 10, y=top - FRAME_TOP + 19)
        _add(caption, "tspan", "count").text = f"{_TIMES}{band.repeats}"
        seconds = sum(card.seconds for box in band.boxes for card in box.cards)
        total = f"{duration(seconds)} in all" if seconds else ""
        words = ", ".join(filter(None, [_cut(_modules(band)[::-1])[::-1], total]))
        _add(caption, "tspan", "minor", dx=8).text = words


def short_op(op: str) -> str:
    return op.removeprefix("sg_").removeprefix("onednn_").removesuffix(".default")


def _short_dtype(name: str) -> str:
    return name.replace("float", "f")


def _frame(root: Element, band: Band, layout: Layout) -> None:
    cells = [layout.cells[box] for box in band.boxes]
    top = min(x.y - x.row_height / 2 for x in cells) - FRAME_TOP
    bottom = max(x.y + x.row_height / 2 for x in cells) + FRAME_BOTTOM
    size = {"width": layout.width - MARGIN, "height": bottom - top}
    _add(root, "rect", "frame", x=MARGIN / 2, y=top, rx=10, **size)


def _modules(band: Band) -> str:
    """The modules of a block's repeats, where they have one: `encoder.layer.*`."""
    paths = [x.module_path.split(".") for box in band.boxes for x in box.cards if x.module_path]
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    common = [names[0] for names in levels]
    return ".".join([*common, "*"]) if common else ""


def _summary(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} \N{HORIZONTAL ELLIPSIS} {names[-1]}"


def _cut(text: str) -> str:
    if len(text) <= _MAX_LETTERS:
        return text
    return text[: _MAX_LETTERS - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _path(route: Sequence[Cell]) -> str:
    """Straight through each row, and bending between two."""
    first, last = route[0], route[-1]
    parts = [f"M{first.x:.1f} {first.y + first.height / 2:.1f}"]
    for upper, lower in itertools.pairwise(route):
        if upper.x != lower.x:
            top, bottom = upper.y + upper.row_height / 2, lower.y - lower.row_height / 2
            bottom -= 4 * (lower is last)  # for the arrowhead
            middle = (top + bottom) / 2
            points = (upper.x, middle, lower.x, middle, lower.x, bottom)
            parts.append(f"V{top:.1f}C" + " ".join(f"{value:.1f}" for value in points))
    return "".join(parts) + f"V{last.y - last.height / 2 - 1:.1f}"


def _add(parent: Element, tag: str, classes: str, **attributes: float | str) -> Element:
    texts = {k: v if isinstance(v, str) else f"{round(v, 1):.10g}" for k, v in attributes.items()}
    return SubElement(parent, tag, {"class": classes, **texts})
