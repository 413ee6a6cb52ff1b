"""The drawings as HTML: a whole page that needs no other file, or a figure for a notebook."""

import base64
import hashlib
import html
import json
import string
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources
from typing import Any

from fusion_backend.calling.results import Output
from fusion_backend.drawing.cards import Card, describe, families
from fusion_backend.drawing.folding import folded, unfolded
from fusion_backend.drawing.svg import COLOURS, Drawing, short_op
from fusion_backend.graph import Graph
from fusion_backend.report import Profile, Report


def page(
    title: str,
    graph: Graph,
    outputs: Mapping[str, Output],
    report: Report,
    profile: Profile | None = None,
    sizes: Mapping[str, int] | None = None,
    facts: Mapping[str, str] | None = None,
) -> str:
    """`sizes` are the free dimensions of the timed call. `facts` are lines for the overview."""
    before, after = describe(graph, outputs, report, profile, sizes)
    ids = {card: index for index, card in enumerate((*before, *after))}
    colours = {name: index for index, name in enumerate(families(after))}
    seconds = profile.seconds if profile else 0.0
    drawings = {}
    for side, cards in (("before", before), ("after", after)):
        drawing = Drawing(ids, colours, cards is after, seconds)
        drawings[f"{side}_folded"] = drawing.draw(folded(cards))
        drawings[f"{side}_unfolded"] = drawing.draw(unfolded(cards))
    data = {
        "cards": [_plain(card, ids, colours) for card in ids],
        "firstAfter": len(before),
        "seconds": seconds,
        "backends": report.backends,
        "notes": report.notes,
        "facts": list((facts or {}).items()),
    }
    style, script = _read("graph.css") + _read("page.css"), _read("page.js")
    text = string.Template(_read("page.html")).substitute(
        drawings,
        title=html.escape(title),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return _encodable(text)


def figure(graph: Graph, outputs: Mapping[str, Output], report: Report) -> str:
    """The graph as it is, folded. It has no script, and shows a node's reasons as a tooltip."""
    _, cards = describe(graph, outputs, report)
    ids = {card: index for index, card in enumerate(cards)}
    colours = {name: index for index, name in enumerate(families(cards))}
    drawing = Drawing(ids, colours, is_detailed=True).draw(folded(cards))
    return _encodable(
        f'<div class="fusion-figure"><style>{_read("graph.css")}</style>{drawing}</div>'
    )


def _plain(card: Card, ids: Mapping[Card, int], colours: Mapping[str, int]) -> dict[str, Any]:
    return {
        "name": card.name,
        "op": card.op,
        "title": short_op(card.op),
        "role": card.role,
        "colour": f"c{colours[card.family] % COLOURS}" if card.family else "plain",
        "precision": card.precision,
        "shape": card.shape,
        "sized": card.sized,
        "module": card.module_path,
        "pattern": card.pattern,
        "whyTorch": card.why_torch,
        "attrs": list(card.attrs.items()),
        "weights": list(card.weights.items()),
        "sources": [ids[source] for source in card.sources],
        "became": card.became and ids[card.became],
        "declined": [asdict(entry) for entry in card.declined],
        "steps": [{"kernel": step.kernel, "seconds": step.seconds} for step in card.steps],
    }


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _encodable(text: str) -> str:
    """A name that came from a path may hold bytes that are no UTF-8."""
    return text.encode(errors="replace").decode()
