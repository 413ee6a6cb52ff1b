"""Folding and layout, on cards that come from no model."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from fusion_backend.drawing.cards import Card
from fusion_backend.drawing.folding import folded, unfolded
from fusion_backend.drawing.layout import lay_out


class Cards(list):
    def add(self, op, *sources, shape="[4]"):
        self.append(Card(f"{op}_{len(self)}", op, "op", "float32", shape, shape, list(sources)))
        return self[-1]

    def block(self, x, shape="[4]", skips=True):
        y = self.add("relu", self.add("linear", x, shape=shape))
        return self.add("add", x, y) if skips else self.add("add", self[-2], y)


def outline(cards):
    return [(x.repeats, [(box.cards[0].op, box.copies) for box in x.boxes]) for x in folded(cards)]


def test_blocks_fold_one_after_another():
    x = (cards := Cards()).add("input")
    for _ in range(5):
        x = cards.block(x)
    assert outline(cards) == [(1, [("input", 1)]), (5, [("linear", 1), ("relu", 1), ("add", 1)])]


def test_blocks_of_another_width_or_wiring_stay_apart():
    x = (cards := Cards()).add("input")
    cards.block(cards.block(cards.block(x), skips=False), shape="[8]")
    assert [repeats for repeats, _ in outline(cards)] == [1]


def test_columns_fold_side_by_side():
    x = (cards := Cards()).add("input")
    columns = [cards.add("embedding", cards.add("slice", x)) for _ in range(26)]
    cards.add("concat", *columns, cards.add("slice", x))
    boxes = [("input", 1), ("slice", 26), ("embedding", 26), ("slice", 1), ("concat", 1)]
    assert outline(cards) == [(1, boxes)]


@st.composite
def graphs(draw):
    """Runs of a random block, whose nodes reach a random way back."""
    cards = Cards()
    node = st.tuples(st.sampled_from("abc"), st.sets(st.integers(1, 6), max_size=3))
    runs = st.lists(st.tuples(st.lists(node, max_size=5), st.integers(1, 4)), max_size=4)
    for block, repeats in draw(runs):
        for op, reaches in block * repeats:
            cards.add(op, *(cards[-reach] for reach in sorted(reaches) if reach <= len(cards)))
    return cards


@settings(max_examples=100, deadline=None, derandomize=True)
@given(graphs(), st.sampled_from([folded, unfolded]))
def test_each_card_is_in_one_box_no_boxes_overlap_and_edges_run_down(cards, fold):
    bands = fold(cards)
    boxes = [box for band in bands for box in band.boxes]
    assert sorted(x.name for box in boxes for x in box.cards) == sorted(x.name for x in cards)
    assert all(len({x.signature for x in box.cards}) == 1 for box in boxes)

    layout = lay_out(bands, lambda box: (40 + 30 * len(box.sources), 22))
    for a, b in itertools.combinations(layout.cells.values(), 2):
        assert abs(a.x - b.x) > (a.width + b.width) / 2 or abs(a.y - b.y) > 22
    for cell in layout.cells.values():
        assert cell.width / 2 < cell.x < layout.width - cell.width / 2
    assert all(a.y < b.y for route in layout.routes.values() for a, b in itertools.pairwise(route))
    if fold is unfolded:
        assert len(layout.routes) == sum(len(card.sources) for card in cards)
