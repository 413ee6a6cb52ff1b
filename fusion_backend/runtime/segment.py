"""A stretch of the graph that runs in one native call.

It is lowered to a few open plans, each for a range of sizes. One of those gives the plan for a
call's own sizes in a fraction of a millisecond, and the latest such plans are kept.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_backend import native
from fusion_backend._util.locks import building
from fusion_backend.calling.tensors import dtype_name, plain
from fusion_backend.errors import FusionError, InputError
from fusion_backend.graph import dims, dtypes
from fusion_backend.graph.consistency import Inconsistent
from fusion_backend.report import Kernel, TimedStep
from fusion_backend.runtime.batches import Batches, TooLarge
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.hosted import size_check
from fusion_backend.runtime.lowering import lower
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.notes import PlanNotes
from fusion_backend.runtime.schedule import Schedule
from fusion_backend.runtime.sizes import Trace
from fusion_backend.runtime.units import TAKE_POST_OPS
from fusion_backend.runtime.views import ShapeError
from fusion_backend.runtime.warming import sizes_to_warm

MAX_OPEN_PLANS = 256  # only a model that has one for each size of an image comes near it
MAX_PLANS = 2048
MAX_PLAN_BYTES = 64 << 20  # of their steps, masks and the like; weights are shared


class _Open(NamedTuple):
    plan: native.OpenPlan
    notes: PlanNotes
    team: int


class Segment:
    """`names` are its free sizes. With `counted`, its last output is the size of that name.

    One that `takes_the_call` has the model's own inputs, whose shapes were checked and tell all
    sizes. One that runs `beside_torch` shares torch's threads.
    """

    def __init__(
        self,
        schedule: Schedule,
        context: Context,
        names: Sequence[str],
        *,
        counted: str | None = None,
        batches: Batches | None = None,
        takes_the_call: bool = False,
        beside_torch: bool = False,
    ) -> None:
        self.inputs, self.outputs = schedule.inputs, schedule.outputs
        self.plans = native.PlanCache(MAX_PLANS, MAX_PLAN_BYTES)
        self.open_plans: list[_Open] = []  # from the one that was used last
        self._schedule, self._context, self._names = schedule, context, tuple(names)
        self._counted, self._batches = counted, batches
        self._takes_the_call, self._beside_torch = takes_the_call, beside_torch
        self._key_names = () if takes_the_call else self._names

    def run(
        self,
        tensors: Sequence[Any],
        sizes: dict[str, int],
        as_torch: bool,
        timings: list[TimedStep] | None = None,
    ) -> list[Any]:
        key = tuple([sizes[name] for name in self._key_names])
        if timings is not None or (outputs := self.plans.run(tensors, key, as_torch)) is None:
            given = zip(self.inputs, tensors, strict=True)
            tensors = [as_raw_bits(plain(node.name, x)) for node, x in given]
            plan = self.plans.find(tensors, key) or self._plan_for(tensors, sizes)
            if timings is None:
                outputs = plan.run(tensors, as_torch)
            else:
                outputs, seconds = plan.profile(tensors, as_torch)
                timings += map(_timed, plan.notes.kernels, seconds)
        if self._counted:
            sizes[self._counted] = int(outputs[-1])
        return outputs

    def plan_for_key(self, tensors: Sequence[Any], key: Sequence[int]) -> native.Plan | None:
        """For a native chain. None leaves the call to `run`."""
        try:
            return self._plan_for(tensors, dict(zip(self._names, key, strict=True)))
        except TooLarge:
            return None

    def warm(self, sizes: Mapping[str, int], allows: Callable[[Mapping[str, int]], bool]) -> None:
        """Prepare for sizes up to these, in the dtypes of the last call.

        A size of which each value needs a plan, as an image's height does, is left as it is.
        """
        if (last := self.plans.last) is None:
            return
        own = dict(zip(self._names, last.sizes, strict=True))
        for each in sizes_to_warm(own, sizes, last.notes.trace.fixed, allows):
            with contextlib.suppress(InputError, TooLarge):
                self._plan_at(last.notes.dtypes, each)

    def kernels(self) -> Sequence[Kernel]:
        if (plan := self.plans.last) is None:
            return ()
        timed = zip(plan.notes.kernels, plan.sampled_seconds or itertools.repeat(0.0), strict=False)
        return [dataclasses.replace(kernel, seconds=seconds) for kernel, seconds in timed]

    def _plan_for(self, tensors: Sequence[Any], sizes: Mapping[str, int]) -> native.Plan:
        for node, x in () if self._takes_the_call else zip(self.inputs, tensors, strict=True):
            if (shape := dims.evaluate(node.shape, sizes)) != tuple(x.shape):
                raise FusionError(
                    f"{node.name} has the shape {list(x.shape)}, where the capture gives "
                    f"{list(shape)}. Capture again with inputs of this call's shapes"
                )
        if self._key_names and (check := size_check.get()):
            check(sizes, 0)
        given = tuple([dtype_name(x).replace("uint16", "bfloat16") for x in tensors])
        return self._plan_at(given, sizes)

    def _plan_at(self, given: tuple[str, ...], sizes: Mapping[str, int]) -> native.Plan:
        values, team = [sizes[name] for name in self._names], self.plans.team()
        with building:
            for index, entry in enumerate(self.open_plans):
                if (entry.team, entry.notes.dtypes) == (team, given) and (
                    plan := entry.plan.at(values)
                ):
                    del self.open_plans[index]
                    break
            else:
                with self._tuning():
                    entry = self._lower(given, dict(zip(self._names, values, strict=True)), team)
                plan = entry.plan.at(values)
                assert plan is not None, "a plan serves the sizes that it was traced for"
            self.open_plans = [entry, *self.open_plans[: MAX_OPEN_PLANS - 1]]
        plan.notes = entry.notes
        if self._batches:
            self._batches.check(plan, sizes)
        self.plans.add(plan, tuple(values) if self._key_names else (), plan.own_bytes, team)
        return plan

    def _tuning(self) -> contextlib.AbstractContextManager[None]:
        if (tuner := self._context.tuner) is None:
            return contextlib.nullcontext()
        return tuner.showing_progress(
            sum(unit.lead.op in TAKE_POST_OPS for unit in self._schedule.units)
        )

    def _lower(self, given: tuple[str, ...], sizes: Mapping[str, int], team: int) -> _Open:
        with contextlib.closing(Trace(sizes)) as trace:
            try:
                if self._context.check_shapes:
                    self._context.check_shapes(trace.sizes)
            except Inconsistent as error:
                raise self._refusal("the saved graph", sizes, error) from None
            native.require_headroom()  # oneDNN does not survive even a small allocation that fails
            builder = PlanBuilder(self._context, self._schedule, trace, team)
            for node, dtype in zip(self.inputs, given, strict=True):
                view = builder.add_input(node, dtype)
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
                    where = unit.lead.module_path or unit.lead.name
                    raise self._refusal(where, sizes, error) from None
            return _Open(*builder.finish(on_openmp=self._beside_torch), team)

    def _refusal(self, what: str, sizes: Mapping[str, int], cause: Exception) -> InputError:
        shapes = ", ".join(f"{x.name} {list(dims.evaluate(x.shape, sizes))}" for x in self.inputs)
        return InputError(f"{what} cannot run on the shapes of {shapes}: {cause}")


def _timed(step: Kernel, seconds: float) -> TimedStep:
    kernel = f"{step.kernel} ({step.detail})" if step.detail else step.kernel
    return TimedStep(step.node, step.module_path, kernel, seconds)


def as_raw_bits(tensor: Any) -> Any:
    """Native code knows NumPy's bfloat16 as raw words."""
    is_array = isinstance(tensor, np.ndarray)
    return tensor.view(dtypes.storage(tensor.dtype.name)) if is_array else tensor
