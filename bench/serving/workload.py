"""The model, and the requests with eager's answers to them."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fusion_backend as fb
from bench.inputs import float_rows
from bench.models import WideDeep, randomised
from bench.rows import SMALL_TABLES

CONNECTIONS = 32
ROUTE = "/v2/models/widedeep/infer"
TOLERANCE = 1e-5

# So many that the rows which they look up do not stay in a cache.
(ROWS,) = float_rows(np.random.default_rng(0), 4096, SMALL_TABLES)
BODIES = [
    json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, len(x)], "data": x}]})
    for x in ROWS.tolist()
]


def make(seed: int, path: Path) -> tuple[nn.Module, np.ndarray]:
    """Save a model at `path`. Gives it, and its answer to each of the rows."""
    torch.manual_seed(seed)
    model, rows = randomised(WideDeep(SMALL_TABLES)).eval(), torch.from_numpy(ROWS)
    fb.optimize(model, rows[:2]).save(path)
    with torch.no_grad():
        return model, model(rows).numpy()


def values_in(reply: bytes) -> np.ndarray:
    return np.ravel(json.loads(reply)["outputs"][0]["data"])
