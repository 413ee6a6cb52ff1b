"""What is raced: each row is a model at one shape, or on a replay of many shapes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from torch import nn

from bench import inputs, models, recommenders
from bench.inputs import Arguments
from bench.results import INT8_PEERS, PEERS

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SMALL_TABLES = [1000] * 26
MILLION_ROW_TABLES = [1_000_000] * 3 + [1000] * 23
RECHUB_TABLES = [10_000] * 26
DLRM_TABLES = [100_000] * 26
VARIED_CALLS = {"deepfm": 900, "widedeep": 300, "minilm": 80, "rank": 240}
VARIED_CALLS |= {"rank-shared": 120, "deepfm-shared": 900, "din-shared": 120}
SAMPLE_SEED = 1000  # apart from those of the example, the check and the rounds


@dataclass(frozen=True)
class Workload:
    """A model, and how to draw its arguments from a generator and the sizes of a row."""

    build: Callable[[], nn.Module]
    draw: Callable[..., Arguments]
    samples: int = 1024
    """The rows that int8 needs: one half calibrates, and the other is scored."""
    read: Callable[..., Arguments] | None = None
    """Gives real rows in place of drawn ones, from a folder and the sizes."""
    shared: tuple[str, ...] = ()
    """Inputs that repeat one row. This backend gets that row, and its peers get all."""


@dataclass(frozen=True)
class Row:
    workload: str
    sizes: tuple[int, ...]
    replay: Callable[[Path], list[Arguments]] | None = None
    """Gives the calls to time, each once. The sizes are then those of the example alone."""
    tenth: str | None = None
    """The row that does a tenth of this one's work."""
    varied: range | None = None
    """Values of the last size. Up to `VARIED_CALLS` of them are timed, each once."""
    largest: tuple[int, ...] | None = None
    """Sizes with which each engine warms up before a replay."""
    label: str = "replay"

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, self.sizes))
        kind = "varied" if self.varied else self.label if self.replay else sizes
        return f"{self.workload}-{kind}".removesuffix("-")

    def calls(self, data: Path | None) -> list[Arguments]:
        """Those of a replay or of varied sizes. Any other row draws new ones for each round."""
        if not self.varied:
            return self.replay(data) if self.replay and data else []
        rng, draw = np.random.default_rng(SAMPLE_SEED), WORKLOADS[self.workload].draw
        sizes = rng.permutation(self.varied)[: VARIED_CALLS[self.workload]]
        return [draw(rng, *self.sizes[:-1], int(size)) for size in sizes]

    def draw(self, rng: Generator) -> Arguments:
        return WORKLOADS[self.workload].draw(rng, *self.sizes)

    def samples(self, data: Path | None) -> tuple[list[Arguments], list[Arguments]]:
        """Calls at this row's shape: those that calibrate, and others to score."""
        workload, (batch, *others) = WORKLOADS[self.workload], self.sizes
        count = max(workload.samples // batch, 2)
        if data and workload.read:
            arrays = workload.read(data, count * batch, *others)
            calls = list(zip(*(np.split(array, count) for array in arrays), strict=True))
        else:
            rng = np.random.default_rng(SAMPLE_SEED)
            calls = [self.draw(rng) for _ in range(count)]
        return calls[::2], calls[1::2]


def wide_and_deep(table_rows: list[int]) -> Workload:
    return Workload(
        lambda: models.randomised(models.WideDeep(table_rows)),
        partial(inputs.float_rows, table_rows=table_rows),
    )


def rechub(architecture: str) -> Workload:
    return Workload(
        partial(models.rechub, architecture, RECHUB_TABLES),
        partial(inputs.named_columns, table_rows=RECHUB_TABLES),
    )


def of_rechub(architecture: str, one_user: bool = False) -> Workload:
    shared = recommenders.user_columns(architecture) if one_user else ()
    return Workload(
        partial(recommenders.build, architecture),
        partial(recommenders.columns, architecture=architecture, shared=shared),
        shared=tuple(f"x.{name}" for name in shared),
    )


def one_layer(build: Callable[[], nn.Module]) -> Workload:
    return Workload(build, lambda rng, *sizes: (rng.integers(models.FEW_TOKENS, size=sizes),))


def text(name: str, task: str = "", **options: str) -> Workload:
    build = partial(models.pretrained, name, task, **options)
    return Workload(build, inputs.tokens, 96, partial(inputs.passages, tokenizer_name=name))


def vision(build: Callable[[], nn.Module]) -> Workload:
    return Workload(
        build, lambda rng, batch: inputs.normal(rng, (batch, 3, 224, 224)), 240, inputs.photographs
    )


WORKLOADS = {
    "widedeep": wide_and_deep(SMALL_TABLES),
    "widedeep-million": wide_and_deep(MILLION_ROW_TABLES),
    "widedeep-260tables": wide_and_deep(SMALL_TABLES * 10),
    "deepfm": rechub("DeepFM"),
    "rechub-widedeep": rechub("WideDeep"),
    "dcn": rechub("DCN"),
    "dlrm": Workload(
        lambda: models.randomised(models.DLRM(DLRM_TABLES)),
        partial(inputs.dense_and_ids, table_rows=DLRM_TABLES),
    ),
    "retrieval": Workload(
        partial(models.Retrieval, 1_000_000, 64, 100),
        lambda rng, batch: inputs.normal(rng, (batch, 64)),
    ),
    "gru4rec": Workload(
        partial(models.gru4rec, 100_000, 64),
        lambda rng, batch, length: (
            rng.integers(100_000, size=batch),
            rng.integers(100_000, size=(batch, length)),
        ),
    ),
    "tagger": Workload(
        lambda: models.randomised(models.Tagger(30_000, 128, 17)),
        lambda rng, batch, length: (rng.integers(30_000, size=(batch, length)),),
    ),
    "minilm": text(MINILM),
    "embed": Workload(
        partial(models.pretrained, MINILM, head=models.MeanPooled),
        inputs.tokens,
        96,
        partial(inputs.passages, tokenizer_name=MINILM),
    ),
    "rerank": Workload(
        partial(models.pretrained, RERANKER, "ForSequenceClassification", models.Logits),
        inputs.token_pairs,
    ),
    "rank": Workload(
        lambda: models.randomised(
            models.Ranker(inputs.RANKER_ROWS, inputs.USER_COLUMNS, inputs.ITEM_COLUMNS)
        ),
        inputs.one_user,
    ),
    "distilbert": text(DISTILBERT, "ForSequenceClassification"),
    "bert-sdpa": text(BERT, attn_implementation="sdpa"),
    "bert-eager": text(BERT, attn_implementation="eager"),
    "distilgpt2": Workload(
        partial(models.pretrained, "distilbert/distilgpt2", "ForCausalLM", use_cache=False),
        partial(inputs.tokens, vocabulary=50257),
    ),
    "encoder": Workload(
        partial(models.transformer_encoder, 256),
        lambda rng, batch, length: inputs.normal(rng, (batch, length, 256)),
    ),
    "resnet50": vision(partial(models.pretrained, "microsoft/resnet-50", "ForImageClassification")),
    "vit": vision(
        partial(models.pretrained, "google/vit-base-patch16-224", "ForImageClassification")
    ),
    "mobilenetv2": vision(models.mobilenet_v2),
    "causal": one_layer(models.causal_layer),
    "windowed": one_layer(models.windowed_layer),
    "deepfm-shared": of_rechub("DeepFM", one_user=True),
    "din-shared": of_rechub("DIN", one_user=True),
    **{f"rechub.{name}": of_rechub(name) for name in recommenders.COLUMNS},
}
WORKLOADS["rank-shared"] = replace(WORKLOADS["rank"], shared=("user", "history"))


def batches(workload: str, *sizes: int) -> list[Row]:
    return [Row(workload, (size,)) for size in sizes]


_BY_32 = partial(inputs.sentences_by_32, tokenizer_name=MINILM)
_BY_8 = partial(inputs.questions_by_8, tokenizer_name=RERANKER)

# Each set names its rows, and the engines that run them unless others are asked for.
SETS: dict[str, tuple[list[Row], tuple[str, ...]]] = {
    "headline": (
        [
            *batches("widedeep", 1, 16, 256, 1024),
            *batches("widedeep-million", 256),
            *batches("deepfm", 1, 512),
            *batches("dlrm", 1, 256),
            Row("minilm", (1, 32)),
            Row("minilm", (8, 128)),
            Row("minilm", (4, 24), partial(inputs.sentence_batches, tokenizer_name=MINILM)),
            *batches("resnet50", 1, 8),
        ],
        ("fusion", "fusion-tuned", "eager", *PEERS),
    ),
    "varied": (
        [
            Row("deepfm", (512,), varied=range(100, 1001), largest=(1000,)),
            Row("widedeep", (256,), varied=range(100, 1001), largest=(1000,)),
            Row("minilm", (1, 32), varied=range(4, 513), largest=(1, 512)),
            Row("rank", (256,), varied=range(100, 601), largest=(600,)),
        ],
        ("fusion", "onnxruntime", "openvino"),
    ),
    "texts": (
        [
            Row("embed", (4, 24), _BY_32, largest=(32, 64), label=""),
            Row(
                "embed", (4, 24), partial(_BY_32, by_length=True), largest=(32, 64), label="sorted"
            ),
            Row("rerank", (4, 24), _BY_8, largest=(8, 512), label=""),
        ],
        ("fusion", "onnxruntime", "openvino", "ctranslate2"),
    ),
    "retrieval": (
        [
            *batches("retrieval", 1, 16),
            *(Row("gru4rec", (batch, 50)) for batch in (1, 256)),
            *(Row("tagger", (batch, 32)) for batch in (1, 256)),
        ],
        ("fusion", "eager", "onnxruntime"),
    ),
    "shared": (
        [
            Row("rank-shared", (256,), varied=range(100, 601), largest=(600,)),
            Row("deepfm-shared", (512,), varied=range(100, 1001), largest=(1000,)),
            Row("din-shared", (512,), varied=range(100, 1001), largest=(1000,)),
        ],
        ("fusion", "onnxruntime", "openvino"),
    ),
    "rechub": (
        [
            Row(f"rechub.{name}", (8 if name in recommenders.GENERATIVE else 256,))
            for name in recommenders.COLUMNS
        ],
        ("fusion", "onnxruntime", "openvino"),
    ),
    "masks": (
        [
            Row("causal", (1, 4096)),
            Row("windowed", (1, 400)),
            Row("windowed", (1, 4000), tenth="windowed-1x400"),
        ],
        ("fusion", "eager"),
    ),
    "scaling": (
        [
            Row("widedeep", (256,)),
            Row("widedeep", (2560,), tenth="widedeep-256"),
            Row("widedeep-260tables", (256,), tenth="widedeep-256"),
        ],
        ("fusion", "eager"),
    ),
    "models": (
        [
            *batches("rechub-widedeep", 1, 512),
            *batches("dcn", 1, 512),
            Row("distilbert", (4, 64)),
            Row("bert-sdpa", (1, 128)),
            Row("bert-eager", (1, 128)),
            Row("distilgpt2", (1, 64)),
            Row("encoder", (4, 64)),
            *batches("vit", 1),
            *batches("mobilenetv2", 1),
        ],
        ("fusion", "eager"),
    ),
    "precision": (
        [Row("widedeep", (256,)), Row("minilm", (8, 128)), *batches("resnet50", 1, 8)],
        ("fusion", "fusion-bf16", "fusion-f16", "inductor-bf16", "openvino-bf16"),
    ),
    "int8": (
        [
            *batches("widedeep", 1, 256),
            *batches("deepfm", 512),
            *batches("dlrm", 256),
            Row("minilm", (1, 32)),
            Row("minilm", (8, 128)),
            *batches("resnet50", 1, 8),
        ],
        ("fusion", "fusion-int8", *INT8_PEERS),
    ),
    "compile": (
        [*batches("widedeep", 1, 256), Row("minilm", (1, 32)), Row("minilm", (8, 128))],
        ("fusion-compile", "eager"),
    ),
}

ROWS = {row.name: row for rows, _ in SETS.values() for row in rows}


def select(words: Iterable[str]) -> dict[str, list[str]]:
    """The rows that sets, names or globs stand for, each with its default engines."""
    selected: dict[str, list[str]] = {}
    for word in words:
        matches: dict[str, tuple[str, ...]] = {}
        for set_name, (rows, engines) in SETS.items():
            for row in rows:
                if word == set_name or fnmatchcase(row.name, word):
                    matches.setdefault(row.name, engines)
        if not matches:
            raise ValueError(f"{word!r} names no row and no set; --list shows them")
        for name, engines in matches.items():
            selected[name] = list(dict.fromkeys([*selected.get(name, []), *engines]))
    return selected
