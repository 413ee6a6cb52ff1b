"""The models of torch-rechub, at sizes that a service might have, with their columns.

MIND is absent since it draws random numbers in each call, so that no two answers can be compared.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import nn

from bench.inputs import Arguments
from bench.models import DENSE_COLUMNS, randomised

TABLE_ROWS, WIDTH, HISTORY, NEGATIVES = 10_000, 16, 50, 4
FIELDS, USER_FIELDS = 24, 16
_FFM_FIELDS = 12  # each has a row for every other one, and the model spells out every pair

_DENSE = [f"I{column}" for column in range(DENSE_COLUMNS)]
_SPARSE = [f"C{column}" for column in range(FIELDS)]
_USER, _ITEM = _SPARSE[:USER_FIELDS], _SPARSE[USER_FIELDS:]
_SEQUENCES = {"history": HISTORY, "others_history": HISTORY, "negatives": NEGATIVES}
_TARGET = _ITEM[0]  # the sequences hold ids of its table
_RETRIEVAL = [*_USER, _TARGET, "history", "negatives"]

GENERATIVE = ("HSTU", "HLLM")  # which score every item at every position
COLUMNS: dict[str, Sequence[str]] = {
    **dict.fromkeys(
        "WideDeep DCN DCNv2 AutoInt MMOE PLE SharedBottom AITM".split(), _DENSE + _SPARSE
    ),
    **dict.fromkeys("DeepFM AFM EDCN ESMM DSSM".split(), _SPARSE),
    **dict.fromkeys("FiBiNet DeepFFM FatDeepFFM".split(), _SPARSE[:_FFM_FIELDS]),
    **dict.fromkeys("DIN BST".split(), (*_SPARSE, "history")),
    **dict.fromkeys("YoutubeDNN GRU4Rec ComirecSA ComirecDR".split(), _RETRIEVAL),
    "FaceBookDSSM": _SPARSE,
    "SINE": (_TARGET, "history", "negatives"),
    "DIEN": (*_SPARSE, "history", "others_history"),
    "YoutubeSBC": _USER,
    **dict.fromkeys("STAMP NARM SASRec".split(), ("history",)),
    **dict.fromkeys(GENERATIVE, ("history",)),
}


def user_columns(architecture: str) -> tuple[str, ...]:
    """The columns that are the same for all of one user's candidates."""
    return tuple(name for name in COLUMNS[architecture] if name in (*_USER, "history"))


