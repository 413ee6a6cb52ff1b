"""The callable that stands in for a model."""

import contextlib
import dataclasses
import functools
import logging
import os
import statistics
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_backend import artifact, config, native, onednn
from fusion_backend._util.decline import Decline
from fusion_backend._util.locks import LockPerProcess, building, cached_property
from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.calling.tensors import is_torch, plain, require_changeable, write_back
from fusion_backend.errors import FusionError, InputError
from fusion_backend.graph import Array, dtypes
from fusion_backend.report import Profile, Report, TimedStep, fused_nodes
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.lowering.table import NO_ONEDNN
from fusion_backend.runtime.notes import explain
from fusion_backend.runtime.program import Program
from fusion_backend.runtime.segment import as_raw_bits
from fusion_backend.runtime.shared_program import SharedProgram
from fusion_backend.runtime.state.buffers import Buffers
from fusion_backend.runtime.state.in_place import InPlaceProgram
from fusion_backend.updating.checks import Catalog
from fusion_backend.updating.gate import Gate
from fusion_backend.updating.update import update_model

if TYPE_CHECKING:
    import torch

    from fusion_backend.symbol import Symbol

_PROFILE_SECONDS = 0.25
_PROFILE_RUNS = range(3, 200)


class FusedModel:
    """Called as the model is, from any number of threads. `optimize` and `Symbol.bind` make one."""

    def __init__(
        self,
        symbol: "Symbol",
        options: Mapping[str, Any],
        state: Sequence[Any] | None = None,
        context: Context | None = None,
    ) -> None:
        # Spelled out, so that a copy computes the same whatever its environment says.
        options = {**options, "safe_accumulation": bool(symbol._safe_accumulation)}
        # Nobody else gets this very Symbol, so any other that lives shows who shares its arrays.
        self._symbol, self._options = dataclasses.replace(symbol), options
        self._public_symbol: Callable[[], Symbol | None] = weakref.ref(symbol)
        self._interface = interface = symbol._interface
        self._context = context or Context(config.resolve(options), symbol._shape_check())
        self._program = self._make_program()
        self._verifier = None
        if self._context.options.verify and symbol._is_native:
            from fusion_backend.checking.verification import Verifier  # which needs torch

            assert not isinstance(self._program, InPlaceProgram)
            specs = interface.limits.inputs
            self._verifier = Verifier(symbol._graph, self._program, self._context, specs)
        self._buffers = Buffers(interface.state if state is None else state)
        self._state_lock = LockPerProcess()  # which an update holds too
        self._gate = Gate()
        self._complain()

        # A plan exists only for dtypes and shapes that were checked, so finding one is the check.
        whole = None if self._verifier else self._program.whole
        gives_words = any(spec.dtype == "bfloat16" for spec in self.outputs)  # see `as_numbers`
        is_direct = interface.limits.inputs and not (interface.updates or gives_words)
        self._run_known = whole.run_known if whole and is_direct else lambda tensors: None
        self._bare_count = interface.arguments.bare_count
        self._read, self._build = interface.arguments.read, interface.result.build

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = args if len(args) == self._bare_count and not kwargs else self._read(args, kwargs)
        version = self._gate.version
        try:
            outputs = self._run_known(tensors)
        except (native.IdError, native.NotFiniteError) as error:
            outputs = self._after_fault(error, tensors, version)
        if outputs is None or self._gate.version != version & -2:
            outputs = self._run_and_update(tensors)
        return self._build(outputs)

    @property
    def symbol(self) -> "Symbol":
        """It has the present weights, and keeps them through later updates."""
        with building:
            if (symbol := self._public_symbol()) is None:
                self._public_symbol = weakref.ref(symbol := dataclasses.replace(self._symbol))
        return symbol

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._interface.limits.described_inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        nodes = self._symbol._graph.outputs
        named = self._interface.output_names.items()
        return tuple(
            TensorSpec(name, nodes[x.index].dtype, nodes[x.index].shape) for name, x in named
        )

    def report(self) -> Report:
        """The decisions, with the kernels of the plan that ran last."""
        return Report(
            list(self._symbol._backends),
            fused_nodes(self._symbol._graph),
            list(self._symbol._declined),
            list(self._program.torch_ops),
            self._program.kernels(),
            list(self._context.notes),
            safe_accumulation=self._context.options.safe_accumulation,
            trade_off=list(self._symbol._trade_off),
            deviation=self._symbol._deviation,
        )

    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Prepare for calls of these sizes and all smaller ones. No input or state changes."""
        self._warm(self._read(args, kwargs))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each step of this call, as the median of several. No input or state changes."""
        tensors = self._read(args, kwargs)
        self._run(tensors)
        runs: list[list[TimedStep]] = []
        end = time.perf_counter() + _PROFILE_SECONDS
        while len(runs) < _PROFILE_RUNS.start or (
            len(runs) in _PROFILE_RUNS and time.perf_counter() < end
        ):
            runs.append([])
            self._run(tensors, runs[-1])
        return Profile(
            [
                dataclasses.replace(times[0], seconds=statistics.median(t.seconds for t in times))
                for times in zip(*runs, strict=False)
            ]
        )

    def update_weights(self, weights: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Take new values for some or all weights: by `state_dict` name, or a safetensors file.

        All that was made from them follows. A call sees all of an update or none of it, and an
        error leaves the model as it was.
        """
        if isinstance(weights, str | os.PathLike):
            weights = artifact.read_weights(weights)
        if not isinstance(weights, Mapping):
            raise InputError(
                "the weights must be a mapping by name, or the path of a safetensors file, "
                f"not {type(weights).__name__}"
            )
        update_model(self, weights, {})

    def update_rows(self, name: str, ids: Any, rows: Any) -> None:
        """Like `update_weights` for the rows `ids` of one table, and at the cost of those rows."""
        update_model(self, {}, {name: (ids, rows)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `load`, with no machine and no pickle in it. Writing is atomic."""
        artifact.save(*self._snapshot(), path)

    def as_module(self) -> "torch.nn.Module":
        """A module to put in the original's place, with its signature and plain attributes."""
        from fusion_backend.fallback.stand_in import StandIn

        floats = (x.dtype for x in (*self.outputs, *self.inputs) if x.dtype in dtypes.FLOATS)
        return StandIn(self, self._interface, next(floats, "float32"))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"<FusedModel({inputs}) of {len(self._symbol.nodes)} nodes>"

    def __reduce__(self) -> tuple[Any, ...]:
        symbol, state = self._snapshot()
        return type(self), (symbol, self._options, state)

    def _make_program(self) -> Program | InPlaceProgram | SharedProgram:
        graph, interface, is_native = self._symbol._graph, self._interface, self._symbol._is_native
        may_zero = self._context.options.padded_outputs == "zero" and not interface.updates
        bind = functools.partial(
            Program,
            context=self._context,
            native=is_native,
            allows=interface.limits.allows,
            may_zero=range(len(graph.outputs) if may_zero else 0),
        )
        if any(spec.shared for spec in interface.limits.inputs):
            return SharedProgram.of(graph, interface.limits, self._context, bind)
        if interface.state and is_native and not self._context.options.verify:
            with contextlib.suppress(Decline):
                return InPlaceProgram(graph, interface.updates, len(interface.limits.inputs), bind)
        return bind(graph)

    def _snapshot(self) -> tuple["Symbol", list[Array]]:
        """The weights and the state of one moment, which no later call or update changes."""
        with self._state_lock():
            return self.symbol, self._buffers.committed()

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self._symbol)

    def _beside(self, symbol: "Symbol") -> "FusedModel":
        """A binding of the same model with other weights. It works on our state."""
        other = FusedModel(symbol, self._options, (), self._context.for_other_weights())
        other._buffers = self._buffers
        return other

    def _take_over(self, other: "FusedModel") -> None:
        """Serve by the binding that `_beside` gave."""
        names = "_symbol", "_context", "_program", "_verifier", "_run_known"
        vars(self).update({name: vars(other)[name] for name in names}, _public_symbol=lambda: None)

    def _call_flat(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """A call with no structure: from a tensor for each of `inputs` to the graph's outputs."""
        version = self._gate.version
        try:
            outputs = self._run_known(tensors)
        except (native.IdError, native.NotFiniteError) as error:
            outputs = self._after_fault(error, tensors, version)
        if outputs is not None and self._gate.version == version & -2:
            return outputs
        with self._blaming_inputs():
            return self._run_and_update(tensors)

    def _after_fault(
        self, error: Exception, tensors: Sequence[Any], version: int
    ) -> list[Any] | None:
        """Report a bad id, or rerun in float32 an int8 call that met a NaN.

        The model has no state, so a rerun is safe. None if a write of rows may be the cause.
        """
        if self._gate.version != version & -2:
            return None
        if isinstance(error, native.IdError):
            raise explain(error) from None
        return self._run(tensors, emulate=True)

    @contextlib.contextmanager
    def _blaming_inputs(self) -> Iterator[None]:
        """For inputs from a file or a request, which torch may refuse with an error of any kind."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FusionError | MemoryError) or not self._program.torch_ops:
                raise
            if "can't allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            raise InputError(f"torch refused these inputs: {error}") from error

    def _warm(self, tensors: Sequence[Any]) -> None:
        sizes: dict[str, int] = {}
        self._run(tensors, found=sizes)
        self._program.warm(sizes)

    def _run(
        self,
        tensors: Sequence[Any],
        timings: list[TimedStep] | None = None,
        emulate: bool = False,
        found: dict[str, int] | None = None,
    ) -> list[Any]:
        """The call's free sizes are put in `found`."""
        limits = self._interface.limits
        tensors = [plain(spec.name, x) for spec, x in zip(limits.inputs, tensors, strict=True)]
        as_torch = not tensors or any(map(is_torch, tensors))
        checked, sizes = limits.check(tensors), {} if found is None else found

        def run() -> list[Any]:
            self._buffers.roll_back()
            values, program = [*tensors, *self._buffers.arrays], self._program
            sizes.clear()
            sizes.update(checked)
            if timings is not None:
                timings.clear()
            elif self._verifier:
                return self._verifier.run(values, sizes, as_torch)
            if isinstance(program, InPlaceProgram):
                return program.run(values, sizes, as_torch, timings, self._buffers)
            return (program.emulation if emulate else program).run(values, sizes, as_torch, timings)

        try:
            with self._holding_state():
                return self._gate.read(run)
        except native.IdError as error:
            raise explain(error) from None

    def _run_and_update(self, tensors: Sequence[Any]) -> list[Any]:
        if not (updates := self._interface.updates):
            return self._run(tensors)
        with self._holding_state():
            outputs, nodes, buffers = self._run(tensors), self._symbol._graph.inputs, self._buffers
            for index in filter(len(tensors).__gt__, updates):
                require_changeable(index, tensors, [node.name for node in nodes])
            for index, output in updates.items():
                if (value := outputs[output]) is None:  # it was written in place
                    continue
                if (place := index - len(tensors)) >= 0:
                    buffers.replace(place, target := np.empty_like(buffers.arrays[place]))
                else:
                    target = tensors[index]
                if nodes[index].dtype == "bfloat16":  # which torch hands to NumPy as raw words
                    target, value = as_raw_bits(target), as_raw_bits(value)
                write_back(target, value)
            buffers.commit()  # so Ctrl-C, a fork or a save never sees half of a change
        return outputs

    def _holding_state(self) -> contextlib.AbstractContextManager[Any]:
        return self._state_lock() if self._buffers.arrays else contextlib.nullcontext()

    def _complain(self) -> None:
        """Of what runs in torch: with an error under `strict`, else only if it is a surprise."""
        torch_ops = self._program.torch_ops
        lacks_onednn = any(entry.reason == NO_ONEDNN for entry in torch_ops)
        if self._context.options.strict and lacks_onednn:
            raise FusionError(f"strict is on, and {NO_ONEDNN}: {onednn.choose().why}")
        if self._context.options.strict and torch_ops:
            listed = "".join(f"\n  {entry}" for entry in torch_ops)
            raise FusionError(
                f"strict is on, and {len(torch_ops)} nodes would run in torch:{listed}"
            )
        if lacks_onednn:
            _warn_of_missing_onednn()


@functools.cache
def _warn_of_missing_onednn() -> None:
    logging.getLogger("fusion_backend").warning(
        "%s, so convolutions run in torch: %s", NO_ONEDNN, onednn.choose().why
    )
