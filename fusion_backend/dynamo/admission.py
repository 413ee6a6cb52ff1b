"""Which of dynamo's graphs can be fused at all.

Dynamo guards on all that is asked here, so one answer holds for every call of a graph.
"""

from typing import Any

import torch
from torch import fx, nn

from fusion_backend._util.decline import require
from fusion_backend._util.torch_internals import (
    enter_inference_mode,
    exit_inference_mode,
    set_grad_enabled,
    tree_leaves,
)
from fusion_backend.importers.torch.mutation import storages

# They steer autograd alone, and so mean nothing in a graph that needs no gradient.
AUTOGRAD_SWITCHES = (set_grad_enabled, enter_inference_mode, exit_inference_mode)
_RESHAPE_IN_PLACE = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_", "t_"),
    *("transpose_", "swapaxes_", "swapdims_", "requires_grad_", "detach_", "_set_data"),
}
_READ_LAYOUT = {"as_strided", "stride", "storage_offset", "data_ptr"}


def fake_value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def fake_tensors(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(fake_value(node)) if isinstance(x, torch.Tensor)]


def needs_gradients(graph: fx.Graph) -> bool:
    computed = (node for node in graph.nodes if node.op.startswith("call"))
    return any(x.grad_fn is not None for node in computed for x in fake_tensors(node))


def admit(graph: fx.Graph, example_inputs: Any) -> None:
    """Decline a graph that does something that a fused model cannot."""
    require(not torch.is_autocast_enabled("cpu"), "autocast is on")
    for value in example_inputs:
        kind = type(value)
        require(kind in (torch.Tensor, nn.Parameter, torch.SymInt), f"it takes a {kind.__name__}")

    switches = graph.find_nodes(op="call_function", target=set_grad_enabled)
    require(
        not switches or switches[-1].args[0] == torch.is_grad_enabled(),
        "it leaves gradients switched on or off",
    )
    for node in graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        require(name not in _RESHAPE_IN_PLACE, f"{name} changes what a tensor is")
        require(name not in _READ_LAYOUT, f"{name} reads how a tensor lies in memory")
        require(node.kwargs.get("out") is None, f"{name} writes to `out`")
        for tensor in fake_tensors(node):
            require(tensor.device.type == "cpu", f"{node.name} is on {tensor.device}")
            is_dense = tensor.layout == torch.strided and not tensor.is_nested and storages(tensor)
            require(is_dense, f"{node.name} is sparse, nested or inside a transform such as vmap")
