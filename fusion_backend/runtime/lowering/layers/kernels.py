"""The table of the layers' kernels, and the one place where a kernel is chosen."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, dtypes
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers import (
    conv,
    conv_transpose,
    depthwise,
    int8,
    int8_primitives,
    linear,
    matmul,
    winograd,
)
from fusion_backend.runtime.lowering.layers.layer import WORTH_THREADS, Layer
from fusion_backend.runtime.lowering.layers.probe import prefers_onednn
from fusion_backend.runtime.lowering.table import any_dtype, lowers
from fusion_backend.runtime.sizes import if_at_least
from fusion_backend.runtime.units import Unit

# Up to this factor from WORTH_THREADS, the tuner tries the other thread count too.
_IN_DOUBT = 16

_Question = Callable[[PlanBuilder, Layer], bool]


def _always(builder: PlanBuilder, layer: Layer) -> bool:
    return True


@dataclass(frozen=True)
class Kernel:
    name: str
    emit: Callable[[PlanBuilder, Layer, int], None]  # the steps of the unit, on so many threads
    accepts: _Question = _always  # whether it is right for the layer
    pays: _Question = _always  # whether the rules prefer it to those after it
    needs: str = ""  # features of the context, without which it is never tried

    def is_usable(self, builder: PlanBuilder, layer: Layer) -> bool:
        has_features = builder.context.features.issuperset(self.needs.split())
        return has_features and self.accepts(builder, layer)


def _sixteen_bit(
    emit: Callable[..., None], accepts: Callable[..., bool], pays: _Question = _always
) -> list[Kernel]:
    """The weights are rounded already, so packing them in 16 bits loses nothing."""
    return [
        Kernel(x, functools.partial(emit, dtype=x), functools.partial(accepts, dtype=x), pays, x)
        for x in sorted(dtypes.LOW_FLOATS)
    ]


def _own_bfloat16(emit: Callable[..., None], accepts: _Question) -> Kernel:
    def pays(builder: PlanBuilder, layer: Layer) -> bool:
        """On AMX oneDNN takes few rows too, or the weights would be packed twice."""
        return "amx" not in builder.context.features and not prefers_onednn(builder, layer)

    return Kernel("own bfloat16", emit, accepts, pays, needs="avx512_bf16")


_INT8_PRIMITIVE = Kernel(
    "onednn", int8_primitives.emit, int8_primitives.accepts, int8_primitives.pays, needs="onednn"
)

# For each op, in the order of preference. A float32 kernel widens a source of 16 bits.
KERNELS: dict[str, Sequence[Kernel]] = {
    "linear": [
        _own_bfloat16(linear.emit_own_bfloat16, linear.has_own_bfloat16),
        *_sixteen_bit(linear.emit_inner_product, linear.has_inner_product),
        Kernel("own", linear.emit_own, linear.has_panels, linear.own_pays),
        Kernel(
            "inner_product", linear.emit_inner_product, linear.has_inner_product, needs="onednn"
        ),
    ],
    "conv": [
        _own_bfloat16(
            functools.partial(conv.emit_pointwise, dtype="bfloat16"), conv.has_own_bfloat16
        ),
        *_sixteen_bit(conv.emit_direct, conv.has_direct),
        Kernel("own", conv.emit_pointwise, conv.is_pointwise, linear.own_pays),
        Kernel("winograd", winograd.emit, winograd.accepts, winograd.pays),
        Kernel("windows", conv.emit_windows, conv.has_windows, conv.has_open_length),
        Kernel("taps", depthwise.emit, depthwise.accepts),
        Kernel("direct", conv.emit_direct, needs="onednn"),
    ],
    "conv_transpose": [Kernel("phases", conv_transpose.emit, needs="onednn")],
    "matmul": [
        *_sixteen_bit(matmul.emit_onednn, matmul.has_onednn, matmul.low_pays),
        Kernel("onednn", matmul.emit_onednn, matmul.has_onednn, matmul.is_large, needs="onednn"),
        Kernel("own", matmul.emit_own),
    ],
    "int8_linear": [_INT8_PRIMITIVE, Kernel("own", int8.emit_linear)],
    "int8_conv": [_INT8_PRIMITIVE, Kernel("own", int8.emit_conv)],
}


def _check_layer(node: Node) -> None:
    """A layer in 16 bits is a float32 node whose sources alone are stored in 16 bits."""
    sources = node.inputs[: 2 if node.op == "matmul" else 1]
    wide = [x for x in sources if x.dtype not in dtypes.LOW_FLOATS]
    for value in (node, *node.inputs[len(sources) :], *wide):
        require(value.dtype == "float32", f"we have no {value.dtype} kernel for it")
    require("conv" not in node.op or 0 not in node.inputs[1].shape, "its weight is empty")


def _needs_onednn(node: Node) -> bool:
    """Our own kernels cover any `matmul`, and a `linear` whose weight can be packed beforehand."""
    return "conv" in node.op or (node.op == "linear" and not node.inputs[1].is_constant)


@lowers("linear conv conv_transpose matmul", _check_layer, needs_onednn=_needs_onednn)
@lowers("int8_linear int8_conv", any_dtype)
def _lower(builder: PlanBuilder, unit: Unit) -> None:
    layer = Layer(builder, unit)
    # One thread or all, since libgomp ends the threads that a smaller team leaves out.
    threads = if_at_least(layer.work, WORTH_THREADS, builder.max_threads, 1)
    kernel = _by_the_rules(builder, layer)
    if builder.context.tuner and builder.max_threads == builder.context.threads:
        kernel, threads = _by_measuring(builder, layer, kernel, int(threads))
    kernel.emit(builder, layer, threads)


def _by_the_rules(builder: PlanBuilder, layer: Layer) -> Kernel:
    """The first that pays, or else the first at all. Asking oneDNN what it has takes time."""
    kernels = sorted(KERNELS[layer.node.op], key=lambda kernel: not kernel.pays(builder, layer))
    return next(kernel for kernel in kernels if kernel.is_usable(builder, layer))


def _by_measuring(
    builder: PlanBuilder, layer: Layer, preferred: Kernel, threads: int
) -> tuple[Kernel, int]:
    context = builder.context
    assert context.tuner is not None
    kernels = [preferred, *(x for x in KERNELS[layer.node.op] if x.is_usable(builder, layer))]
    in_doubt = WORTH_THREADS // _IN_DOUBT < layer.work < WORTH_THREADS * _IN_DOUBT
    counts = [threads, 1, context.threads] if in_doubt else [threads]
    options = {f"{x.name} on {count}": (x, count) for x in kernels for count in counts}

    def emit(option: str, into: PlanBuilder) -> None:
        kernel, count = options[option]
        kernel.emit(into, layer, count)

    # Sizes that may be free count by their power of two, or each new one would be measured.
    sizes = [layer.rows, layer.channels, layer.depth, min(layer.shape[2:], default=0)]
    ops = "+".join(node.op for node in layer.unit.nodes)
    fixed = [layer.source.dtype, layer.weight.shape, *layer.node.attrs.values()]
    key = " ".join(map(str, [ops, *((size - 1).bit_length() for size in sizes), *fixed]))
    return options[
        context.tuner.choose(
            key, [*options], lambda x: builder.rehearse(functools.partial(emit, x))
        )
    ]
