"""Packed sequences, while a model is traced.

Packing sorts the batch and leaves out the padding, to spare a recurrent layer its work. Our layers
take the lengths for that. So a packed sequence is traced with all its parts, and beside them the
padded batch is remembered. Layers and unpacking use that, and parts that nothing reads are dropped.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from fusion_backend._util.torch_internals import version_of
from fusion_backend.importers.torch import patches
from fusion_backend.importers.torch.plain_sizes import Scopes

_PACK, _PAD = rnn.pack_padded_sequence, rnn.pad_packed_sequence


class _Layout(NamedTuple):
    lengths: Tensor  # in the batch's own order
    is_live: Tensor  # [time, batch], in the packed order
    parts: tuple[Tensor, Tensor | None, Tensor | None]  # of a PackedSequence, after its data


class _Packing:
    """The tables are keyed by `id`, and each entry keeps the tensor of its key alive."""

    def __init__(self) -> None:
        self._layouts: dict[int, _Layout] = {}  # by `batch_sizes`
        self._padded: dict[int, tuple[Tensor, int, Tensor]] = {}  # by data, with its version

    def pack(
        self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> PackedSequence:
        padded = (input if batch_first else input.transpose(0, 1)).clone()
        lengths = torch.as_tensor(lengths, dtype=torch.int64).reshape(padded.shape[0]).clone()
        order = None if enforce_sorted else lengths.argsort(descending=True)
        is_live = torch.arange(padded.shape[1])[:, None] < _ordered(lengths, order)
        batch_sizes = is_live.sum(1)[is_live.any(1)]
        parts = batch_sizes, order, None if order is None else order.argsort()
        self._layouts[id(batch_sizes)] = layout = _Layout(lengths, is_live, parts)
        return self._packed(padded, layout)

    def pad(
        self,
        sequence: PackedSequence,
        batch_first: bool = False,
        padding_value: float = 0.0,
        total_length: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        if (layout := self._layout_of(sequence)) is None:
            return _PAD(sequence, batch_first, padding_value, total_length)
        padded, lengths = self._unpacked(sequence, layout), layout.lengths
        is_live = torch.arange(padded.shape[1]) < lengths[:, None]
        padded = padded.where(is_live[(..., *[None] * (padded.dim() - 2))], padding_value)
        if total_length is None:
            padded = patches.up_to_the_longest(padded, is_live.any(0))
        elif total_length != padded.shape[1]:
            # Reading a position by each length raises if one is beyond the total, as eager does.
            lengths = torch.arange(total_length + 1)[lengths]
            amounts = [0, 0] * (padded.dim() - 2) + [0, total_length - padded.shape[1]]
            padded = nn.functional.pad(padded, amounts, value=padding_value)
        return (padded if batch_first else padded.transpose(0, 1)).contiguous(), lengths.clone()

    def taking_packed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def packed_forward(layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
            if (layout := self._layout_of(input)) is None:
                return forward(layer, input, hx)
            axes = 0, int(not layer.batch_first)
            with patches.WithLengths(layout.lengths):
                out, last = forward(layer, self._unpacked(input, layout).transpose(*axes), hx)
            return self._packed(out.transpose(*axes), layout), last

        return packed_forward

    def _layout_of(self, sequence: Any) -> _Layout | None:
        layout = isinstance(sequence, PackedSequence) and self._layouts.get(id(sequence[1]))
        is_same = layout and all(x is y for x, y in zip(layout.parts, sequence[1:], strict=True))
        return layout if layout and is_same else None

    def _packed(self, padded: Tensor, layout: _Layout) -> PackedSequence:
        data = _ordered(padded, layout.parts[1]).transpose(0, 1)[layout.is_live]
        self._padded[id(data)] = data, version_of(data), padded
        return PackedSequence(data, *layout.parts)

    def _unpacked(self, sequence: PackedSequence, layout: _Layout) -> Tensor:
        """[batch, time, ...], with anything in the padding."""
        data = sequence.data
        _, version, padded = self._padded.get(id(data), (None, None, None))
        if padded is not None and version == version_of(data):
            return padded
        places = layout.is_live.flatten().cumsum(0).view_as(layout.is_live) - 1
        return data[_ordered(places.T, sequence.unsorted_indices)]


def _ordered(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(0, order)


@contextlib.contextmanager
def sequences_kept_padded(scopes: Scopes) -> Iterator[None]:
    """The model's files may have imported torch's two functions under names of their own."""
    packing = _Packing()
    with contextlib.ExitStack() as stack:
        for scope in (vars(rnn), *scopes.values()):
            for name, value in list(scope.items()):
                if value is _PACK or value is _PAD:
                    scope[name] = packing.pack if value is _PACK else packing.pad
                    stack.callback(scope.__setitem__, name, value)
        for layer in (nn.LSTM, nn.GRU, nn.RNN):
            forward = packing.taking_packed(layer.forward)
            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield
