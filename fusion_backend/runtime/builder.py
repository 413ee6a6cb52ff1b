"""The plan that is being made: its buffers, its steps, and where each node's value lies."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array, Dim, Node, dims, dtypes
from fusion_backend.report import Kernel
from fusion_backend.runtime import memory
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.notes import IdWords, PlanNotes
from fusion_backend.runtime.schedule import Schedule
from fusion_backend.runtime.sizes import Trace, if_at_least, traced
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import Reshaped, ShapeError, View, dense_strides

_WORTH_A_FORK = 16_384  # elements of memory-bound work; less is done before other threads wake


@dataclass(frozen=True)
class _Emitted:
    step: native.Step
    kernel: Kernel
    id_errors: Sequence[IdWords]


class PlanBuilder:
    """A lowering reads its inputs with `view`, emits steps, and `bind`s its outputs."""

    def __init__(self, context: Context, schedule: Schedule, trace: Trace, team: int) -> None:
        self.context, self.schedule = context, schedule
        self.max_threads = min(context.threads, team)
        self._trace = trace
        self._sizes: dict[Dim, int] = {}
        self._values: dict[Node, View | Reshaped] = {}
        self._join_buffers: dict[Node, View] = {}  # concats whose buffer a producer has asked for
        self._windows: dict[Node, dict[Node, View]] = {}  # and where each of their inputs goes
        self._slots = 0
        self._inputs: list[tuple[int, str, tuple[int, ...]]] = []
        self._input_names: dict[int, tuple[str, tuple[int, ...]]] = {}
        self._constants: dict[int, Array] = {}
        self._temporaries: dict[int, int] = {}  # bytes
        self._needed_until: dict[int, float] = {}  # the last unit that reads a value in the slot
        self._each_call: list[_Emitted] = []
        self._once: list[_Emitted] = []
        self._unit: Unit | None = None
        self._position = 0

    # What a lowering reads.

    def shape(self, node: Node) -> tuple[int, ...]:
        """Its free sizes are open: see `runtime/sizes.py`."""
        return tuple([self._size(n, node) if isinstance(n, Dim) else n for n in node.shape])

    def _size(self, dim: Dim, node: Node) -> int:
        if dim not in self._sizes:
            if (size := dim.evaluate(self._trace.sizes)) < 0:
                shape = dims.evaluate(node.shape, self._trace.sizes)
                raise ShapeError(f"its result would have the shape {list(shape)}")
            self._sizes[dim] = size
        return self._sizes[dim]

    def attrs(self, node: Node) -> dict[str, Any]:
        attrs: dict[str, Any] = dims.evaluate(node.attrs, self._trace.sizes)
        return attrs

    def view(self, node: Node) -> View:
        value = self.lazy_view(node)
        if isinstance(value, Reshaped):
            value = self.reshape(*value)
            self.bind(node, value)
        return value

    def lazy_view(self, node: Node) -> View | Reshaped:
        if node not in self._values:
            held = node if node._data is not None else self.context.packed(np.asarray, node)
            self._values[node] = self.constant(held.value, node.dtype)
        return self._values[node]

    def is_bound(self, node: Node) -> bool:
        return node in self._values

    def threads(self, elements: int) -> int:
        """One thread or all, for a pass over so many elements.

        Never a count in between: GNU OpenMP ends the threads that a team leaves out.
        """
        return if_at_least(elements, _WORTH_A_FORK, self.max_threads, 1)

    def can_overwrite(self, node: Node) -> bool:
        """Whether `node` is a dense temporary that the unit reads in no other way, and last."""
        view, unit = self.view(node), self._current()
        if view.slot not in self._temporaries or not view.is_dense(view.order):
            return False
        if self.schedule.is_fixed(node) or self._needed_until[view.slot] > self._position:
            return False
        others = [x for x in unit.inputs if x is not node and not x.is_constant]
        reads = sum(inner.inputs.count(node) for inner in unit.nodes)
        return reads == 1 and all(_slot_of(self._values[x]) != view.slot for x in others)

    # Buffers.

    def constant(self, array: Array, dtype: str | None = None) -> View:
        """A contiguous array. A large one should come from `Context.packed`."""
        view = self._new_slot(dtype or array.dtype.name, array.shape)
        self._constants[view.slot] = array.view(dtypes.storage(view.dtype))
        return view

    def allocate(
        self, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> View:
        view = self._new_slot(dtype, shape, order)
        self._temporaries[view.slot] = view.size * dtypes.storage(dtype).itemsize
        self._needed_until[view.slot] = 0
        return view

    def destination(self, node: Node, order: Sequence[int] | None = None) -> View:
        """Where `node` is best written: its part of a concat's buffer, or else a new buffer.

        It may have any strides. A kernel that cannot write those allocates for itself instead.
        """
        if node in self._join_buffers:
            return self._join_buffers[node]
        if self.schedule.is_output(node):
            order = None
        view = self._part_of_reader(node, order) or self.allocate(
            node.dtype, self.shape(node), order
        )
        if node.op in ("concat", "stack"):
            self._join_buffers[node] = view
            self._windows[node] = dict(zip(node.inputs, self.parts(node, view), strict=True))
            self._keep(view.slot, node)
        return view

    def _part_of_reader(self, node: Node, order: Sequence[int] | None) -> View | None:
        if (reader := self.schedule.joins.get(node)) is None:
            return None
        if reader.op == "reshape":
            whole = self._part_of_reader(reader, None)
            return whole and whole.reshape(self.shape(node))
        self.destination(reader, order if reader.op == "concat" else None)
        return self._windows[reader][node]

    def parts(self, join: Node, whole: View) -> list[View]:
        """The window of `whole` for each input of a concat or a stack."""
        axis = join.attrs["axis"]
        if join.op == "stack":
            return [whole.select(axis, index) for index in range(len(join.inputs))]
        parts, start = [], 0
        for node in join.inputs:
            stop = start + self.shape(node)[axis]
            parts.append(whole.slice(axis, start, stop))
            start = stop
        return parts

    def _new_slot(
        self, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> View:
        self._slots += 1
        return View(self._slots - 1, 0, dtype, tuple(shape), dense_strides(shape, order))

    # Steps.

    def emit(self, step: native.Step, detail: str = "", id_errors: Sequence[IdWords] = ()) -> None:
        """Add a step. `id_errors` has, for each operand of ids, the words around a bad one."""
        if (unit := self._unit) is None:
            self._each_call.append(_Emitted(step, Kernel("call", "", step.kernel, detail), ()))
            return
        notes = dict.fromkeys(x._recipe.note for x in unit.inputs if x._recipe)
        detail = "; ".join(filter(None, (detail, *notes)))
        library = "oneDNN" if step.is_onednn else "ours"
        kernel = Kernel(unit.lead.name, unit.lead.module_path, step.kernel, detail, library)
        steps = self._once if self.schedule.is_fixed(unit.result) else self._each_call
        steps.append(_Emitted(step, kernel, id_errors))

    def copy(self, pairs: Sequence[tuple[View, View]], detail: str = "") -> None:
        """Copy each source to its destination, unless it lies there already."""
        if pairs := [
            (source, out) for source, out in pairs if out.size and not source.is_same(out)
        ]:
            self.emit(native.copy(pairs, self.threads(sum(out.size for _, out in pairs))), detail)

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """`view` with no gaps and its axes in `order`: itself, or else a copy."""
        if view.is_dense(order):
            return view.window(view.shape, dense_strides(view.shape, order))
        out = self.allocate(view.dtype, view.shape, order)
        self.copy([(view, out)], "reorder")
        return out

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """A view where strides allow it, else a copy."""
        return view.reshape(shape) or self.dense(view).window(shape, dense_strides(shape))

    def bind(self, node: Node, value: View | Reshaped) -> None:
        if value.shape != self.shape(node):
            raise ShapeError(
                f"it gives the shape {list(value.shape)}, not {list(self.shape(node))}"
            )
        self._values[node] = value
        self._keep(_slot_of(value), node)

    def _keep(self, slot: int, node: Node) -> None:
        if slot in self._needed_until:
            until = math.inf if self.schedule.is_fixed(node) else self.schedule.last_read(node)
            self._needed_until[slot] = max(self._needed_until[slot], until)

    def rehearse(self, emit: Callable[["PlanBuilder"], None]) -> native.Plan:
        """The steps that `emit` would add, as a plan that runs on zeros. Nothing here changes."""
        trial = copy.copy(self)
        vars(trial).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        trial.context = self.context.on_trial()
        emitted: list[_Emitted] = []
        trial._each_call = trial._once = emitted
        emit(trial)
        sizes = {
            slot: math.prod(shape) * dtypes.storage(dtype).itemsize
            for slot, dtype, shape in self._inputs
        }
        sizes |= trial._temporaries
        for slot in sizes.keys() & {
            x for entry in emitted for x in (*entry.step.reads, *entry.step.writes)
        }:
            trial._constants[slot] = native.allocate(traced(sizes[slot]))
            trial._constants[slot].fill(0)
        trial._temporaries, trial._inputs, trial._once = {}, [], []
        plan = trial._open_plan([], {}, native.Arenas(), False).at(self._trace.traced)
        assert plan is not None
        return plan

    # The driver's side.

    def add_input(self, node: Node, dtype: str) -> View:
        view = self._new_slot(dtype, self.shape(node))
        self._inputs.append((view.slot, dtype, view.shape))
        return view

    def name_input(self, node: Node, view: View) -> None:
        self.bind(node, view)
        if node.op == "input":
            self._input_names[view.slot] = node.name, view.shape

    def enter(self, unit: Unit | None, position: int) -> None:
        self._unit, self._position = unit, position

    def _current(self) -> Unit:
        assert self._unit is not None
        return self._unit

    def finish(self, on_openmp: bool) -> tuple[native.OpenPlan, PlanNotes]:
        self._unit = None
        fixed = {slot for emitted in self._once for slot in emitted.step.writes}
        # An empty value is read though nothing wrote it.
        taken = fixed | {slot for emitted in self._once for slot in emitted.step.reads}
        outputs = [self._claim_output(node, taken) for node in self.schedule.outputs]
        kept = fixed & {slot for emitted in self._each_call for slot in emitted.step.reads}
        held = {slot: self._temporaries.pop(slot) for slot in kept}
        notes = PlanNotes(
            [entry.kernel for entry in self._each_call],
            [entry.id_errors for entry in self._each_call],
            self._input_names,
            tuple(dtype for _, dtype, _ in self._inputs),
            self._trace,
        )
        return self._open_plan(outputs, held, self.context.arenas, on_openmp), notes

    def _claim_output(self, node: Node, taken: set[int]) -> tuple[int, str, tuple[int, ...]]:
        """A temporary that holds just this value becomes the output. Anything else is copied."""
        view = self.view(node)
        nbytes = view.size * dtypes.storage(view.dtype).itemsize
        if view.slot in taken or self._temporaries.get(view.slot) != nbytes or not view.is_dense():
            source, view = view, self.allocate(view.dtype, view.shape)
            self.copy([(source, view)], "output")
        del self._temporaries[view.slot]
        return view.slot, view.dtype, view.shape

    def _open_plan(
        self, outputs: Any, held: Mapping[int, int], arenas: native.Arenas, on_openmp: bool
    ) -> native.OpenPlan:
        once, steps = ([entry.step for entry in part] for part in (self._once, self._each_call))
        touched = {slot for step in (*once, *steps) for slot in (*step.reads, *step.writes)}
        return native.OpenPlan(
            self._trace.program,
            once,
            steps,
            self._inputs,
            outputs,
            {slot: self._constants[slot] for slot in self._constants.keys() & touched},
            self._temporaries,
            held,
            arenas,
            memory.GUARD_BYTES,
            self.max_threads if on_openmp else 1,
        )


def _slot_of(value: View | Reshaped) -> int:
    return value.source.slot if isinstance(value, Reshaped) else value.slot
