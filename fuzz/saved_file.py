"""Fuzz `load`, and the calls of what it loads, with files whose checksum is right.

    python -m fuzz.saved_file CORPUS_DIR -max_total_time=1800

An input picks one of some small saved models, and says how to change it: in its JSON, value by
value, or in its bytes. Loading may raise ArtifactError, and a call a FusionError. Anything else is
a finding, as is a write beside a buffer.
"""

import collections
import contextlib
import copy
import json
import logging
import math
import os
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

with atheris.instrument_imports(include=["fusion_backend"]):
    import fusion_backend as fb
    import fusion_backend.artifact.operators

from fusion_backend.graph import dims, dtypes
from fusion_backend.ops import OPS
from fusion_backend.runtime import memory
from tests.artifact.files import header_text, signed, split
from tests.helpers import Lambda, randomise

HEADROOM = 1 << 30  # bytes; a file may ask for any amount, and then gets a MemoryError
NUMBERS = [0, 1, 2, 3, 4, 5, 7, 8, 64, -1, -2, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63, -(2**63)]
SIZES = ["d0", "d1", "u0", "d0 + 1", "d0 - 3", "4 if d0 < 3 else 9", "d0 / 2", "1 // 0", "9**9**9"]
ODDITIES = [None, True, 0.5, -0.0, 1e39, "", "max", [], {}, [0], [[]], {"float": "nan"}, 10**400]
WORDS = [*OPS, *sorted(dtypes.PLAIN), "tuple", "scalar", "complex64", "uint16", "aten.add.Tensor"]


def recommender(x, first, second, bag, layers):
    ids, dense = x["ids"], x["dense"]
    rows = torch.cat([first(ids[:, 0]), second(ids[:, 1]), dense], 1)
    return {"score": layers(rows) + bag(ids).sum(1, keepdim=True), "rows": ids.shape[0]}


def encoder(x, mask, q, k, norm):
    def heads(y):
        return y.reshape(*x.shape[:2], 2, 4).transpose(1, 2)

    y = F.scaled_dot_product_attention(heads(q(x)), heads(k(x)), heads(x), mask[:, None, None])
    return norm(x + y.transpose(1, 2).flatten(2)), (x @ x.mT).softmax(-1)


def odd_ops(x, ids, bag):
    starts = torch.arange(2) * 0
    moved = F.pad(x, (1, 2)).flip(1)[:, ::2].cumsum(1).clamp(-1, 1)
    picked = torch.stack([x.gather(1, ids), x[:, ids[0]]]).amax(0)
    return moved, torch.where(ids > 0, picked, 1.0).norm(dim=1), bag(ids.flatten(), starts)


def in_torch(x, total):
    total += 1
    chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return chosen.sort(1).values + total, x[x > 0].exp()


def models():
    ids = torch.randint(3, (3, 2))
    tables = nn.Embedding(5, 8), nn.Embedding(4, 8), nn.EmbeddingBag(4, 2)
    layers = nn.Sequential(nn.Linear(19, 32), nn.ReLU(), nn.Linear(32, 1))
    images = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(4, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.AvgPool2d(2, 1)),
        nn.AdaptiveAvgPool2d(2),
    )
    text = Lambda(encoder, nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8))
    for model, example in [
        (Lambda(recommender, *tables, layers), ({"ids": ids, "dense": torch.randn(3, 3)},)),
        (text, (torch.randn(3, 5, 8), torch.ones(3, 5, dtype=torch.bool))),
        (images, (torch.randn(3, 2, 8, 8),)),
    ]:
        symbol = fb.capture(randomise(model), example)
        yield symbol.bind()
        yield fb.amp.convert_symbol(symbol.get_backend_symbol(), "bfloat16").bind()
        for calibration in ({"calib_data": [example]}, {"calib_mode": "none"}):
            all_of_it = {"quantize_mode": "full", "quantize_embeddings": True}
            quantized = fb.quantization.quantize_symbol(symbol, **calibration, **all_of_it)
            yield quantized.bind(backend="ONEDNN_QUANTIZE")
    yield fb.optimize(Lambda(odd_ops, nn.EmbeddingBag(4, 2)), (torch.randn(3, 4), ids))
    yield fb.optimize(Lambda(in_torch, torch.zeros(1)), torch.randn(3, 4))


