"""A model of texts, as a server runs it. Its queue holds tokens, which batch as ragged bags do."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.calling.text import RERANK, TextSpec
from fusion_backend.errors import InputError
from fusion_backend.graph import Array, Dim
from fusion_backend.graph.bags import Bags
from fusion_backend.serving.costs import Cost, Costs
from fusion_backend.serving.exchange import Exchange
from fusion_backend.serving.layout import Layout
from fusion_backend.serving.refusal import Refusal
from fusion_backend.serving.tensors import BYTES, Signature
from fusion_backend.text.model import TextModel
from fusion_backend.text.tokens import Item, Reading, Tokenizer, Tokens, TooLongError

LAYOUT = Layout([Bags(Tokens._fields.index("offsets"), values=(0, 1), closed=True)])

_ON_THE_LOOP = 2000  # characters, which take about half a millisecond to split
_CHUNK = 50_000  # characters that are split in one turn on the thread
_CHARACTERS_PER_TOKEN = 4  # in English; other scripts have fewer
_BYTES_PER_CHARACTER = 256  # that splitting takes

_thread = ThreadPoolExecutor(1, "fusion-tokens")


class TextCalls:
    """The parts of a served `Model`."""

    def __init__(self, fused: TextModel) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's
        self._fused, self.tokenizer = fused, fused._tokenizer
        spec, graph, texts = fused._spec, fused.symbol._graph, Dim("texts")
        inputs = [TensorSpec("text", BYTES, (texts,))]
        if spec.task == RERANK:
            inputs.insert(0, TensorSpec("query", BYTES, (Dim("queries"),)))
        outputs = [TensorSpec(x.name, "float32", (texts, *x.shape[1:])) for x in fused.outputs]
        self.signature = Signature(inputs, outputs)
        longest = fused._interface.limits.check(
            [np.broadcast_to(np.int64(0), (1, spec.max_tokens))] * len(fused.inputs)
        )
        self._one_text = Costs(graph, graph.outputs).at(longest)

    def run(self, tensors: list[Array]) -> list[Array]:
        return self._fused._run_tokens(Tokens(*tensors))

    def check(self, tensors: list[Array]) -> Cost:
        tokens, (_, peak_bytes, answer_bytes) = Tokens(*tensors), self._one_text
        count, rows = len(tokens.ids), len(tokens.prompts)
        return Cost(
            count, peak_bytes * count // self.tokenizer.spec.max_tokens, answer_bytes * rows
        )


def items_of(tensors: Sequence[Array]) -> list[Item]:
    """From the inputs of the signature. One query serves for all texts."""
    texts = tensors[-1].tolist()
    if len(tensors) == 1:
        return [(text,) for text in texts]
    queries = tensors[0].tolist()
    if len(queries) not in (1, len(texts)):
        raise InputError(f"input 'query' has {len(queries)} texts; expected 1 or {len(texts)}")
    return list(zip(queries * len(texts) if len(queries) == 1 else queries, texts, strict=True))


def guess_tokens(spec: TextSpec, items: Sequence[Item]) -> int:
    return sum(
        [min(sum(map(len, item)) // _CHARACTERS_PER_TOKEN, spec.max_tokens) for item in items]
    )


def nbytes(items: Sequence[Item]) -> int:
    return sum(map(sys.getsizeof, {text for item in items for text in item}))


async def tokenize(
    tokenizer: Tokenizer, items: Sequence[Item], reading: Reading, exchange: Exchange
) -> list[Array]:
    """Much text is split on a thread, by turns with that of other requests."""
    reading = reading._replace(most_characters=exchange.budget.limit // _BYTES_PER_CHARACTER)
    sizes = [sum(map(len, item)) + 16 for item in items]  # an item itself takes some time too
    try:
        if sum(sizes) <= _ON_THE_LOOP:
            return list(tokenizer.encode(items, reading))
        exchange.hold(held := nbytes(items))
        parts, loop = [], asyncio.get_running_loop()
        for start, stop in _chunks(sizes):
            chunk = items[start:stop]
            parts.append(
                await loop.run_in_executor(_thread, tokenizer.encode, chunk, reading, start)
            )
            exchange.check()
            exchange.hold(held := held + 2 * parts[-1].ids.nbytes)
        return LAYOUT.join(parts)
    except TooLongError as error:
        raise Refusal(413, str(error)) from None


def _chunks(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    stops = np.flatnonzero(np.diff(np.cumsum(sizes) // _CHUNK)) + 1
    return zip([0, *stops.tolist()], [*stops.tolist(), len(sizes)], strict=True)
