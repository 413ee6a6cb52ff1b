"""A file of texts: one a line, or a JSON list."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from fusion_backend.calling.text import RERANK
from fusion_backend.errors import InputError
from fusion_backend.text.tokens import Item, Tokenizer


def read_texts(tokenizer: Tokenizer, file: str) -> list[Item]:
    """A line for a reranker is a query, a tab and a passage. `-` is stdin."""
    content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file!r} is not UTF-8: {error.reason}, on line {line}") from None
    given: list[Any]
    if file.lower().endswith((".json", ".jsonl")):
        given = _from_json(file, text)
    else:
        given = _lines(text)
        if tokenizer.spec.task == RERANK:
            if lacking := [number for number, line in enumerate(given, 1) if "\t" not in line]:
                raise InputError(f"line {lacking[0]} of {file!r} has no tab after its query")
            given = [line.split("\t", 1) for line in given]
    try:
        return tokenizer.read_items(given)
    except InputError as error:
        raise InputError(f"in {file!r}, {error}") from None


def _lines(text: str) -> list[str]:
    """An empty line is an empty text, so that a line's number is its row's."""
    lines = re.split(r"\r\n|\r|\n", text)
    return lines if lines[-1] else lines[:-1]


def _from_json(file: str, text: str) -> list[Any]:
    try:
        if file.lower().endswith(".jsonl"):
            return [json.loads(line) for line in _lines(text) if line.strip()]
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file!r} is not valid JSON: {error}") from None
    if not isinstance(document, list):
        raise InputError(f"{file!r} must hold a list of texts, or of pairs")
    return document
