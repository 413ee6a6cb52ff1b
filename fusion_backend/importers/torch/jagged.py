"""TorchRec's KeyedJaggedTensor as an argument.

It has its keys, its ids end to end, and their lengths. All else in it is a cache of those, which
it fills by reading the lengths into Python. A trace gets one whose caches are filled with tensors.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.calling.arguments import Jagged


def is_jagged(value: Any) -> bool:
    module = sys.modules.get("torchrec.sparse.jagged_tensor")
    return module is not None and isinstance(value, module.KeyedJaggedTensor)


def describe(name: str, value: Any) -> Jagged:
    return Jagged(name, tuple(value.keys()), value.weights_or_none() is not None)


def build(argument: Jagged, lengths: Tensor, values: Tensor, weights: Tensor | None = None) -> Any:
    module, keys = sys.modules["torchrec.sparse.jagged_tensor"], list(argument.keys)
    if not torch.compiler.is_exporting():
        whole = module.KeyedJaggedTensor(keys, values, weights, lengths.flatten())
        whole.sync().to_dict()
        return whole

    rows, batch = lengths.unbind(), lengths.shape[1]
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    # Lengths that do not add up to the number of ids give offsets which no lookup takes. Zeros
    # alone pass, as those are what a server warms a model with.
    offsets = offsets.where((offsets[-1] == values.shape[0]) | (offsets[-1] == 0), -1)
    starts = offsets[:-1].view(len(keys), batch)
    bounds = torch.cat([starts, (starts[:, :1] + lengths.sum(1, keepdim=True))], 1)
    positions, features = torch.arange(values.shape[0]), {}
    for index, key in enumerate(keys):
        own = bounds[index]
        start, stop = own[0], own[-1]
        places = ((positions >= start) & (positions < stop)).nonzero()[:, 0]
        features[key] = module.JaggedTensor(
            values[places],
            None if weights is None else weights[places],
            rows[index],
            (own - start).to(lengths.dtype),
        )

    class Split(module.KeyedJaggedTensor):  # type: ignore[misc,name-defined]
        def to_dict(self, *args: Any, **keywords: Any) -> dict[str, Any]:
            return dict(features)

        def __getitem__(self, key: str) -> Any:
            return features[key]

    return Split(keys, values, weights, lengths.flatten(), offsets.to(lengths.dtype), batch)


def consistent(example: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Lengths and ids of the shapes that `tensors` have, which fit each other and their tables."""
    lengths, values, *weights = tensors
    if lengths.shape[0] != example[0].shape[0] or not lengths.numel():
        return list(tensors)
    lengths = (torch.arange(lengths.numel() + 1) * len(values) // lengths.numel()).diff()
    lengths = lengths.view_as(tensors[0]).to(tensors[0].dtype)
    known = torch.split(example[1], example[0].sum(1).tolist())
    ids = [
        own[torch.arange(count) % len(own)] if len(own) else own.new_zeros(count)
        for own, count in zip(known, lengths.sum(1).tolist(), strict=True)
    ]
    return [lengths, torch.cat(ids), *weights]
