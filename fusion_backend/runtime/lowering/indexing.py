"""Reading and writing by index, with every index checked."""

from typing import Any

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.ops.indexing import first_index_axis
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.table import any_dtype, lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import ShapeError, View


def _take(
    builder: PlanBuilder,
    node: Node,
    source: View,
    start: View,
    indices: dict[int, View],
    wrap: bool,
) -> None:
    """`start` has the result's shape, and shows `source` where all the indices are 0."""
    out = builder.destination(node)
    if not source.size:
        raise ShapeError("it indexes an empty tensor")
    operands = [
        (i.expand(out.shape), source.shape[a], source.strides[a]) for a, i in indices.items()
    ]
    id_errors = [("index", f"is outside axis {a} of size ", source.shape[a]) for a in indices]
    step = native.take(start, operands, wrap, out, builder.threads(4 * out.size))
    builder.emit(step, id_errors=id_errors)
    builder.bind(node, out)


@lowers("index", any_dtype)
def _index(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source, *indices = map(builder.view, node.inputs)
    axes, shape = node.attrs["axes"], builder.shape(node)
    rank = max(len(index.shape) for index in indices)
    first = first_index_axis(axes)
    strides = [stride for axis, stride in enumerate(source.strides) if axis not in axes]
    start = source.window(shape, [*strides[:first], *[0] * rank, *strides[first:]])
    after = len(shape) - first - rank
    placed = [i.window(i.shape + (1,) * after, i.strides + (0,) * after) for i in indices]
    _take(builder, node, source, start, dict(zip(axes, placed, strict=True)), node.attrs["wrap"])


@lowers("gather", any_dtype)
def _gather(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    (source, index), axis = map(builder.view, node.inputs), node.attrs["axis"]
    if any(n > source.shape[a] for a, n in enumerate(index.shape) if a != axis):
        raise ShapeError(f"an index of shape {list(index.shape)} exceeds {list(source.shape)}")
    strides = [0 if a == axis else stride for a, stride in enumerate(source.strides)]
    _take(builder, node, source, source.window(index.shape, strides), {axis: index}, wrap=False)


def _check_scatter(node: Node) -> None:
    is_known = node.attrs["reduce"] is None or node.dtype in ("float32", "int64")
    require(is_known, f"we have no {node.dtype} kernel for it")


@lowers("scatter", _check_scatter)
def _scatter(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    target, index, source = map(builder.view, node.inputs)
    axis, reduce = node.attrs["axis"], node.attrs["reduce"]
    if index.size and any(n > target.shape[a] for a, n in enumerate(index.shape) if a != axis):
        raise ShapeError(f"an index of shape {list(index.shape)} exceeds {list(target.shape)}")
    out = target if builder.can_overwrite(node.input("input")) else builder.destination(node)
    builder.copy([(target, out)], "what the scatter leaves as it is")
    reduction: Any = reduce and reduce.removeprefix("a")
    step = native.scatter(source, index, axis, node.attrs["wrap"], reduction, out)
    builder.emit(
        step, reduce or "", [("index", f"is outside axis {axis} of size ", out.shape[axis])]
    )
    builder.bind(node, out)


@lowers("grid_sample")
def _grid_sample(builder: PlanBuilder, unit: Unit) -> None:
    node, channels_last = unit.lead, (0, 2, 3, 1)
    (image, grid), attrs = map(builder.view, node.inputs), node.attrs
    if not (image.shape[2] and image.shape[3]):
        raise ShapeError("it samples an image that has no pixels")
    pixels = (image if image.strides[1] == 1 else builder.dense(image, channels_last)).permute(
        channels_last
    )
    out = builder.allocate("float32", builder.shape(node), channels_last)
    how = attrs["mode"] == "nearest", attrs["padding_mode"], attrs["align_corners"]
    threads = builder.threads(4 * out.size)
    builder.emit(native.grid_sample(pixels, grid, *how, out.permute(channels_last), threads))
    builder.bind(node, out)


@lowers("nonzero", any_dtype)
def _nonzero(builder: PlanBuilder, unit: Unit) -> None:
    """The segment before this one has counted the mask."""
    out = builder.destination(unit.lead)
    builder.emit(native.nonzero(builder.dense(builder.view(unit.lead.input("input"))), out))
    builder.bind(unit.lead, out)


@lowers("repeat_indices", any_dtype)
def _repeat_indices(builder: PlanBuilder, unit: Unit) -> None:
    out = builder.destination(unit.lead)
    id_errors: list[Any] = [
        ("the number of repeats", "is negative"),
        ("the repeats' sum", "is not the output's size, ", out.shape[0]),
    ]
    builder.emit(native.repeat_indices(builder.view(unit.lead.input("input")), out), "", id_errors)
    builder.bind(unit.lead, out)