def columns(rng: Generator, batch: int, architecture: str, shared: Sequence[str] = ()) -> Arguments:
    """The `shared` columns repeat one row."""

    def column(name: str) -> Any:
        rows = 1 if name in shared else batch
        if name in _DENSE:
            values = rng.standard_normal(rows, dtype=np.float32)
        elif name in _SEQUENCES:
            values = rng.integers(1, TABLE_ROWS, size=(rows, _SEQUENCES[name]))
            if name == "history":
                lengths = rng.integers(5, HISTORY + 1, size=(rows, 1))
                if rows > 1:  # a batch is padded to its longest, as NARM requires
                    lengths[0] = HISTORY
                values *= np.arange(HISTORY) < lengths
        else:
            values = rng.integers(TABLE_ROWS, size=rows)
        return values.repeat(batch // rows, 0)

    return ({name: column(name) for name in COLUMNS[architecture]},)


class _Adapted(nn.Module):
    """A model that takes its one column alone, or returns several tensors."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Any) -> Any:
        return self.call(self.model, x)


def build(architecture: str) -> nn.Module:
    from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
    from torch_rechub.models import generative, matching, multi_task, ranking

    def sparse(names: Sequence[str], rows: int = TABLE_ROWS, width: int = WIDTH) -> list[Any]:
        return [SparseFeature(name, rows, width) for name in names]

    def sequence(name: str, pooling: str = "concat", padding: int | None = None) -> list[Any]:
        return [SequenceFeature(name, TABLE_ROWS, WIDTH, pooling, _TARGET, padding)]

    def layers(*widths: int) -> dict[str, Any]:
        return {"dims": list(widths or (256, 128))}

    dense, fields = [DenseFeature(name) for name in _DENSE], sparse(_SPARSE)
    user, item, target = fields[:USER_FIELDS], fields[USER_FIELDS:], [fields[USER_FIELDS]]
    others, history = user + item[1:], sequence("history")
    few = _SPARSE[:_FFM_FIELDS]
    field_aware = sparse(few, width=1), sparse(few, TABLE_ROWS * _FFM_FIELDS), WIDTH
    retrieval = user, history, target, sequence("negatives")
    tasks, towers = ["classification"] * 2, [layers(64)] * 2
    transformer = {"d_model": 64, "n_heads": 2, "n_layers": 2, "max_seq_len": HISTORY}

    def on_history(model: nn.Module, x: Any) -> Any:
        return model(x["history"])

    def user_tower(model: Any) -> Any:
        model.mode = "user"
        return model

    def session(name: str = "history") -> Any:
        return SequenceFeature(name, TABLE_ROWS, 64, "concat")

    builders: dict[str, Callable[[], nn.Module]] = {
        "WideDeep": lambda: ranking.WideDeep(dense, fields, layers()),
        "DeepFM": lambda: ranking.DeepFM(fields, fields, layers()),
        "DCN": lambda: ranking.DCN(dense + fields, 3, layers()),
        "DCNv2": lambda: ranking.DCNv2(dense + fields, 3, layers()),
        "EDCN": lambda: ranking.EDCN(fields, 2, layers()),
        "AFM": lambda: ranking.AFM(fields, WIDTH),
        "AutoInt": lambda: ranking.AutoInt(fields, dense, mlp_params=layers()),
        "FiBiNet": lambda: ranking.FiBiNet(sparse(few), layers()),
        "DeepFFM": lambda: ranking.DeepFFM(*field_aware, layers()),
        "FatDeepFFM": lambda: ranking.FatDeepFFM(*field_aware, 2, layers()),
        "DIN": lambda: ranking.DIN(others, history, target, layers(), layers(36)),
        "BST": lambda: ranking.BST(others, history, target, layers(), nhead=2),
        "SharedBottom": lambda: multi_task.SharedBottom(dense + fields, tasks, layers(), towers),
        "ESMM": lambda: multi_task.ESMM(user, item, layers(), layers()),
        "MMOE": lambda: multi_task.MMOE(dense + fields, tasks, 4, layers(), towers),
        "PLE": lambda: multi_task.PLE(dense + fields, tasks, 1, 2, 1, layers(), towers),
        "AITM": lambda: multi_task.AITM(dense + fields, 2, layers(), towers),
        "DSSM": lambda: matching.DSSM(user, item, layers(), layers()),
        "FaceBookDSSM": lambda: _Adapted(
            matching.FaceBookDSSM(user, item[:4], item[4:], layers(), layers()),
            lambda model, x: torch.stack(model(x)),
        ),
        "YoutubeDNN": lambda: matching.YoutubeDNN(
            user + sequence("history", "mean"), *retrieval[2:], layers(256, WIDTH)
        ),
        "GRU4Rec": lambda: matching.GRU4Rec(*retrieval, layers(256, WIDTH)),
        "ComirecSA": lambda: matching.ComirecSA(*retrieval),
        "ComirecDR": lambda: matching.ComirecDR(*retrieval, HISTORY),
        "SINE": lambda: matching.SINE(
            ["history"], [_TARGET], ["negatives"], TABLE_ROWS, 64, 128, 50, 4, HISTORY
        ),
        "STAMP": lambda: matching.STAMP(session(), 0.05, 0.1),
        "NARM": lambda: matching.NARM(session(), 64, 0.1, 0.1),
        "SASRec": lambda: _Adapted(
            user_tower(matching.SASRec([session("seq")], HISTORY)),
            lambda model, x: model({"seq": x["history"]}),
        ),
        "YoutubeSBC": lambda: user_tower(
            matching.YoutubeSBC(user, item, [], layers(), layers(), 4)
        ),
        "DIEN": lambda: _Adapted(
            ranking.DIEN(
                others,
                sequence("history", padding=0),
                sequence("others_history", padding=0),
                target,
                layers(),
            ),
            lambda model, x: model(x)[0],
        ),
        "HSTU": lambda: _Adapted(
            generative.HSTUModel(TABLE_ROWS, dqk=32, dv=32, **transformer), on_history
        ),
        "HLLM": lambda: _Adapted(
            generative.HLLMModel(torch.randn(TABLE_ROWS, 64), TABLE_ROWS, **transformer),
            on_history,
        ),
    }
    return randomised(builders[architecture]())
