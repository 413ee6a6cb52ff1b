"""In-place ops, and the blocks that run under a mode such as `autocast`.

Functionalising a program takes seconds. Most in-place ops change a value that nothing else sees,
and are simply read as their out-of-place forms.
"""

import contextlib
import operator
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import fx
from torch.export import ExportedProgram

from fusion_backend._util.torch_internals import (
    OpOverload,
    address_of,
    annotate,
    autocast_block,
    grad_mode_block,
    schema_of,
)

RENORM = torch.ops.aten.embedding_renorm_.default
_MODE_BLOCKS = (grad_mode_block, autocast_block)
_AUTOCAST_OFF = "fusion_backend.autocast_off"


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and schema_of(target).is_mutable


def functional_twin(target: Any) -> Any:
    """The operator that returns what `target` writes to its first argument, if there is one."""
    name, overload = target.__name__.split(".")
    twin = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, target.namespace), twin, None) if twin != name else None
    found = getattr(packet, overload, None)
    # One that returns nothing, such as `_foreach_add_`, is seen through its arguments alone.
    if found is None or not schema_of(target).returns or _parameters(found) != _parameters(target):
        return None
    return found


def _parameters(target: Any) -> list[str]:
    return [argument.name for argument in schema_of(target).arguments]


def functionalised(program: ExportedProgram) -> ExportedProgram:
    """`program`, with no change left that is seen other than through an op's result."""
    if not _needs_functionalising(program.graph):
        return program
    with warnings.catch_warnings(), _annotating_autocast_off(program.graph_module):
        warnings.simplefilter("ignore")
        return cast(ExportedProgram, program.run_decompositions({}))


def is_autocast_off(node: fx.Node) -> bool:
    """Whether a node of a functionalised program came from a block that turns autocast off."""
    return _AUTOCAST_OFF in node.meta.get("custom", {})


@contextlib.contextmanager
def _annotating_autocast_off(root: fx.GraphModule) -> Iterator[None]:
    """Functionalising drops the metadata inside a block, but keeps what is annotated as it runs.

    Only the CPU's blocks count: with no GPU, torch records even `autocast("cuda")` as turned off.
    """
    blocks = set()
    for module in (x for x in root.modules() if isinstance(x, fx.GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=autocast_block):
            device, _dtype, is_enabled, _caches, block, *_ = node.args
            if device == "cpu" and not is_enabled:
                blocks.add(module.get_submodule(block.target))
    for block in blocks:
        block.forward = annotate({_AUTOCAST_OFF: True})(block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _needs_functionalising(graph: fx.Graph) -> bool:
    """Whether some change can be seen other than through the changing op's own result.

    Functionalising also opens the blocks that run under `no_grad`, `autocast` or `vmap`.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_read: dict[fx.Node, int] = {}  # for each base: of it, or of any view of it so far
    base: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.target in _MODE_BLOCKS or "functorch" in getattr(node.target, "__module__", ""):
            return True
        source = _aliased_input(node)
        base[node] = root = base[source] if source else node
        if node.target is RENORM and is_foldable_renorm(root):
            continue
        if mutates(node.target):
            if not functional_twin(node.target) or root.op != "call_function":
                return True
            if last_read.get(root, 0) > position[node]:
                return True
        reads = [position[user] for user in node.users]
        last_read[root] = max([last_read.get(root, 0), *reads])
    return False


def _aliased_input(node: fx.Node) -> fx.Node | None:
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    results = schema_of(node.target).returns if isinstance(node.target, OpOverload) else ()
    declared = any(result.alias_info for result in results)
    if declared or node.target is operator.getitem or "dropout" in str(node.target):
        return node.all_input_nodes[0]
    own = storages(node.meta.get("val"))
    return next((x for x in node.all_input_nodes if storages(x.meta.get("val")) & own), None)


def storages(value: Any) -> set[int]:
    """The identities of the blocks of memory behind a tensor, or behind a sequence of them."""
    if isinstance(value, list | tuple):
        return set().union(*map(storages, value))
    try:
        return {address_of(value.untyped_storage())}
    except (AttributeError, NotImplementedError):  # no tensor, or one such as `vmap` makes
        return set()


def renormed_table(node: fx.Node) -> fx.Node:
    """The table that an `embedding_renorm_` node changes."""
    table = node.all_input_nodes[0]
    return table.all_input_nodes[0] if table.target is torch.ops.aten.detach.default else table


def is_foldable_renorm(table: fx.Node) -> bool:
    """Whether every row of `table` that is read was clipped to one `max_norm` just before.

    Then all its rows can be clipped once, at capture.
    """
    limits, clipped = set(), set()
    for user in sorted(table.users):
        if user.target is torch.ops.aten.detach.default and len(user.users) == 1:
            user = next(iter(user.users))
        if user.target is RENORM and not user.users:
            limits.add(user.args[2:])
            clipped.add(user.args[1])
        elif "aten.embedding" not in str(user.target) or user.args[1] not in clipped:
            return False
    return table.op == "placeholder" and len(limits) == 1
