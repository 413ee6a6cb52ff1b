"""A whole model as one document, and back."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fusion_backend import config
from fusion_backend.artifact import container
from fusion_backend.artifact.container import Contents, StrPath, naming
from fusion_backend.artifact.graphs import GraphReader, encode_graph
from fusion_backend.artifact.signature import decode_interface, encode_interface
from fusion_backend.artifact.values import Json, decode, encode, expect, part, typed
from fusion_backend.artifact.weights import WeightWriter, decode_constant
from fusion_backend.calling.shapes import Limits
from fusion_backend.errors import ArtifactError, FusionError
from fusion_backend.graph import Graph, dtypes
from fusion_backend.graph.consistency import Inconsistent, ShapeCheck, check_structure
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.ops import INT8_OPS
from fusion_backend.model import FusedModel
from fusion_backend.report import Declined, Deviation, Trial
from fusion_backend.subgraph.backends import choose_backends
from fusion_backend.subgraph.registry import NONE
from fusion_backend.symbol import Symbol

_TRIAL_SIZES = (2, 3, 4, 8, 16, 32, 64, 224, 256, 1024)


@dataclass(frozen=True)
class Summary:
    checksum: str  # of the file that the model was loaded from, if it was
    backend: str
    precision: str


def summary(model: FusedModel) -> Summary:
    symbol = model.symbol
    backends = ",".join(_in_force(symbol._backends)) or NONE
    return Summary(symbol._checksum, backends, _precision(symbol._graph))


def _in_force(backends: tuple[str, ...]) -> list[str]:
    """NONE undoes those before it."""
    start = max((index + 1 for index, name in enumerate(backends) if name == NONE), default=0)
    return list(dict.fromkeys(backends[start:]))


def _precision(graph: Graph) -> str:
    nodes = list(every_node(graph))
    if any(node.op in INT8_OPS for node in nodes):
        return "int8"
    found = {node.dtype for node in nodes}
    order = (*sorted(dtypes.LOW_FLOATS), "float32", "float64")
    return next((dtype for dtype in order if dtype in found), "float32")


def save(model: FusedModel, path: StrPath) -> None:
    symbol, weights = model.symbol, WeightWriter()
    graph, interface = symbol._graph, symbol._interface
    state = model._state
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
            "constants": weights.constants,
            "sizes": sizes,
            "declined": [dataclasses.asdict(entry) for entry in symbol._declined],
            "trade_off": [
                {name: encode(x) for name, x in vars(trial).items()} for trial in symbol._trade_off
            ],
        }
        if symbol._deviation:
            document["deviation"] = {name: encode(x) for name, x in vars(symbol._deviation).items()}
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        container.write(path, {"precision": _precision(graph), "model": text}, weights.tensors)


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


def load(path: StrPath, *, backend: str | None = None, **options: Any) -> FusedModel:
    """Read a model that `FusedModel.save` wrote, and bind it to this machine.

    It runs as it was saved, unless `backend`, `disable_patterns` or their variables say otherwise:
    NONE rolls it back to torch. A file that cannot be read raises ArtifactError.
    """
    choose_backends(config.resolve({"backend": backend, **options}))
    with naming(path):
        return _bind(container.read(path), backend, options)


def load_sealed(
    descriptor: int, name: StrPath, *, backend: str | None = None, **options: Any
) -> FusedModel:
    """`load`, of what `seal` gave. The descriptor may be closed afterwards."""
    with naming(name):
        return _bind(container.map_sealed(descriptor), backend, options)


def _bind(contents: Contents, backend: str | None, options: Mapping[str, Any]) -> FusedModel:
    settings = config.resolve({"backend": backend, **options})
    chosen = [name for name, _ in choose_backends(settings)]
    with _blaming_the_file():
        symbol = _decode(contents)
        # To run a backend again could fuse more, and a variable left at ONEDNN must change nothing.
        if "backend" in settings.sources and not set(chosen) <= {*_in_force(symbol._backends)}:
            return symbol.bind(backend=chosen, **options)
        return symbol.bind(**options)


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    """The checksum was right, so the file was made this way, and a check of ours may lack words."""
    try:
        yield
    except (FusionError, MemoryError):
        raise
    except Inconsistent as error:
        raise ArtifactError(f"its graph is inconsistent: {error}") from None
    except ImportError as error:
        raise ArtifactError(f"some of its nodes would run in torch here: {error}") from error
    except Exception as error:
        raise ArtifactError(f"it is inconsistent: {type(error).__name__}: {error}") from error


def _decode(contents: Contents) -> Symbol:
    document = json.loads(part(contents.metadata, "model", str))
    constants = {
        key: decode_constant(entry, contents.tensors)
        for key, entry in part(document, "constants", dict).items()
    }
    reader = GraphReader(constants)
    graph = reader.read(part(document, "graph", dict))
    interface = decode_interface(part(document, "interface", dict), graph, constants)
    check_structure(graph, interface.limits.ranges)
    ShapeCheck(graph)(
        {k: typed(n, int, "a size") for k, n in part(document, "sizes", dict).items()}
    )

    backends = tuple(typed(name, str, "a backend") for name in part(document, "backends", list))
    expect(backends, "it names no backend")
    safe = document["safe_accumulation"]
    declined = [
        Declined(*(part(entry, name, str) for name in ("node", "pattern", "reason")))
        for entry in part(document, "declined", list)
    ]
    return Symbol(
        graph,
        interface,
        backends,
        (*declined, *reader.declined),
        None if safe is None else typed(safe, bool, "'safe_accumulation'"),
        tuple(map(_decode_trial, part(document, "trade_off", list))),
        _decode_deviation(document["deviation"]) if "deviation" in document else None,
        _checksum=contents.metadata["sha256"],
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
