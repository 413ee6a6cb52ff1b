"""A trace whose weights have no values yet, and its fused models: one for each set of weights."""

import dataclasses
import inspect
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend import config
from fusion_backend._util.decline import Decline, require
from fusion_backend._util.locks import LockPerProcess
from fusion_backend._util.torch_internals import version_of
from fusion_backend.calling.arguments import Arguments, Tensor
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.tensors import to_array
from fusion_backend.dynamo.inputs import Inputs
from fusion_backend.errors import InputError
from fusion_backend.graph import Graph, Node
from fusion_backend.graph.remaking import with_weights
from fusion_backend.importers.torch.capture import simplified
from fusion_backend.importers.torch.snapshot import Snapshot
from fusion_backend.importers.torch.tracing import Trace
from fusion_backend.model import FusedModel
from fusion_backend.precision import Precision
from fusion_backend.subgraph.backends import log_decision
from fusion_backend.symbol import Symbol

_MAX_WASTED = 3  # bindings in a row that served one call, before we wait for weights to settle


@dataclass
class _Binding:
    stamp: list[Any]
    watchers: list[Any]  # weak references, which end the binding when a weight dies
    model: FusedModel | None
    was_reused: bool = False


class Template:
    def __init__(
        self, trace: Trace, inputs: Inputs, options: Mapping[str, Any], precision: Precision
    ) -> None:
        self._options, self._precision = options, precision
        self._names, self._statistics = inputs.weight_names, inputs.statistics
        self._interface = _without_weights(trace.interface, len(self._names))
        self._graph = _with_absent_weights(trace.graph, self._names)
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._wasted = 0
        self._lock = LockPerProcess()

    def accepts(self, data: Sequence[torch.Tensor]) -> bool:
        try:
            self._interface.limits.check(data)
        except InputError:
            return False
        return True

    def model_for(self, weights: Sequence[torch.Tensor], data: Sequence[Any]) -> FusedModel:
        """The fused model of these very weights, as they are now. A new one is tried on `data`."""
        key, stamp = tuple(map(id, weights)), self._stamp(weights)
        binding = self._bindings.get(key)
        if binding and binding.model and binding.stamp == stamp:
            binding.was_reused = True
            return binding.model
        with self._lock():
            return self._rebind(key, stamp, weights, data)

    def _stamp(self, weights: Sequence[torch.Tensor]) -> list[Any]:
        """Something that is cheap to read, and differs once a weight has changed."""
        try:
            versions = list(map(version_of, weights))
        except RuntimeError:
            raise Decline("its weights were made in inference mode, unlike earlier ones") from None
        contents = [to_array(weights[index]).tobytes() for index in self._statistics]
        return [versions, [x.data_ptr() for x in weights], contents]

    def _rebind(
        self,
        key: tuple[int, ...],
        stamp: list[Any],
        weights: Sequence[torch.Tensor],
        data: Sequence[Any],
    ) -> FusedModel:
        """Binding costs many calls' time, so weights that keep changing must first repeat."""
        binding = self._bindings.get(key)
        if binding and binding.stamp == stamp:
            self._wasted = 0
        else:
            self._retire(key)
            watchers = [weakref.ref(x, lambda _: self._retire(key)) for x in weights]
            binding = self._bindings[key] = _Binding(stamp, watchers, None)
        is_worthwhile = self._wasted < _MAX_WASTED or config.resolve(self._options).strict
        require(is_worthwhile, "its weights change from call to call")
        binding.model = binding.model or self._bind(weights, data)
        return binding.model

    def _retire(self, key: tuple[int, ...]) -> None:
        if binding := self._bindings.pop(key, None):
            self._wasted = 0 if binding.was_reused else self._wasted + 1
            binding.model = None

    def _bind(self, weights: Sequence[torch.Tensor], example: Sequence[Any]) -> FusedModel:
        options, snapshot = config.resolve(self._options), Snapshot()
        named = zip(self._names, weights, strict=True)
        values = {name: snapshot.constant(x, name).value for name, x in named}
        graph = simplified(with_weights(self._graph, values), options)
        symbol = Symbol(graph, self._interface)
        model = self._precision.bind(symbol, self._options, (tuple(example), {}))
        log_decision(f"torch.compile bound {model!r}", options.verbose)
        report = model.report()
        if report.deviation:
            log_decision(str(report.deviation), options.verbose)
        for entry in report.torch_ops:
            log_decision(f"in torch {entry}", options.verbose)
        return model


def _with_absent_weights(graph: Graph, names: Sequence[str]) -> Graph:
    """The last inputs become named weights, whose values `with_weights` supplies."""
    data = graph.inputs[: len(graph.inputs) - len(names)]
    pairs = zip(graph.inputs[len(data) :], names, strict=True)
    weights = [x.replace(op="constant", name=name) for x, name in pairs]
    return Graph(data, graph.replay([*data, *weights], _in_its_module))


def _in_its_module(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    """Dynamo's graph has no modules left. A node belongs to the one whose weight it reads."""
    owners = (x.name.rpartition(".")[0] for x in inputs if x.is_constant and "." in x.name)
    return node.replace(inputs=inputs, module_path=path) if (path := next(owners, "")) else None


def _without_weights(interface: Interface, count: int) -> Interface:
    """The interface that takes the tensors before the last `count`, and nothing else."""
    specs = interface.limits.inputs[: len(interface.limits.inputs) - count]
    changes_weights = interface.state or any(index >= len(specs) for index in interface.updates)
    require(not changes_weights, "it changes its weights")
    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = inspect.Signature([inspect.Parameter(spec.name, kind) for spec in specs])
    return dataclasses.replace(
        interface,
        arguments=Arguments(parameters, {spec.name: Tensor(spec.name) for spec in specs}),
        limits=dataclasses.replace(interface.limits, inputs=specs),
    )
