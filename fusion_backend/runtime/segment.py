"""A stretch of the graph that runs in one native call, with a plan for each set of shapes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_backend import native
from fusion_backend._util.locks import building
from fusion_backend.calling.tensors import dtype_name, plain
from fusion_backend.errors import FusionError, InputError
from fusion_backend.graph import dims, dtypes
from fusion_backend.graph.consistency import Inconsistent
from fusion_backend.report import Kernel, TimedStep
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.lowering import lower
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.schedule import Schedule
from fusion_backend.runtime.units import TAKE_POST_OPS
from fusion_backend.runtime.views import ShapeError

MAX_PLANS = 256
MAX_PLAN_BYTES = 64 << 20  # of masks and the like that plans hold; weights are shared


class Segment:
    def __init__(self, schedule: Schedule, context: Context, *, is_whole_graph: bool) -> None:
        self.inputs, self.outputs = schedule.inputs, schedule.outputs
        self.plans = native.PlanCache(MAX_PLANS, MAX_PLAN_BYTES)
        self._schedule, self._context = schedule, context
        # The whole graph's sizes follow from its inputs' shapes. A part's may not.
        nodes = [] if is_whole_graph else [node for unit in schedule.units for node in unit.nodes]
        used = dims.dims_in([(node.shape, node.attrs) for node in nodes])
        self._key_names = sorted({name for dim in used for name in dim.names})

    def run(
        self,
        tensors: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None = None,
    ) -> list[Any]:
        key = tuple([sizes[name] for name in self._key_names])
        if timings is None and (outputs := self.plans.run(tensors, key, as_torch)) is not None:
            return outputs
        tensors = [as_raw_bits(plain(n.name, x)) for n, x in zip(self.inputs, tensors, strict=True)]
        with building:
            if (plan := self.plans.find(tensors, key)) is None:
                with self._tuning():
                    plan, nbytes = self._make_plan(tensors, sizes)
                self.plans.add(plan, key, nbytes)
        if timings is None:
            return plan.run(tensors, as_torch)
        outputs, seconds = plan.profile(tensors, as_torch)
        for step, time in zip(plan.notes.kernels, seconds, strict=True):
            kernel = f"{step.kernel} ({step.detail})" if step.detail else step.kernel
            timings.append(TimedStep(step.node, step.module_path, kernel, time))
        return outputs

    def kernels(self) -> Sequence[Kernel]:
        return self.plans.last.notes.kernels if self.plans.last else ()

    def _tuning(self) -> contextlib.AbstractContextManager[None]:
        if (tuner := self._context.tuner) is None:
            return contextlib.nullcontext()
        return tuner.showing_progress(
            sum(unit.lead.op in TAKE_POST_OPS for unit in self._schedule.units)
        )

    def _make_plan(self, tensors: Sequence[Any], sizes: dict[str, int]) -> tuple[native.Plan, int]:
        try:
            if self._context.check_shapes:
                self._context.check_shapes(sizes)
        except Inconsistent as error:
            raise self._refusal("the saved graph", tensors, error) from None
        native.require_headroom()  # oneDNN does not survive even a small allocation that fails
        builder = PlanBuilder(self._context, self._schedule, sizes)
        for node, tensor in zip(self.inputs, tensors, strict=True):
            view = builder.add_input(node, dtype_name(tensor).replace("uint16", "bfloat16"))
            if view.shape != tuple(tensor.shape):
                raise FusionError(
                    f"{node.name} has the shape {list(tensor.shape)}, where the capture gives "
                    f"{list(view.shape)}. Capture again with inputs of this call's shapes"
                )
            builder.name_input(node, convert(builder, view, node.dtype))

        for position, unit in enumerate(self._schedule.units):
            builder.enter(unit, position)
            try:
                shapes = [builder.shape(node) for node in unit.outputs]
                if any(map(math.prod, shapes)):
                    lower(builder, unit)
                    continue
                for node, shape in zip(unit.outputs, shapes, strict=True):
                    builder.bind(node, builder.allocate(node.dtype, shape))
            except ShapeError as error:
                raise self._refusal(
                    unit.lead.module_path or unit.lead.name, tensors, error
                ) from None
        return builder.finish()

    def _refusal(self, what: str, tensors: Sequence[Any], cause: Exception) -> InputError:
        given = zip(self.inputs, tensors, strict=True)
        shapes = ", ".join(f"{node.name} {list(x.shape)}" for node, x in given)
        return InputError(f"{what} cannot run on the shapes of {shapes}: {cause}")


def as_raw_bits(tensor: Any) -> Any:
    """Native code knows NumPy's bfloat16 as raw words."""
    is_array = isinstance(tensor, np.ndarray)
    return tensor.view(dtypes.storage(tensor.dtype.name)) if is_array else tensor
