"""Reading by index, with every index checked."""

from fusion_backend import native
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
    id_errors = [("index", f"is outside axis {a} of size {source.shape[a]}") for a in indices]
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
