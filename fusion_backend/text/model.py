"""A fused model that has its tokenizer."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fusion_backend.calling.tensors import is_tensor
from fusion_backend.calling.text import RERANK
from fusion_backend.errors import InputError
from fusion_backend.graph import Array
from fusion_backend.model import FusedModel
from fusion_backend.text.padding import groups, padded
from fusion_backend.text.tokens import Reading, Tokenizer, Tokens


class TextModel(FusedModel):
    """Called on a text or a pair, or on a list of them. Called on tensors, it is its graph."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self._interface.text is not None
        self._spec = self._interface.text
        self._tokenizer = Tokenizer(self._spec)
        self._names = [spec.name for spec in self.inputs]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or (is_tensor(args[0]) and not _holds_strings(args[0])):
            return super().__call__(*args, **kwargs)
        if unknown := kwargs.keys() - {"prompt_name", "truncate"}:
            raise InputError(f"a call on texts takes prompt_name and truncate, not {min(unknown)}")
        (given,) = args
        is_one = isinstance(given, str | bytes | dict) or not isinstance(given, Iterable)
        if not is_one:
            given = list(given)
            is_one = self._spec.task == RERANK and [*map(type, given)] == [str, str]
        items = self._tokenizer.read_items([given] if is_one else given)
        result = self._run_tokens(self._tokenizer.encode(items, Reading(**kwargs)))[0]
        return result[0] if is_one else result

    def _run_tokens(self, tokens: Tokens) -> list[Array]:
        """Each of `outputs`, with a row for each item."""
        count, places = len(tokens.prompts), self._interface.output_names.values()
        shapes: list[Sequence[Any]] = [spec.shape[1:] for spec in self.outputs]
        results = [np.empty((count, *shape), np.float32) for shape in shapes]
        for rows in groups(np.diff(tokens.offsets), self._program.skips_padding):
            inputs = padded(tokens, rows, self._names, self._spec.pad_id)
            outputs = self._call_flat(inputs)
            for result, place in zip(results, places, strict=True):
                result[rows] = outputs[place.index]
        return results


def _holds_strings(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.dtype.kind in "OTU"
