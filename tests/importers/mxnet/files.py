"""Writing MXNet's files without MXNet, and finding those that it wrote."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

_PUBLISHED = Path(__file__).parents[4] / "shared/data/mxnet"
_FLAGS = "float32 float64 float16 uint8 int32 int8 int64 bool".split()


def published(folder, pattern=None):
    if not (path := _PUBLISHED / folder).is_dir():
        pytest.skip(f"the published model {folder} is not in ../shared/data/mxnet")
    return next(path.glob(pattern)) if pattern else path


def _shape(shape, code="q"):
    return struct.pack(f"<i{len(shape)}{code}", len(shape), *shape)


def _flag(array):
    return struct.pack("<i", _FLAGS.index(array.dtype.name))


def dense(array, version=2):
    magic = struct.pack("<I", 0xF993FAC7 + version) if version else b""
    storage, shape = bytes(4 * (version > 1)), _shape(array.shape, "q" if version else "I")
    return magic + storage + shape + struct.pack("<2i", 1, 0) + _flag(array) + array.tobytes()


def row_sparse(shape, rows, values):
    """With 0 for the number of stored rows, as MXNet 1.9 writes after `tostype`."""
    rows = np.array(rows, "int64")
    header = struct.pack("<Ii", 0xF993FAC9, 1) + _shape((0, *values.shape[1:])) + _shape(shape)
    types = struct.pack("<2i", 1, 0) + _flag(values) + _flag(rows) + _shape(rows.shape)
    return header + types + values.tobytes() + rows.tobytes()


def params(arrays):
    """Each is an array, or the bytes of one."""
    records = [x if isinstance(x, bytes) else dense(x) for x in arrays.values()]
    names = [struct.pack("<Q", len(name)) + name.encode() for name in arrays]
    count = struct.pack("<Q", len(arrays))
    return b"".join([struct.pack("<2Q", 0x112, 0), count, *records, count, *names])


class Model:
    """A symbol in the making. A value is an entry: a node's number, and that of its output."""

    def __init__(self):
        self.nodes, self.weights, self._random = [], {}, np.random.default_rng(0)

    def op(self, op, *inputs, name=None, **attrs):
        name, texts = (
            name or f"{op.lower()}{len(self.nodes)}",
            {k: str(v) for k, v in attrs.items()},
        )
        self.nodes.append({"op": op, "name": name, "attrs": texts, "inputs": list(inputs)})
        return [len(self.nodes) - 1, 0, 0]

    def input(self, name="data", **attrs):
        return self.op("null", name=name, **attrs)

    def weight(self, name, *shape):
        low = 0.5 if name.endswith(("_var", "gamma")) else -0.5
        self.weights[name] = self._random.uniform(low, low + 1, shape).astype("float32")
        return self.input(name)

    def layer(self, op, x, name, *shape, **attrs):
        weights = self.weight(f"{name}_weight", *shape), self.weight(f"{name}_bias", shape[0])
        return self.op(op, x, *weights, name=name, **attrs)

    def symbol(self, *heads):
        return {"nodes": self.nodes, "heads": list(heads or [[len(self.nodes) - 1, 0, 0]])}

    def save(self, folder, *heads):
        (folder / "model-0000.params").write_bytes(params(self.weights))
        (folder / "model-symbol.json").write_text(json.dumps(self.symbol(*heads)))
        return folder / "model-symbol.json"


def classifier():
    """Of images with 3 channels, and any sides from 4."""
    m = Model()
    x = m.layer("Convolution", m.input(), "conv", 8, 3, 3, 3, kernel="(3L, 3L)", num_filter=8)
    statistics = [m.weight(f"bn_{x}", 8) for x in ("gamma", "beta", "moving_mean", "moving_var")]
    x = m.op("Activation", m.op("BatchNorm", x, *statistics, name="bn"), act_type="relu")
    x = m.op("Pooling", x, kernel=(2, 2), stride=(2, 2), pooling_convention="full", name="pool")
    x = m.op("Pooling", x, global_pool=True, pool_type="avg")
    x = m.layer("FullyConnected", x, "fc", 5, 8, num_hidden=5)
    m.op("SoftmaxOutput", x, m.input("softmax_label"), name="softmax")
    return m


def wide_and_deep(heights=(5, 7, 9)):
    """`wide` has 20 columns, and `deep` has an id for each table, and then 2 numbers."""
    m, count = Model(), len(heights)
    wide = m.op("dot", m.input("wide", __storage_type__=2), m.weight("wide_weight", 20, 4))
    deep = m.input("deep")
    ids = m.op("slice", deep, begin=(0, 0), end=(None, count))
    split, *_ = m.op("SliceChannel", ids, num_outputs=count, squeeze_axis=1)
    parts = [m.op("slice", deep, begin=(0, count), end=(None, count + 2))]
    for index, height in enumerate(heights):
        table = m.weight(f"embed_{index}_weight", height, 6)
        parts.append(m.op("Embedding", [split, index, 0], table, input_dim=height, output_dim=6))
    joined = m.op("Concat", *parts, num_args=len(parts))
    m.op(
        "elemwise_add",
        wide,
        m.layer("FullyConnected", joined, "fc", 4, 2 + 6 * count, num_hidden=4),
    )
    return m
