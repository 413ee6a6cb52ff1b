"""Embeddings, whose ids MXNet clips to the table, and Intel's fused input of Wide & Deep."""

from collections import defaultdict
from typing import Literal

import numpy as np

from fusion_backend._util.decline import require
from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply, cast, constant
from fusion_backend.importers.mxnet.attributes import Bounds, Ints
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators.movement import concat, slice_, split
from fusion_backend.importers.mxnet.operators.table import ANY_DTYPE, converts, with_number


@converts("Embedding _contrib_SparseEmbedding", ignoring="sparse_grad", takes=ANY_DTYPE)
def _embedding(
    guards: Guards,
    ids: Node,
    weight: Node,
    *,
    input_dim: int,
    output_dim: int,
    dtype: Literal["float32", "float16", "float64"] = "float32",
) -> Node:
    guards.match(weight.name or "its weight", weight.shape, (input_dim, output_dim))
    return apply("embedding", weight, apply("clamp", cast(ids, "int64"), min=0, max=input_dim - 1))


@converts("SliceSplitEmbeddingConcatFuse")
def _fused_input(
    guards: Guards,
    x: Node,
    *tables: Node,
    cont_begin: Bounds,
    cont_end: Bounds,
    embed_begin: Bounds,
    embed_end: Bounds,
    num_outputs: int,
    input_dims: Ints,
    output_dims: Ints,
    squeeze_axis: bool = False,
    concat_dim: int = 1,
) -> Node:
    """Written out, with the dense columns first. Our pattern of the same name fuses it again."""
    counts = {num_outputs, len(tables), len(input_dims), len(output_dims)}
    require(len(counts) == 1, f"it does not have {num_outputs} tables, each with its sizes")
    ids = slice_(guards, x, begin=embed_begin, end=embed_end)
    columns = split(guards, ids, num_outputs=num_outputs, squeeze_axis=squeeze_axis)
    rows = [
        _embedding(guards, column, table, input_dim=height, output_dim=width)
        for column, table, height, width in zip(
            columns, tables, input_dims, output_dims, strict=True
        )
    ]
    return concat(guards, slice_(guards, x, begin=cont_begin, end=cont_end), *rows, dim=concat_dim)


def clip_columns_together(graph: Graph) -> Graph:
    """Clip all the id columns of one matrix in one pass, each to its own table, and then cut them.

    Otherwise a clamp would stand between each column and its lookup, as a step of its own.
    """
    columns = {
        node: column
        for node in graph.nodes
        if node.op == "clamp" and node.dtype == "int64" and (column := _column_under(node))
    }
    limits: dict[Node, dict[int, int]] = defaultdict(dict)
    for clamp, (view, index) in columns.items():
        limits[view.inputs[0]].setdefault(index, clamp.attrs["max"])
    clipped: dict[Node, Node] = {}

    def rewrite(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in columns:
            return None
        view, index = columns[node]
        matrix, path = view.inputs[0], view.module_path
        # A column that feeds tables of two sizes keeps its own clamp for the second.
        if len(limits[matrix]) != matrix.shape[-1] or limits[matrix][index] != node.attrs["max"]:
            return None
        if matrix not in clipped:
            highest = constant(np.array([n for _, n in sorted(limits[matrix].items())]), "int64")
            ids = cast(_uncast(inputs[0]).inputs[0], "int64")
            ids = with_number("maximum", ids, 0).replace(module_path=path)
            clipped[matrix] = apply("minimum", ids, highest).replace(module_path=path)
        return view.replace(inputs=(clipped[matrix],), dtype="int64")

    return graph.rewrite(rewrite)


def _uncast(node: Node) -> Node:
    return node.inputs[0] if node.op == "cast" else node


def _column_under(clamp: Node) -> tuple[Node, int] | None:
    """The view that cuts the ids from the last axis of a matrix, and their index on that axis."""
    view = _uncast(clamp.inputs[0])
    if view.op not in ("select", "slice") or view.attrs["axis"] != len(view.inputs[0].shape) - 1:
        return None
    index = view.attrs["index" if view.op == "select" else "start"]
    is_column = isinstance(index, int) and (view.op == "select" or view.shape[-1] == 1)
    return (view, index) if is_column else None
