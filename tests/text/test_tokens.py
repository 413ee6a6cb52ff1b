"""Our cutting and framing of tokens against the library's own."""

import itertools

import numpy as np
import pytest

import fusion_backend as fb
from fusion_backend.calling.text import CLASSIFY, EMBED
from fusion_backend.text.padding import groups
from fusion_backend.text.tokens import Reading, Tokenizer, TooLongError
from tests.text.tools import MAX_TOKENS, spec_for, word_pieces


@pytest.mark.parametrize("direction", ["left", "right"])
@pytest.mark.parametrize("limit", [8, 9])
def test_texts_and_pairs_of_every_length_are_cut_as_the_library_cuts_them(limit, direction):
    ours, library = Tokenizer(spec_for(CLASSIFY, max_tokens=limit)), word_pieces()
    library.enable_truncation(limit, direction=direction)
    texts = [" ".join("abcdefghijklmnop"[:count]) for count in range(14)]
    for item in [*itertools.product(texts), *itertools.product(texts, texts)]:
        tokens = ours.encode([item], Reading(cuts_left=direction == "left"))
        wanted = library.encode(*item)
        assert (tokens.ids.tolist(), tokens.types.tolist()) == (wanted.ids, wanted.type_ids), item


@pytest.mark.parametrize("direction", ["left", "right"])
@pytest.mark.parametrize(
    "text", ["ab cd " * 20_000, "a" * 150_000 + " b", " " * 70_000 + "c d"], ids=range(3)
)
def test_a_huge_text_gives_the_tokens_of_the_whole(text, direction):
    (library := word_pieces()).enable_truncation(MAX_TOKENS, direction=direction)
    tokens = Tokenizer(spec_for(EMBED)).encode([(text,)], Reading(cuts_left=direction == "left"))
    assert tokens.ids.tolist() == library.encode(text).ids


def test_the_search_for_tokens_has_a_limit():
    tokenizer, reading = Tokenizer(spec_for(EMBED)), Reading(most_characters=100_000)
    assert len(tokenizer.encode([("a " * 10**7,)], reading).ids) == MAX_TOKENS
    with pytest.raises(TooLongError, match="input 0 has few tokens"):
        tokenizer.encode([(" " * 10**7,)], reading)


def test_a_text_is_refused_only_past_the_limit():
    tokenizer, reading = Tokenizer(spec_for(EMBED)), Reading(truncate=False)
    with pytest.raises(fb.InputError, match="input 1 is past the model's limit of 24 tokens"):
        tokenizer.encode([("a " * 22,), ("a " * 23,)], reading)


def test_every_text_is_in_one_group_and_a_long_one_pads_no_crowd():
    lengths = np.array([5] * 60 + [500] + [6] * 900)
    found = list(groups(lengths))
    assert sorted(np.concatenate(found)) == list(range(len(lengths)))
    assert sum(len(rows) * lengths[rows].max() for rows in found) < 1.5 * lengths.sum()
