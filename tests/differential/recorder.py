"""A stand-in for `torch.export` that takes milliseconds, for graphs of fixed sizes.

Export spends tenths of a second on a small model. This runs the model on real tensors and
notes the operators that it calls, before any is decomposed. The rest of capture is unchanged.
"""

import contextlib
import operator
from types import SimpleNamespace
from unittest import mock

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend.importers.torch import mutation

_export = torch.export.export


@contextlib.contextmanager
def in_place_of_export():
    """What only export can trace still goes to export."""

    def export(module, inputs, dynamic_shapes):
        if dynamic_shapes is None:
            with contextlib.suppress(_NeedsExport):
                return _Recorder().record(module, [x.clone() for x in inputs])
        return _export(module, inputs, dynamic_shapes=dynamic_shapes)

    with mock.patch.object(torch.export, "export", export):
        yield


class _NeedsExport(Exception):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._graph, self._inputs, self._constants = fx.Graph(), [], {}
        self._nodes = {}  # by the tensor's id, and with the tensor, so that no id is used again

    def record(self, module, inputs):
        for x in inputs:
            self._add_input(x, InputKind.USER_INPUT)
        with torch._C._AutoDispatchBelowAutograd(), self:
            outputs = module(*inputs)
        self._graph.output(self._as_nodes(outputs))
        if mutation._needs_functionalising(self._graph):
            raise _NeedsExport
        returned = [SimpleNamespace(kind=OutputKind.USER_OUTPUT, target=None)] * len(outputs)
        return SimpleNamespace(
            graph=self._graph,
            graph_signature=SimpleNamespace(input_specs=self._inputs, output_specs=returned),
            constants=self._constants,
            state_dict={},
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags:
            raise _NeedsExport
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.lift_fresh_copy.default
        node = self._graph.call_function(func, *self._as_nodes((args, kwargs or {})))
        result = func(*args, **(kwargs or {}))
        self._bind(node, result)
        for index, part in enumerate(result if isinstance(result, list | tuple) else ()):
            self._bind(self._graph.call_function(operator.getitem, (node, index)), part)
        return result

    def _as_nodes(self, value):
        return pytree.tree_map_only(torch.Tensor, self._node, value)

    def _node(self, x):
        if id(x) not in self._nodes:
            self._constants[self._add_input(x, InputKind.CONSTANT_TENSOR)] = x
        return self._nodes[id(x)][0]

    def _add_input(self, x, kind):
        name = f"tensor_{len(self._inputs)}"
        self._inputs.append(SimpleNamespace(kind=kind, target=name, arg=None))
        self._bind(self._graph.placeholder(name), x)
        return name

    def _bind(self, node, value):
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node, value
