"""From texts to ids.

The library only splits a text. Cutting it and adding the special tokens are done here: a request
may choose how it is cut, and the library would keep every combination of the parts that it cut off.
"""

import reprlib
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusion_backend.calling.text import CLASSIFY, EMBED, RERANK, TextSpec
from fusion_backend.errors import ArtifactError, FusionError, InputError, suggest
from fusion_backend.graph import Array

Item: TypeAlias = tuple[str] | tuple[str, str]  # a text, or a pair

_LEAST_WINDOW = 1 << 16  # characters: a text of no more is always split whole
_TAKES: dict[str, tuple[tuple[int, ...], str]] = {
    EMBED: ((1,), "a text"),
    RERANK: ((2,), "a pair of texts"),
    CLASSIFY: ((1, 2), "a text or a pair of texts"),
}


class TooLongError(InputError):
    """A text is past a limit, and may not be cut."""


class Tokens(NamedTuple):
    """The tokens of some items, end to end."""

    ids: Array
    types: Array
    offsets: Array  # where each item starts, and where the last one ends
    prompts: Array  # for each item, how many of its first tokens are the prompt's


class Reading(NamedTuple):
    """How a call wants its texts read."""

    prompt_name: str | None = None
    truncate: bool = True
    cuts_left: bool | None = None  # None leaves it to the model
    most_characters: int | None = None  # that are split in search of a text's tokens


class _Run(NamedTuple):
    """A stretch of an item's tokens: those of one of its texts, or special ones."""

    text: int | None
    type: int
    ids: list[int]


class Tokenizer:
    """For any number of threads."""

    def __init__(self, spec: TextSpec) -> None:
        try:
            import tokenizers
        except ImportError:
            raise FusionError(
                "a model of texts needs tokenizers: pip install 'fusion-backend[serve]'"
            ) from None
        self.spec = spec
        self._library: Any = tokenizers.Tokenizer.from_buffer(spec.tokenizer)
        self._library.no_truncation()
        self._library.no_padding()
        self._templates = {size: self._template(size) for size in _TAKES[spec.task][0]}
        self._room = {
            size: spec.max_tokens - sum(len(run.ids) for run in runs if run.text is None)
            for size, runs in self._templates.items()
        }
        if min(self._room.values()) < 1:
            raise ArtifactError(f"a limit of {spec.max_tokens} tokens leaves no room for a text")
        self._window = max(_LEAST_WINDOW, 16 * spec.max_tokens)

    def _template(self, size: int) -> list[_Run]:
        found = self._library.encode(*"ab"[:size])
        tokens = zip(found.sequence_ids, found.type_ids, found.ids, strict=True)
        runs = groupby(tokens, lambda token: token[:2])
        return [_Run(text, kind, [token[2] for token in run]) for (text, kind), run in runs]

    def read_items(self, given: Iterable[Any]) -> list[Item]:
        """Checks that each is a text or a pair, as the model takes them."""
        sizes, wanted = _TAKES[self.spec.task]
        items = []
        for index, each in enumerate(given):
            item: Any = tuple(each) if isinstance(each, list | tuple | np.ndarray) else (each,)
            if len(item) not in sizes or not all(isinstance(text, str) for text in item):
                raise InputError(f"input {index} is {reprlib.repr(each)}; expected {wanted}")
            items.append(item)
        return items

    def encode(self, items: Sequence[Item], reading: Reading, first: int = 0) -> Tokens:
        """`first` is the number by which an error calls the first item."""
        prompt = self._prompt(reading.prompt_name)
        cuts_left = self.spec.cuts_left if reading.cuts_left is None else reading.cuts_left
        known: dict[str, list[int]] = {}  # a query comes with each of its passages
        ids: list[int] = []
        types: list[int] = []
        offsets = [0]
        for number, item in enumerate(items, first):
            texts = (prompt + item[0], *item[1:])
            for text in texts:
                if text not in known:
                    known[text] = self._split(text, number, cuts_left, reading.most_characters)
            parts, room = [known[text] for text in texts], self._room[len(item)]
            if sum(lengths := [len(part) for part in parts]) > room:
                if not reading.truncate:
                    raise TooLongError(
                        f"input {number} is past the model's limit of {self.spec.max_tokens} "
                        "tokens, and truncate is off"
                    )
                kept = zip(parts, _longest_first(lengths, room), strict=True)
                parts = [x[len(x) - count :] if cuts_left else x[:count] for x, count in kept]
            for run in self._templates[len(item)]:
                ids += (part := run.ids if run.text is None else parts[run.text])
                types += [run.type] * len(part)
            offsets.append(len(ids))
        prompts = [self.spec.prompt_tokens.get(prompt, 0)] * len(items)
        return Tokens(*(np.array(x, np.int64) for x in (ids, types, offsets, prompts)))

    def _prompt(self, name: str | None) -> str:
        prompts = self.spec.prompts
        if name is not None and name not in prompts:
            hint = suggest(name[:100], prompts) if prompts else "It has none."
            raise InputError(f"the model has no prompt {reprlib.repr(name)}. {hint}")
        return self.spec.default_prompt if name is None else prompts[name]

    def _split(self, text: str, number: int, cuts_left: bool, most: int | None) -> list[int]:
        """Splitting takes hundreds of bytes a character, so a huge text is read only in part."""
        window = self._window
        while True:
            part = text[-window:] if cuts_left else text[:window]
            try:
                part.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"input {number} is not valid Unicode: {error.reason}") from None
            # The form for batches is the one that lets go of the GIL.
            (found,) = self._library.encode_batch_fast([part], add_special_tokens=False)
            ids: list[int] = found.ids
            if len(part) == len(text) or len(ids) > 2 * self.spec.max_tokens:
                return ids
            if most is not None and 2 * window > most:
                raise TooLongError(
                    f"input {number} has few tokens in {window} characters, past which no more "
                    "of a text is read"
                )
            window *= 2


def _longest_first(lengths: Sequence[int], room: int) -> Sequence[int]:
    """How many tokens each text keeps. The longer of a pair gives way, and gets an odd one."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return (room - shorter, shorter) if lengths[0] > lengths[1] else (shorter, room - shorter)
