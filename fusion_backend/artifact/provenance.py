"""The model's weights, and the recipes of its constants: what a loaded model needs for an update.

A reader that knows of neither still runs the file right, so they ask for no newer version.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence

from fusion_backend._util.locks import cached_property
from fusion_backend.artifact import values
from fusion_backend.artifact.graphs import GraphReader, encode_graph
from fusion_backend.artifact.values import Json, expect, part, typed
from fusion_backend.artifact.weights import WeightWriter, decode_dtype, encode_dtype
from fusion_backend.errors import ArtifactError
from fusion_backend.graph import Array, Graph, Node
from fusion_backend.graph.consistency import ShapeCheck, check_structure
from fusion_backend.graph.node import Formula, Recipe
from fusion_backend.graph.recipes import Named
from fusion_backend.graph.weights import Weight, Weights, constants_of, is_vector, origins

_MAX_DEPTH = 64  # of recipes that read the results of others
_SMALL_SHARE = 1 / 8  # of the size of the constant that a matrix goes into
_NOTES = ("tied_to", "why_frozen", "digest")
_UNRECORDED = (
    "the file records no recipes, so it cannot show whether the model sliced that weight, "
    "computed a constant from it or read its value. Optimize and save the model again"
)


def encode_weights(weights: Weights) -> Json:
    return {
        name: {"dtype": x.dtype, "shape": values.encode_shape(x.shape)}
        | {note: text for note in _NOTES if (text := getattr(x, note))}
        for name, x in weights.items()
    }


def decode_weights(entries: Json) -> Weights:
    weights = {}
    for name, entry in typed(entries, dict, "'weights'").items():
        dtype, shape = part(entry, "dtype", str), values.decode_shape(entry)
        notes = (typed(entry.get(note, ""), str, repr(note)) for note in _NOTES)
        weights[name] = Weight(dtype, shape, *notes)
    is_whole = all(x.tied_to in weights for x in weights.values() if x.tied_to)
    expect(is_whole, "a weight is tied to one that it lacks")
    return weights


def unrecorded_weights(graph: Graph) -> Weights:
    """For a file from before recipes, in which no update of a constant can be shown to be whole.

    There a view of a weight has that weight's name, and any other result of it has none.
    """
    named = (x for x in constants_of(graph) if x.name)
    return {x.name: Weight(x.dtype, x.shape, why_frozen=_UNRECORDED) for x in named}


def encode_recipes(graph: Graph, writer: WeightWriter) -> Json:
    """An entry for each constant that is made from others, or that the file does not hold.

    Of the sources that the graph does not read, the file holds the small ones that an update may
    leave out. So it is hardly larger for this.
    """
    constants = constants_of(graph)
    recipes = _RecipeWriter(constants, writer)
    for node in constants:
        recipes.reference(node, node)
    return [json.loads(text) for text in recipes.places]


class _RecipeWriter:
    def __init__(self, constants: Sequence[Node], writer: WeightWriter) -> None:
        self._in_graph, self._writer = set(constants), writer
        self._names = {x.name for x in constants if not x._recipe}
        self.places: dict[str, int] = {}  # of the entries, by their text

    def reference(self, node: Node, user: Node) -> str | int:
        """A constant's key, or its entry's place. It goes into `user`, which the graph reads."""
        user = node if node in self._in_graph else user
        key = self._writer.key(node) if self._is_stored(node, user) else None
        if key and node._recipe is None:
            return key
        shape = values.encode_shape(node.shape)
        entry: Json = {"name": node.name, "dtype": encode_dtype(node), "shape": shape}
        entry = {"constant": key} if key else entry
        if recipe := node._recipe:
            entry["function"] = _encode_function(recipe.function)
            entry["sources"] = [self.reference(x, user) for x in recipe.sources]
        place = self.places.setdefault(json.dumps(entry), len(self.places))
        return key or place

    def _is_stored(self, node: Node, user: Node) -> bool:
        if node is user or not origins([node]):
            return True
        if node._data is None or (node._recipe is None and node.name in self._names):
            return False
        if len(origins([user])) == 1:  # new values for that one are all it takes
            return False
        return is_vector(node) or node.value.size <= _SMALL_SHARE * user.value.size


def decode_recipes(entries: Json, constants: Mapping[str, Node]) -> dict[str, Node]:
    """The constants, with their recipes."""
    known: dict[str | int, Node] = dict(constants.items())
    depths: dict[Node, int] = {}
    functions: dict[str, Callable[..., Array] | Formula] = {}
    for place, entry in enumerate(typed(entries, list, "'recipes'")):
        if "constant" in typed(entry, dict, "a recipe"):
            key: str | int = part(entry, "constant", str)
            expect(key in constants, f"it has a recipe for {key!r}, which is not a constant")
            node = known[key]
        else:
            key, shape, name = place, values.decode_shape(entry), part(entry, "name", str)
            node = Node("constant", (), {}, decode_dtype(entry), shape, name)
        if "function" in entry:
            references = part(entry, "sources", list)
            are_known = all(type(x) in (str, int) and x in known for x in references)
            expect(are_known, "a recipe reads what is neither a constant nor an earlier entry")
            sources = tuple(known[x] for x in references)
            function = _decode_function(entry["function"])
            function = functions.setdefault(json.dumps(entry["function"]), function)
            node = dataclasses.replace(node, _recipe=Recipe(function, sources))
            depths[node] = 1 + max((depths.get(x, 0) for x in sources), default=0)
            expect(depths[node] <= _MAX_DEPTH, f"its recipes nest more than {_MAX_DEPTH} deep")
        known[key] = node
    return {key: known[key] for key in constants}


class _SavedFormula(Formula):
    """It is read when an update needs it, since it may have an operator that takes torch."""

    def __init__(self, entry: Json) -> None:
        self.entry = entry

    @cached_property
    def graph(self) -> Graph:
        graph = GraphReader({}).read(self.entry)
        expect(len(graph.outputs) == 1, "a recipe's graph must have one output")
        check_structure(graph, ())
        ShapeCheck(graph)({})
        return graph


def _encode_function(function: Callable[..., Array] | Formula) -> Json:
    """None for one that a file cannot hold. The weights behind it can then not be updated."""
    if isinstance(function, _SavedFormula):
        return {"graph": function.entry}
    try:
        if isinstance(function, Formula):
            return {"graph": encode_graph(function.graph, WeightWriter())}
        if (named := Named.of(function)).name is None:
            return None
        args, keywords = values.encode(named.args), values.encode(named.keywords)
    except ArtifactError:
        return None
    return {"name": named.name, "args": args, "keywords": keywords}


def _decode_function(entry: Json) -> Callable[..., Array] | Formula:
    if entry is None:
        return Named(None)
    if "graph" in typed(entry, dict, "a recipe's function"):
        return _SavedFormula(part(entry, "graph", dict))
    args, keywords = (values.decode(part(entry, key, list)) for key in ("args", "keywords"))
    return Named(part(entry, "name", str), args, keywords)
