"""Small models of texts that need no hub."""

import string
from dataclasses import replace

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn

import fusion_backend as fb
from fusion_backend.calling.text import CLASSIFY, EMBED, RERANK, TextSpec
from tests.helpers import randomise

MAX_TOKENS = 24
LETTERS = [*string.ascii_lowercase, *string.digits]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{x}" for x in LETTERS), *"漢🙂:.,?"]
TEXTS = ["a cat", "", "Ünï 漢字 🙂", "\0\t\x1b[0m\r\n", "[SEP] x", "far too long, " * 9, "b"]
LABELS = {EMBED: (), RERANK: ("LABEL_0",), CLASSIFY: ("no", "maybe", 'say "yes"')}


def word_pieces():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.add_special_tokens(WORDS[:4])
    return tokenizer


def spec_for(task, **changes):
    known = {"labels": LABELS[task], "prompts": {"query": "q: "}, "is_normalized": task == EMBED}
    spec = TextSpec(task, word_pieces().to_str().encode(), MAX_TOKENS, pad_id=0, **known)
    return replace(spec, **changes)


class Toy(nn.Module):
    """Each token, its place and its type all show in the answer."""

    def __init__(self, task):
        super().__init__()
        self.task, self.head = task, nn.Linear(8, len(LABELS[task]) or 6)
        self.words, self.types = nn.Embedding(len(WORDS), 8), nn.Embedding(2, 8)

    def forward(self, input_ids, attention_mask, token_type_ids):
        places = torch.arange(input_ids.shape[1])[:, None]
        states = (self.words(input_ids) + self.types(token_type_ids) + places).sin()
        logits = self.head((states * attention_mask[..., None]).sum(1))
        if self.task == EMBED:
            return {"embeddings": nn.functional.normalize(logits)}
        if self.task == RERANK:
            return {"scores": logits[:, 0].sigmoid(), "logits": logits[:, 0]}
        return {"scores": logits.softmax(1), "logits": logits}


def toy(task, **changes):
    example = tuple(torch.ones(3, 5, dtype=torch.int64) for _ in range(3))
    symbol = fb.capture(randomise(Toy(task)), example)
    interface = replace(symbol._interface, text=spec_for(task, **changes))
    return replace(symbol, _interface=interface).bind(threads=1)


@torch.no_grad()
def expected(task, items, output=0, direction="right"):
    """By eager, one item at a time, on the tokens that the library itself cuts and frames."""
    tokenizer, model, rows = word_pieces(), randomise(Toy(task)), []
    tokenizer.enable_truncation(MAX_TOKENS, direction=direction)
    for found in tokenizer.encode_batch(items):
        tensors = (torch.tensor([x]) for x in (found.ids, found.attention_mask, found.type_ids))
        rows.append([*model(*tensors).values()][output])
    return torch.cat(rows).numpy()
