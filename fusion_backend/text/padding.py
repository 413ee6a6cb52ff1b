"""From ids to the rectangles that a graph takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fusion_backend.calling.interface import Interface
from fusion_backend.calling.text import TOKEN_INPUTS
from fusion_backend.errors import OptionError
from fusion_backend.graph import Array
from fusion_backend.text.tokens import Reading, Tokenizer, Tokens

_CALL_TOKENS = 32  # the padding that takes as long as one more call does
_MOST_TOKENS = 4096  # in a rectangle of several texts: a larger one is no faster


def groups(lengths: Array, skips_padding: bool = False) -> Iterator[Array]:
    """The indices of texts that are near enough in length to be padded to one.

    A model that skips padding only looks it up, so for that one any lengths are near enough.
    """
    order = np.argsort(-lengths, kind="stable")
    descending, start, padding = lengths[order].tolist(), 0, 0
    for index, length in enumerate(descending):
        padding += descending[start] - length
        is_full = (index + 1 - start) * descending[start] > _MOST_TOKENS
        if index > start and (is_full or (padding > _CALL_TOKENS and not skips_padding)):
            yield order[start:index]
            start, padding = index, 0
    if descending:
        yield order[start:]


def padded(tokens: Tokens, rows: Array, names: Sequence[str], pad_id: int) -> list[Array]:
    """The inputs of those names for those texts, padded on the right."""
    starts = tokens.offsets[rows, None]
    lengths = tokens.offsets[rows + 1, None] - starts
    positions = np.arange(max(lengths.max(), 1))
    mask = positions < lengths
    places = (starts + positions)[mask]
    ids, types = np.full(mask.shape, pad_id), np.zeros(mask.shape, np.int64)
    ids[mask], types[mask] = tokens.ids[places], tokens.types[places]
    pooled = mask & (positions >= tokens.prompts[rows, None])
    inputs = dict(zip(TOKEN_INPUTS, (ids, mask, types, pooled), strict=True))
    return [inputs[name].astype(np.int64, copy=False) for name in names]


def calibration_batches(interface: Interface, texts: Iterable[Any]) -> list[dict[str, Array]]:
    """Texts or pairs, as the keyword arguments of some calls with little padding."""
    if isinstance(texts, str):
        raise OptionError("calib_data must be a list of texts, and not one text")
    assert interface.text is not None
    tokenizer, names = Tokenizer(interface.text), [spec.name for spec in interface.limits.inputs]
    tokens = tokenizer.encode(tokenizer.read_items(texts), Reading())
    return [
        dict(zip(names, padded(tokens, rows, names, interface.text.pad_id), strict=True))
        for rows in groups(np.diff(tokens.offsets))
    ]