def places(value):
    """Each container in a tree, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def replacement(choose, old, everywhere):
    """Mostly a value like the old one, which gets past the first checks."""
    if type(old) is int and choose([True, True, True, False]):
        return choose([old + 1, old - 1, old * 2, *NUMBERS])
    if type(old) is float and choose([True, True, False]):
        return choose([0.0, -old, 1e39, 1e-46, {"float": "nan"}, {"float": "-inf"}, *NUMBERS])
    if type(old) is bool:
        return not old
    owner, key = choose(everywhere)
    size = choose(SIZES)
    return copy.deepcopy(
        choose([owner[key], choose(WORDS), size, {"size": size}, choose(ODDITIES)])
    )


def change(choose, header):
    everywhere = list(places(header))
    # Names and reasons are most of the document, and mean the least.
    meaningful = [x for x in everywhere if x[1] not in ("name", "module", "reason", "node")]
    # A changed attribute often leaves the shapes right, and so reaches a kernel.
    attrs = [x[key] for x, key in everywhere if key == "attrs" and isinstance(x[key], dict)]
    in_attrs = [place for each in attrs for place in places(each)] or everywhere
    owner, key = choose(choose([meaningful, in_attrs] * 4 + [everywhere]) or everywhere)
    old, how = owner[key], choose(["set"] * 4 + ["set all", "as its like", "drop", "repeat"])
    if how == "drop":
        del owner[key]
    elif how == "repeat" and isinstance(owner, list):
        owner.insert(key, copy.deepcopy(old))
    elif how == "as its like":
        other, _ = choose([x for x in everywhere if x[1] == key])
        owner[key] = copy.deepcopy(other[key])
    else:
        new = replacement(choose, old, everywhere)
        spread = how == "set all" and not isinstance(old, dict)
        for other, at in everywhere if spread else [(owner, key)]:
            if type(other[at]) is type(old) and other[at] == old:
                other[at] = new


def forged(provider, choose):
    text, data = choose(SEEDS)
    if choose(range(8)):
        header = json.loads(text)
        for _ in range(choose([1, 1, 1, 2, 2, 4])):
            if header:
                change(choose, header)
        return signed(header_text(header), data)
    raw = bytearray(header_text(json.loads(text)) + data)
    start = choose(range(len(raw)))
    raw[start : start + choose(range(8))] = provider.ConsumeBytes(choose(range(8)))
    raw = signed(bytes(raw[: -len(data)]), bytes(raw[-len(data) :]))
    return raw[: choose([len(raw)] * 3 + [start])]


def call(fast, size):
    sizes = {name: size + index for index, name in enumerate(fast._interface.limits.ranges)}
    try:
        shapes = [dims.evaluate(spec.shape, sizes) for spec in fast.inputs]
        if any(math.prod(shape) > 100_000 for shape in shapes):
            return "too large to call"
        tensors = [
            np.ones(s, dtypes.numbers(x.dtype)) for s, x in zip(shapes, fast.inputs, strict=True)
        ]
    except (ArithmeticError, TypeError, ValueError):
        return "no such input"
    # Torch has errors of its own for its operators' arguments.
    errors = Exception if fast.report().torch_ops else (fb.FusionError, MemoryError)
    with contextlib.suppress(errors):
        fast._run_and_update(tensors)
        return "answered"
    return "refused at the call"


def test_one_input(data):
    provider = atheris.FuzzedDataProvider(data)

    def choose(options):
        return options[provider.ConsumeIntInRange(0, len(options) - 1)]

    raw = forged(provider, choose)
    os.ftruncate(FILE, 0)
    os.pwrite(FILE, raw, 0)
    try:
        fast = fb.load(f"/proc/self/fd/{FILE}", threads=1, safe_accumulation=choose([None, True]))
    except (fb.ArtifactError, MemoryError):
        OUTCOMES["refused"] += 1
    else:
        OUTCOMES[call(fast, choose([4, 4, 8, 1, 0]))] += 1
        json.dumps(fast.report().to_dict()), str(fast.report()), str(fast.symbol), repr(fast)
    if OUTCOMES.total() % 2000 == 0:
        print(dict(OUTCOMES), flush=True)


def seeds():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for model in models():
            model.save(path := Path(folder, "seed.fused"))
            header, data = split(path.read_bytes())
            yield json.dumps(header), data


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable()
    warnings.simplefilter("ignore")
    memory.GUARD_BYTES = memory.ALIGNMENT
    SEEDS, FILE, OUTCOMES = list(seeds()), os.memfd_create("fuzz"), collections.Counter()
    if "asan" not in os.environ.get("LD_PRELOAD", ""):  # which reserves terabytes
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + HEADROOM,) * 2)
    atheris.Setup([sys.argv[0], "-max_len=64", "-len_control=0", *sys.argv[1:]], test_one_input)
    atheris.Fuzz()
