"""The best items of a table, found by a scan of its copy in bytes."""

import math
from typing import Any

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array
from fusion_backend.graph.recipes import patched_by, rowwise
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.panels import rows_in_panels
from fusion_backend.runtime.lowering.table import any_dtype, lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import ShapeError, View

_LARGEST_PEAK = 1e15  # as in the kernel: a product of larger numbers may overflow
_LEAST_STEP = 1e-30
_CHUNK_PANELS = 64  # that are rounded at once, within the cache


@lowers("linear_topk", any_dtype)
def _linear_topk(builder: PlanBuilder, unit: Unit) -> None:
    node, width = unit.lead, native.panel_width()
    operands = dict(zip(node.attrs["roles"], node.inputs[1:], strict=True))
    views: dict[str, Any] = {role: builder.view(x) for role, x in operands.items()}
    queries, items = builder.view(node.input("input")), views["table"].shape[0]
    outer = queries.shape[:-1]

    def matrix(view: View, *, dense: bool = True) -> View:
        view = builder.reshape(view, (math.prod(view.shape[:-1]), view.shape[-1]))
        return builder.dense(view) if dense and view.strides[1] != 1 else view

    for role in views.keys() & {"addend", "mask"}:
        views[role] = matrix(views[role].expand((*outer, items)), dense=role == "addend")
    id_errors = [("index", f"is outside axis {len(outer)} of size {items}")]
    if "excluded" in views:
        views["excluded"] = ids = matrix(views["excluded"])
        if ids.size and ids.shape[0] > math.prod(outer):
            raise ShapeError("its index has more rows than the scores have")
    steps = builder.context.packed(_steps, operands["table"])
    panels = builder.context.packed(_rounded_panels, operands["table"], steps, width=width)
    settings = {name: node.attrs[name] for name in ("scale", "fill", "wrap", "masks_if")}
    scores = native.ItemScores(
        panels=builder.view(panels), steps=builder.view(steps), **views, **settings
    )

    results = [builder.allocate(dtype, (*outer, node.attrs["k"])) for dtype in ("float32", "int64")]
    values, indices = map(matrix, results)
    threads = builder.threads(views["table"].size)
    step = native.linear_topk(matrix(queries), scores, values, indices, threads)
    builder.emit(step, " ".join(node.attrs["roles"][1:]), id_errors)
    for part in unit.outputs:
        builder.bind(part, results[part.attrs["index"]])


@rowwise(1)
def _steps(table: Array) -> Array:
    """What a byte's unit is worth in each row. NaN marks a row that must always be scored."""
    peaks = np.maximum(table.max(1), -table.min(1))
    return np.where(peaks < _LARGEST_PEAK, np.maximum(peaks / 127, _LEAST_STEP), np.nan)


def _rounded_rows(
    panels: Array, ids: Array, rows: Array, steps: Array, width: int
) -> tuple[Array, Any, Array]:
    with np.errstate(all="ignore"):
        return rows_in_panels(panels, ids, np.rint(rows / steps[:, None]).astype("int8"), width)


@patched_by(_rounded_rows)
def _rounded_panels(table: Array, steps: Array, width: int) -> Array:
    items, depth = table.shape
    count = -(-items // width)
    panels = native.allocate(count * depth * width).view("int8").reshape(count, depth, width)
    for first in range(0, count, _CHUNK_PANELS):
        part = panels[first : first + _CHUNK_PANELS]
        rows = slice(first * width, (first + len(part)) * width)
        rounded = np.zeros((len(part) * width, depth), "int8")
        rounded[: len(steps[rows])] = np.rint(table[rows] / steps[rows, None])
        part[...] = rounded.reshape(-1, width, depth).transpose(0, 2, 1)
    return panels.reshape(count, depth * width)
