"""Inputs for the models. They are NumPy arrays, as making them must wake no thread pool."""

import csv
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from bench.models import DENSE_COLUMNS

Arguments = tuple[Any, ...]

SENTENCE_FILE = Path("sst2/dev.tsv")
PASSAGE_FILE = Path("xquad/xquad.en.json")
IMAGE_FOLDER = Path("images")
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
PADDING = 3
REPLAY_BATCHES = 48
REPLAY_LARGEST_BATCH = 64
RANKER_ROWS, USER_COLUMNS, ITEM_COLUMNS, HISTORY = 100_000, 20, 10, 50


def normal(rng: Generator, shape: tuple[int, ...]) -> Arguments:
    return (rng.standard_normal(shape, dtype=np.float32),)


def dense_and_ids(rng: Generator, batch: int, table_rows: Sequence[int]) -> Arguments:
    ids = rng.integers(table_rows, size=(batch, len(table_rows)))
    return (*normal(rng, (batch, DENSE_COLUMNS)), ids)


def float_rows(rng: Generator, batch: int, table_rows: Sequence[int]) -> Arguments:
    dense, ids = dense_and_ids(rng, batch, table_rows)
    return (np.concatenate([ids, dense], axis=1, dtype=np.float32),)


def named_columns(rng: Generator, batch: int, table_rows: Sequence[int]) -> Arguments:
    dense, ids = dense_and_ids(rng, batch, table_rows)
    columns = {f"I{index}": column.copy() for index, column in enumerate(dense.T)}
    columns |= {f"C{index}": column.copy() for index, column in enumerate(ids.T)}
    return (columns,)


def tokens(rng: Generator, batch: int, length: int, vocabulary: int = 30522) -> Arguments:
    # Some padding, or a tracer would record the shortcut that models take for a full mask.
    mask = np.ones((batch, length), dtype=np.int64)
    mask[:, -PADDING:] = 0
    return rng.integers(vocabulary, size=(batch, length)), mask


def token_pairs(rng: Generator, batch: int, length: int) -> Arguments:
    ids, mask = tokens(rng, batch, length)
    return ids, mask, mask * (np.arange(length) >= length // 4)


def one_user(rng: Generator, candidates: int) -> Arguments:
    """A user and a history, repeated beside each candidate."""
    history = rng.integers(1, RANKER_ROWS, size=(1, HISTORY))
    history[:, rng.integers(5, HISTORY + 1) :] = 0
    user, items = (
        rng.integers(RANKER_ROWS, size=size)
        for size in ((1, USER_COLUMNS), (candidates, ITEM_COLUMNS))
    )
    return user.repeat(candidates, 0), history.repeat(candidates, 0), items


def read_sentences(data: Path) -> list[str]:
    """The first column of SST-2's development set, below its header."""
    with (data / SENTENCE_FILE).open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row[0] for row in rows[1:] if row]


def sentence_batches(data: Path, tokenizer_name: str) -> list[Arguments]:
    """Real sentences, padded to each batch's longest. As in a server, most batches are small."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    sentences = read_sentences(data)
    rng = np.random.default_rng(0)
    batches = []
    for size in rng.permutation(np.geomspace(1, REPLAY_LARGEST_BATCH, REPLAY_BATCHES).round()):
        texts = rng.choice(sentences, int(size)).tolist()
        encoded = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        batches.append((encoded["input_ids"], encoded["attention_mask"]))
    return batches


def sentences_by_32(data: Path, tokenizer_name: str, by_length: bool = False) -> list[Arguments]:
    """The first 256 sentences, as they come or sorted by their length."""
    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(tokenizer_name), read_sentences(data)[:256]
    texts = sorted(texts, key=len) if by_length else texts
    batches = (texts[start : start + 32] for start in range(0, len(texts), 32))
    encoded = (tokenizer(x, padding=True, truncation=True, return_tensors="np") for x in batches)
    return [(x["input_ids"], x["attention_mask"]) for x in encoded]


def questions_by_8(data: Path, tokenizer_name: str) -> list[Arguments]:
    """Four questions of XQuAD, each against eight of its passages."""
    from transformers import AutoTokenizer

    articles = json.loads((data / PASSAGE_FILE).read_text(encoding="utf-8"))["data"]
    pairs = [(x["qas"][0]["question"], x["context"]) for a in articles for x in a["paragraphs"]]
    tokenizer, rng, calls = AutoTokenizer.from_pretrained(tokenizer_name), random.Random(0), []
    for _ in range(4):
        texts = [rng.choice(pairs)[0]] * 8, [passage for _, passage in rng.sample(pairs, 8)]
        x = tokenizer(*texts, padding=True, truncation=True, return_tensors="np")
        calls.append((x["input_ids"], x["attention_mask"], x["token_type_ids"]))
    return calls


def passages(data: Path, count: int, length: int, tokenizer_name: str) -> Arguments:
    """Real text, cut into rows of one length with the padding that `tokens` has."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    texts = [" ".join(group) for group in np.array_split(read_sentences(data), count)]
    encoded = tokenizer(texts, truncation=True, max_length=length - PADDING)
    padded = tokenizer.pad(encoded, padding="max_length", max_length=length, return_tensors="np")
    return padded["input_ids"], padded["attention_mask"]


def photographs(data: Path, count: int) -> Arguments:
    """The first of a folder of 224 x 224 pictures, normalised as ImageNet's models expect."""
    from PIL import Image

    paths = sorted((data / IMAGE_FOLDER).glob("*.jpg"))[:count]
    if len(paths) < count:
        raise ValueError(f"{data / IMAGE_FOLDER} has {len(paths)} .jpg files; {count} are needed")
    pixels = np.stack([Image.open(path).convert("RGB") for path in paths]) / np.float32(255)
    return (((pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION).transpose(0, 3, 1, 2).copy(),)
