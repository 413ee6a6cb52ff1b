"""Named backends, each an ordered list of properties, and the plugins that bring them."""

import warnings
from collections.abc import Iterable
from importlib import metadata

from fusion_backend._util.locks import building
from fusion_backend.calling.definition import NONE
from fusion_backend.errors import UnknownBackendError, suggest
from fusion_backend.graph.graph import Graph, every_node
from fusion_backend.ops import OPS
from fusion_backend.subgraph.api import SubgraphProperty, op_of

_ENTRY_POINTS = "fusion_backend.patterns"
_BUILT_IN = "fusion_patterns"
_ALIASES = {
    "MKLDNN": "ONEDNN",
    "MKLDNN_AMP": "ONEDNN_AMP",
    "MKLDNN_QUANTIZE": "ONEDNN_QUANTIZE",
    "MKLDNN_WIDE_AND_DEEP_INPUT_FUSE": "WIDE_AND_DEEP_INPUT_FUSE",
}

_backends: dict[str, tuple[SubgraphProperty, ...]] = {NONE: ()}
_plugins_loaded = False
_plugins: dict[str, str] = {}  # for the name of a pattern that an installed plugin brought, its own


def register_backend(name: str, properties: Iterable[SubgraphProperty] = ()) -> None:
    """Define a backend that runs `properties` in order, in place of any of that name."""
    key = _changeable(name)
    checked = tuple(map(_checked, properties))
    with building:
        _load_plugins()
        _backends[key] = checked


def register_property(backend: str, property: SubgraphProperty) -> None:
    """Add a property to a backend, which is made if need be.

    It runs before those that the backend has, which would else take its nodes first. A property
    of the same name gives way to it.
    """
    key, added = _changeable(backend), _checked(property)
    with building:
        _load_plugins()
        others = [known for known in _backends.get(key, ()) if known.name != added.name]
        _backends[key] = (added, *others)


def list_backends() -> list[str]:
    with building:
        _load_plugins()
        return sorted(_backends)


def find_backend(name: str, source: str = "backend") -> tuple[str, tuple[SubgraphProperty, ...]]:
    """A backend's proper name and its properties. `source` is where `name` came from."""
    known, key = list_backends(), _key(name)
    if key not in known:
        raise UnknownBackendError(f"{source}={name} names no backend. {suggest(name, known)}")
    return key, _backends[key]


def pattern_names() -> set[str]:
    return {pattern.name for pattern in _patterns()}


def plugin_of(pattern: SubgraphProperty) -> str | None:
    """None for a built-in pattern, and for one that the program registered itself."""
    return _plugins.get(pattern.name)


def find_pattern(name: str) -> SubgraphProperty | None:
    return next((pattern for pattern in _patterns() if pattern.name == name), None)


def known_ops(graph: Graph) -> set[str]:
    """Those of the table, those that the patterns say they make, and any others in `graph`."""
    fused = map(op_of, _patterns())
    return {*OPS, *fused, *(node.op for node in every_node(graph, bodies=False))}


def _patterns() -> list[SubgraphProperty]:
    return [pattern for backend in list_backends() for pattern in _backends[backend]]


def _key(name: str) -> str:
    key = name.strip().upper()
    return _ALIASES.get(key, key)


def _changeable(name: str) -> str:
    if not isinstance(name, str) or not name.strip() or "," in name:
        raise ValueError(f"a backend's name is text without a comma, not {name!r}")
    if _key(name) == NONE:
        raise ValueError("the backend NONE runs no pattern, and cannot be changed")
    return _key(name)


def _checked(candidate: SubgraphProperty) -> SubgraphProperty:
    if not isinstance(candidate, SubgraphProperty):
        raise TypeError(f"expected an instance of SubgraphProperty, got {candidate!r}")
    if not isinstance(getattr(candidate, "name", None), str):
        raise TypeError(f"{type(candidate).__name__} needs a `name`")
    return candidate


def _load_plugins() -> None:
    global _plugins_loaded
    if _plugins_loaded:
        return
    try:
        _plugins_loaded = True  # a plugin registers while the plugins are being loaded
        _run_plugins()
    except BaseException:  # such as Ctrl-C, after which the next use starts over
        _plugins_loaded = False
        _backends.clear()
        _backends[NONE] = ()
        raise


def _run_plugins() -> None:
    # The built-in patterns come first, so that others can add to their backends.
    found = metadata.entry_points(group=_ENTRY_POINTS)
    for entry in sorted(found, key=lambda entry: (entry.module != _BUILT_IN, entry.name)):
        before, known = dict(_backends), pattern_names()
        try:
            entry.load()()
        except (Exception, SystemExit) as error:
            _backends.clear()
            _backends.update(before)
            warnings.warn(f"the plugin {entry.name!r} is left out: {error!r}", stacklevel=1)
        if entry.module != _BUILT_IN:
            _plugins.update(dict.fromkeys(pattern_names() - known, entry.name))
