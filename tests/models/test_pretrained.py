"""Published models at full size. They download about 2 GB, so they run only when asked for:

    FUSION_TEST_PRETRAINED=1 pytest tests/models/test_pretrained.py -s

With -s each prints its largest error, as a share of its output's largest value.
"""

import csv
import os
from pathlib import Path

import pytest
import torch
import transformers as hf

from fusion_backend.testing import check_fusion
from tests.helpers import randomise
from tests.models.mobilenet import mobilenet_v2
from tests.models.tools import ATTENTION, CONV, TOLERANCE

pytestmark = pytest.mark.skipif(
    not os.environ.get("FUSION_TEST_PRETRAINED"), reason="FUSION_TEST_PRETRAINED is not set"
)

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SST2 = Path(os.environ.get("FUSION_TEST_SST2", Path(__file__).parents[3] / "shared/data/sst2"))
SENTENCES = ["Yes.", "The film is a slow, dull mess.", "A warm and clever story, well told. " * 9]


def check(name, model, calls, expect):
    example, *others = calls
    fast = check_fusion(
        model.eval(), None, example, expect=expect, other_inputs=others, tolerance=TOLERANCE
    )
    with torch.no_grad():
        pairs = [(fast(**call), model(**call)) for call in others]
    firsts = [(x, y) if torch.is_tensor(x) else (x[0], y[0]) for x, y in pairs]
    print(f"\n{name}: {max((x - y).abs().max() / y.abs().max() for x, y in firsts):.1e}")
    return fast


def tokenized(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = [SENTENCES[1:2], SENTENCES[:1], SENTENCES, SENTENCES[:2] * 4]
    return [dict(tokenizer(batch, padding=True, return_tensors="pt")) for batch in batches]


def pictures(keyword, sizes):
    torch.manual_seed(0)
    return [{keyword: torch.randn(batch, 3, *size)} for batch, *size in sizes]


FREE_SIZES = [(1, 224, 224), (2, 224, 224), (1, 160, 256), (3, 97, 131)]
FIXED_SIZES = [(batch, 224, 224) for batch in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("name", "kind", "attention", "layers"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, "sdpa", 6),
        (SENTIMENT, hf.AutoModelForSequenceClassification, "sdpa", 6),
        ("google-bert/bert-base-uncased", hf.AutoModel, "sdpa", 12),
        ("google-bert/bert-base-uncased", hf.AutoModel, "eager", 12),
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM, "sdpa", 6),
    ],
)
def test_text(name, kind, attention, layers):
    model = kind.from_pretrained(name, attn_implementation=attention)
    check(f"{name}, {attention}", model, tokenized(name), {ATTENTION: layers})


@pytest.mark.parametrize(
    ("name", "sizes", "expect"),
    [
        ("microsoft/resnet-50", FREE_SIZES, {CONV: 53}),
        ("google/vit-base-patch16-224", FIXED_SIZES, {ATTENTION: 12}),
    ],
)
def test_images(name, sizes, expect):
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    check(name, model, pictures("pixel_values", sizes), expect)


def test_mobilenet_with_seeded_weights():
    check("MobileNetV2", randomise(mobilenet_v2()), pictures("input", FREE_SIZES), {CONV: 52})


@pytest.mark.skipif(not (SST2 / "dev.tsv").exists(), reason="FUSION_TEST_SST2 has no dev.tsv")
def test_every_label_of_sst2_is_eagers():
    with (SST2 / "dev.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        sentences = [row["text"] for row in rows]
    tokenizer = hf.AutoTokenizer.from_pretrained(SENTIMENT)
    model = hf.AutoModelForSequenceClassification.from_pretrained(SENTIMENT).eval()
    batches = [
        tokenizer(sentences[start : start + 32], padding=True, return_tensors="pt")
        for start in range(0, len(sentences), 32)
    ]
    fast = check_fusion(model, None, batches[0], expect={ATTENTION: 6}, tolerance=TOLERANCE)
    with torch.no_grad():
        ours, eagers = (torch.cat([run(**x).logits for x in batches]) for run in (fast, model))
    print(f"\nSST-2: {(ours - eagers).abs().max() / eagers.abs().max():.1e}")
    assert len(ours) == 872
    assert torch.equal(ours.argmax(1), eagers.argmax(1))
