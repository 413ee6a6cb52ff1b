"""Whether a model that walks a mapping, or its `**kwargs`, depends on the order of the keys."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend.calling.arguments import same_value
from fusion_backend.calling.results import open_container
from fusion_backend.calling.tensors import to_array
from fusion_backend.checking.closeness import is_close
from fusion_backend.importers.torch.example import Shuffle
from fusion_backend.importers.torch.tracing import Tracer

_SHUFFLES: tuple[Shuffle, ...] = (
    lambda keys: keys[::-1],
    lambda keys: keys[1:] + keys[:1],
    lambda keys: keys[-1:] + keys[:-1],
)


def order_sensitive(tracer: Tracer) -> set[str]:
    """The mappings of `Example.walked` whose order changes eager's answer, or makes it fail."""
    if not (names := tracer.example.walked()):
        return set()
    tensors = list(_made_distinct(tracer.example.tensors))

    def agrees(name: str, shuffle: Shuffle) -> bool:
        try:
            expected = tracer.run(tensors)
            with tracer.example.shuffled(name, shuffle):
                return _same(tracer.run(tensors), expected)
        except Exception:
            return False

    return {name for name in names if not all(agrees(name, x) for x in _SHUFFLES)}


def _made_distinct(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Swapping equal tensors would show nothing, so every other one becomes `x == 0`."""
    seen = Counter[Hashable]()
    for x in tensors:
        content = x.dtype, x.shape, hash(to_array(x).tobytes())
        yield (x == 0).to(x.dtype) if seen[content] % 2 else x
        seen[content] += 1


def _same(first: Any, second: Any) -> bool:
    """The keys of a result may come in any order."""
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and is_close(first, second)
    opened = open_container(first), open_container(second)
    if opened[0] is None or opened[1] is None:
        return same_value(first, second)
    ours, theirs = opened[0][2], opened[1][2]
    return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in ours)
