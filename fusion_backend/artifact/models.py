"""A whole model as one document, and back."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusion_backend import config, onednn
from fusion_backend.artifact import container, provenance, texts
from fusion_backend.artifact.container import Contents, StrPath, naming
from fusion_backend.artifact.deltas import decode_lineage
from fusion_backend.artifact.graphs import GraphReader, encode_graph
from fusion_backend.artifact.signature import decode_interface, encode_interface, oldest_version
from fusion_backend.artifact.values import Json, decode, encode, expect, part, typed
from fusion_backend.artifact.weights import WeightWriter, decode_constant
from fusion_backend.calling import sharing
from fusion_backend.calling.definition import NONE, Definition, Lineage
from fusion_backend.calling.shapes import Limits
from fusion_backend.errors import ArtifactError, FusionError
from fusion_backend.graph import Array, Graph, dtypes
from fusion_backend.graph.consistency import Inconsistent, ShapeCheck, check_structure
from fusion_backend.graph.graph import every_node
from fusion_backend.ops import OPS, QUANTIZERS
from fusion_backend.report import Declined, Deviation, Trial

_TRIAL_SIZES = (2, 3, 4, 8, 16, 32, 64, 224, 256, 1024)


@dataclass(frozen=True)
class Summary:
    checksum: str  # of the file that the model was loaded from, if it was
    backend: str
    precision: str


def summary(symbol: Definition) -> Summary:
    backends = ",".join(backends_in_force(symbol._backends)) or NONE
    return Summary(symbol._checksum, backends, _precision(symbol._graph))


def backends_in_force(backends: tuple[str, ...]) -> list[str]:
    """NONE undoes those before it."""
    start = max((index + 1 for index, name in enumerate(backends) if name == NONE), default=0)
    return list(dict.fromkeys(backends[start:]))


def _precision(graph: Graph) -> str:
    nodes = list(every_node(graph))
    if any(node.op in QUANTIZERS for node in nodes):
        return "int8"
    found = {node.dtype for node in nodes}
    order = (*sorted(dtypes.LOW_FLOATS), "float32", "float64")
    return next((dtype for dtype in order if dtype in found), "float32")


def save(
    symbol: Definition,
    state: Sequence[Array],
    path: StrPath,
    lineage: Lineage | None = None,
) -> None:
    """With a `lineage`, the file takes the deltas that follow there, and is no new model."""
    graph, interface, weights = symbol._graph, symbol._interface, WeightWriter()
    with naming(path, "save"):
        try:
            check_structure(graph, interface.limits.ranges)
            sizes = _sizes_to_check(graph, interface.limits)
        except Inconsistent as error:
            raise ArtifactError(str(error)) from None
        document = {
            "backends": symbol._backends,
            "safe_accumulation": symbol._safe_accumulation,
            "graph": encode_graph(graph, weights),
            "interface": encode_interface(interface, graph, state, weights),
            "weights": provenance.encode_weights(interface.weights),
            "recipes": provenance.encode_recipes(graph, weights),
            "constants": weights.constants,
            "sizes": sizes,
            "declined": [dataclasses.asdict(entry) for entry in symbol._declined],
            "trade_off": [
                {name: encode(x) for name, x in vars(trial).items()} for trial in symbol._trade_off
            ],
        }
        if symbol._deviation:
            document["deviation"] = {name: encode(x) for name, x in vars(symbol._deviation).items()}
        if interface.text:
            document["text"] = texts.encode_text(interface.text, weights)
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        # A file has the oldest version that can express it, so that older releases read it too.
        needed = (OPS[x.op].since for x in every_node(graph) if x.op in OPS)
        version = max([oldest_version(interface), *needed])
        version = max(version, texts.SINCE) if interface.text else version
        if any(spec.shared for spec in interface.limits.inputs):
            version = max(version, sharing.SINCE)
        metadata = {"version": str(version), "precision": _precision(graph), "model": text}
        if lineage:
            metadata = {"id": lineage.model, "sequence": str(lineage.sequence), **metadata}
        container.write(path, metadata, weights.tensors)


def _sizes_to_check(graph: Graph, limits: Limits) -> dict[str, int]:
    """Sizes at which the graph is right. A reader checks it there, and need not wait for a call."""
    check = ShapeCheck(graph)
    for step in (1, 0):
        for size in _TRIAL_SIZES:
            sizes = {
                name: min(max(size + step * index, x.lowest), x.highest or 1 << 30)
                for index, (name, x) in enumerate(limits.ranges.items())
            }
            with contextlib.suppress(Inconsistent):
                check(sizes)
                return sizes
    check({})
    return {}


@contextlib.contextmanager
def reading(path: StrPath, descriptor: int | None = None) -> Iterator[Definition]:
    """The model in a file, or in the copy of it that `seal` gave. The block may bind it.

    Whatever goes wrong in the block is then put down to the file too.
    """
    with naming(path):
        contents = container.read(path) if descriptor is None else container.map_sealed(descriptor)
        with _blaming_the_file():
            yield _decode(contents)


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    """The checksum was right, so the file was written this way: any failure is its fault."""
    try:
        yield
    except (FusionError, MemoryError):
        raise
    except Inconsistent as error:
        raise ArtifactError(f"its graph is inconsistent: {error}") from None
    except ImportError as error:
        has_onednn = onednn.load(config.resolve({}).onednn_library)
        why = "" if has_onednn else f". Layers need oneDNN, and {onednn.choose().why}"
        raise ArtifactError(f"some of its nodes would run in torch here: {error}{why}") from error
    except Exception as error:
        raise ArtifactError(f"it is inconsistent: {type(error).__name__}: {error}") from error


def _decode(contents: Contents) -> Definition:
    document = json.loads(part(contents.metadata, "model", str))
    constants = {
        key: decode_constant(entry, contents.tensors)
        for key, entry in part(document, "constants", dict).items()
    }
    constants = provenance.decode_recipes(document.get("recipes", []), constants)
    reader = GraphReader(constants)
    graph = reader.read(part(document, "graph", dict))
    interface = decode_interface(part(document, "interface", dict), graph, constants)
    if "text" in document:
        spec = texts.decode_text(document["text"], graph, interface, constants)
        interface = dataclasses.replace(interface, text=spec)
    expect(not (why := sharing.why_not_shareable(interface)), f"of its shared inputs, {why}")
    check_structure(graph, interface.limits.ranges)
    ShapeCheck(graph)(
        {k: typed(n, int, "a size") for k, n in part(document, "sizes", dict).items()}
    )

    if "weights" in document:
        weights = provenance.decode_weights(document["weights"])
    else:
        weights = provenance.unrecorded_weights(graph)
    metadata = contents.metadata
    model_id = metadata.get("id", metadata["sha256"])

    backends = tuple(typed(name, str, "a backend") for name in part(document, "backends", list))
    expect(backends, "it names no backend")
    safe = document["safe_accumulation"]
    declined = [
        Declined(*(part(entry, name, str) for name in ("node", "pattern", "reason")))
        for entry in part(document, "declined", list)
    ]
    return Definition(
        graph,
        dataclasses.replace(interface, weights=weights),
        backends,
        (*declined, *reader.declined),
        None if safe is None else typed(safe, bool, "'safe_accumulation'"),
        tuple(map(_decode_trial, part(document, "trade_off", list))),
        _decode_deviation(document["deviation"]) if "deviation" in document else None,
        _checksum=metadata["sha256"],
        _lineage=decode_lineage(model_id, metadata.get("sequence", "0")),
    )


def _decode_deviation(entry: Json) -> Deviation:
    precision, data = part(entry, "precision", str), part(entry, "data", str)
    layer = None if entry["worst_layer"] is None else part(entry, "worst_layer", str)
    error, is_large = float(decode(entry["error"])), part(entry, "is_large", bool)
    return Deviation(precision, error, data, is_large, layer)


def _decode_trial(entry: Json) -> Trial:
    names = tuple(typed(name, str, "a node") for name in part(entry, "float32_nodes", list))
    share, score, loss = (float(decode(entry[name])) for name in ("int8_share", "score", "loss"))
    return Trial(names, share, score, loss, bool(decode(entry["chosen"])))
