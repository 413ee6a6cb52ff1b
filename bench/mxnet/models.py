"""Models as MXNet builds, saves and runs them, with seeded weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

Shapes = Mapping[str, tuple[int, ...]]

COLUMNS, DENSE_COLUMNS, TABLE_ROWS = 26, 13, 1000


def wide_and_deep() -> Any:
    """Intel's model for Criteo, with the sizes and names of its published symbol, unfused."""
    sym = mx.sym
    wide_weight = sym.var("linear_weight", shape=(COLUMNS * TABLE_ROWS, 256), stype="row_sparse")
    wide = sym.sparse.dot(sym.var("csr_data", stype="csr"), wide_weight)
    wide = sym.broadcast_add(wide, sym.var("linear_bias", shape=(256,)))

    data = sym.var("dns_data")
    ids = sym.split(sym.slice(data, (0, 0), (None, COLUMNS)), COLUMNS, squeeze_axis=True)
    parts = [sym.slice(data, (0, COLUMNS), (None, COLUMNS + DENSE_COLUMNS))]
    for index, column in enumerate(ids):
        parts.append(sym.Embedding(column, sym.var(f"embed_{index}_weight"), TABLE_ROWS, 32))
    deep = sym.concat(*parts, dim=1)
    for index, width in enumerate((1024, 512, 256)):
        deep = sym.Activation(deep, "relu") if index else deep
        deep = sym.FullyConnected(deep, num_hidden=width, name=f"fullyconnected{index}")
    return sym.SoftmaxOutput(wide + deep, sym.var("softmax_label"), name="model")


def wide_and_deep_inputs(rows: int) -> dict[str, Any]:
    """One id of each column on both sides. The CSR input is its ids, values and offsets."""
    ids = np.random.randint(TABLE_ROWS, size=(rows, COLUMNS))
    wide_ids = (ids + TABLE_ROWS * np.arange(COLUMNS)).ravel()
    values = np.random.uniform(0.5, 1.5, ids.size).astype("float32")
    return {
        "csr_data": (wide_ids, values, COLUMNS * np.arange(rows + 1)),
        "dns_data": np.hstack([ids, np.random.randn(rows, DENSE_COLUMNS)]).astype("float32"),
    }


def zoo(name: str) -> Any:
    return mx.gluon.model_zoo.vision.get_model(name)(mx.sym.var("data"))


def images(side: int) -> Callable[[int], dict[str, Any]]:
    return lambda rows: {"data": np.random.randn(rows, 3, side, side).astype("float32")}


def to_mxnet(inputs: Mapping[str, Any]) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, tuple):
            return mx.nd.array(value, dtype=value.dtype)
        ids, values, offsets = value
        shape = len(offsets) - 1, COLUMNS * TABLE_ROWS
        return mx.nd.sparse.csr_matrix((values, ids, offsets), shape=shape)

    return {name: convert(value) for name, value in inputs.items()}


def _seeded(name: str, shape: tuple[int, ...]) -> Any:
    """Values under which a fault shows, and each layer keeps its results near 1."""
    if name.endswith(("gamma", "_var")):
        return mx.nd.array(np.random.uniform(0.5, 1.5, shape))
    spread = np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1
    return mx.nd.array(np.random.normal(0, spread, shape))


def _infer_shapes(symbol: Any, inputs: Mapping[str, Any]) -> Any:
    """A language model's label, whose shape MXNet cannot infer, has that of its data."""
    shapes = {name: x.shape for name, x in inputs.items()}
    known = dict(zip(symbol.list_arguments(), symbol.infer_shape_partial(**shapes)[0], strict=True))
    if known.get("softmax_label") == ():
        shapes["softmax_label"] = shapes["data"]
    return symbol.infer_shape(**shapes)


def save(prefix: Path, symbol: Any, inputs: Mapping[str, Any]) -> None:
    """A checkpoint of the symbol, with the row-sparse weights saved as such."""
    argument_shapes, _, state_shapes = _infer_shapes(symbol, to_mxnet(inputs))
    arguments = {
        name: _seeded(name, shape)
        for name, shape in zip(symbol.list_arguments(), argument_shapes, strict=True)
        if name not in inputs and not name.endswith("label")
    }
    for name, attrs in symbol.attr_dict().items():
        if attrs.get("__storage_type__") == "1":
            arguments[name][1] = 0  # a row that the file leaves out
            arguments[name] = arguments[name].tostype("row_sparse")
    names = symbol.list_auxiliary_states()
    states = {name: _seeded(name, shape) for name, shape in zip(names, state_shapes, strict=True)}
    mx.model.save_checkpoint(str(prefix), 0, symbol, arguments, states)


def bind(symbol: Any, params_file: Path, inputs: Mapping[str, Any]) -> Any:
    """An executor for inference at the shapes of these NDArrays, which it reads in place."""
    given = {name.partition(":")[2]: x for name, x in (mx.nd.load(str(params_file)) or {}).items()}
    given.update(inputs)
    shapes, _, _ = _infer_shapes(symbol, inputs)
    arguments = {
        name: mx.nd.zeros(shape) if name.endswith("label") else given[name]
        for name, shape in zip(symbol.list_arguments(), shapes, strict=True)
    }
    states = {name: given[name] for name in symbol.list_auxiliary_states()}
    return symbol.bind(mx.cpu(), arguments, grad_req="null", aux_states=states)
