"""What all the plans of one bound model share."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from fusion_backend import native, onednn
from fusion_backend.config import Options
from fusion_backend.graph import Array, Graph, Node
from fusion_backend.graph.weights import computed
from fusion_backend.runtime import processor
from fusion_backend.runtime.cpus import thread_count
from fusion_backend.runtime.tuner import Tuner

_T = TypeVar("_T")


class Context:
    def __init__(
        self, options: Options, check_shapes: Callable[[Mapping[str, Any]], None] | None = None
    ) -> None:
        self.options = options
        self._threads = thread_count(options.threads)
        self.library = onednn.load(options.onednn_library)
        # What a kernel may need: the CPU's features, "onednn", "amx", and 16-bit dtypes that run.
        self.features = {*processor.features(), *(["onednn"] if self.library else [])}
        if self.library and "amx" in self.library.isa:
            self.features.add("amx")
        self.arenas = native.Arenas()
        self._tuner: Tuner | None = None
        if options.tune and self.library:
            self._tuner = Tuner(self.library, self._threads, options.cache_dir)
        self.notes: list[str] = []  # for the report
        self.check_shapes = check_shapes  # before each plan, of a graph from a file
        self.graphs: list[Graph] = []  # the lowered ones that its programs run
        self.inspected: list[Node] = []  # the constants on whose values their rewrites may rely
        self._cache: dict[Hashable, Any] = {}

    @property
    def threads(self) -> int:
        """For a plan that is made now. oneDNN is wrong if OpenMP then gives it fewer."""
        return min(self._threads, native.team_limit())

    @property
    def tuner(self) -> Tuner | None:
        """Its choices hold for the thread count of the binding alone."""
        return self._tuner if self.threads == self._threads else None

    def note(self, text: str) -> None:
        """Add a line to the report, once, though several programs may share this context."""
        if text not in self.notes:
            self.notes.append(text)

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gave the first time, so the key must hold all that `make` depends on.

        It is kept for good, so no key may hold a free size.
        """
        if key not in self._cache:
            self._cache[key] = make()
        made: _T = self._cache[key]
        return made

    def packed(self, pack: Callable[..., Array], *sources: Node, **settings: Hashable) -> Node:
        """The constant `pack(*values of sources, **settings)`, which is made once and held."""
        recipe = functools.partial(pack, **settings)
        return self.cached((pack, sources, *settings.items()), lambda: computed(recipe, *sources))

    def packed_constants(self) -> list[Node]:
        return [x for x in self._cache.values() if isinstance(x, Node) and x.is_constant]

    def for_other_weights(self) -> "Context":
        """A copy with our options, arenas and tuned choices, and nothing made of weights."""
        other = copy.copy(self)
        other.notes, other.graphs, other.inspected, other._cache = [], [], [], {}
        return other

    def on_trial(self) -> "Context":
        """A copy that shares what we have, and keeps what it makes to itself."""
        trial = copy.copy(self)
        trial.graphs, trial._cache = list(self.graphs), dict(self._cache)
        return trial
