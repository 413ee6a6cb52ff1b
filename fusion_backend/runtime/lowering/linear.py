"""Fully connected layers."""

import math

from fusion_backend import native
from fusion_backend.onednn import Arg
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import run_elementwise
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit


@lowers("linear", needs_onednn=True)
def _linear(builder: PlanBuilder, unit: Unit) -> None:
    layer, *tail = unit.nodes
    library, threads = builder.machine.library, builder.machine.threads
    assert library is not None
    source, weight, *bias = (builder.dense(builder.view(x)) for x in layer.inputs)
    out = builder.allocate("float32", builder.shape(layer))
    rows = math.prod(out.shape[:-1])
    layouts = [library.strided((rows, view.shape[-1])) for view in (source, out)]
    found = library.inner_product(
        layouts[0],
        library.strided(weight.shape),
        library.strided(bias[0].shape) if bias else None,
        layouts[1],
        threads=threads,
    )
    chosen = next(found)
    operands = {Arg.SRC: source, Arg.WEIGHTS: weight, Arg.DST: out}
    operands |= {Arg.BIAS: bias[0]} if bias else {}
    taken = {arg: chosen.layout(arg) for arg in (*operands, Arg.SCRATCHPAD)}
    primitive, scratch = chosen.create(), taken[Arg.SCRATCHPAD]
    step = native.primitive(
        primitive.handle.address,
        [(arg, taken[arg].handle.address, view, arg == Arg.DST) for arg, view in operands.items()],
        (scratch.handle.address, scratch.nbytes) if scratch.nbytes else None,
        chosen.name,
        (primitive, taken),
        threads,
    )
    builder.emit(step)
    if tail:
        run_elementwise(builder, tail, out, {layer: out})
    builder.bind(unit.result, out)
