"""The nodes that run in torch, and which of them a file may hold.

That is ATen's public operators that change no argument and touch no file, arithmetic on numbers,
and the control flow that is made of those. Saving asks the same as loading, and so fails first.
"""

import functools
import re
from typing import Any

import torch

from fusion_backend._util.torch_internals import (
    OpOverload,
    has_dispatch_kernel,
    qualified_name_of,
    schema_of,
)
from fusion_backend.artifact import values
from fusion_backend.artifact.values import Json, expect, part, typed
from fusion_backend.errors import ArtifactError
from fusion_backend.fallback.interpreter import Input, Operator, Routine, find_torch_op
from fusion_backend.graph import Node

_BESIDE_ATEN = frozenset(
    f"{space}.{name}"
    for space, names in {
        "operator": "add sub mul truediv floordiv mod neg pos abs and_ or_ not_ "
        "eq ne lt le gt ge getitem",
        "math": "ceil floor trunc sqrt",
        "torch": "as_tensor sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum _sym_sqrt",
        "higher_order": "cond while_loop map_impl scan wrap_with_set_grad_enabled "
        "wrap_with_autocast",
    }.items()
    for name in names.split()
)
# ATen's private operators may trust their arguments. These do not, and export emits them.
_CHECKED_PRIVATE = re.compile(
    r"_(assert_(async|scalar|tensor_metadata)|local_scalar_dense|to_copy|conj|neg_view"
    r"|(log_|safe_)?softmax|is_(all|any)_true|unique2?|fft_(c2c|c2r|r2c)|weight_norm"
    r"|adaptive_avg_pool[23]d|upsample_(nearest_exact[123]d|bi(linear|cubic)2d_aa)"
    r"|native_batch_norm_legit_no_training|linalg_check_errors)"
)
# Files, memory that nothing wrote, and kernels that take indices or packed memory on trust.
_UNSAFE = re.compile(
    r"file|empty|backward|sparse|unsafe|quantize|^q_|^(set|resize|record_stream|pin_memory)(_|$)"
    r"|mkldnn|cudnn|miopen|fbgemm|thnn|slow_conv|batch_norm_(elemt|gather|stats|update)"
    r"|^native_batch_norm|ctc_loss|fractional_max_pool|ldl_solve|segment_reduce"
)
_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


@functools.lru_cache(maxsize=1024)
def _why_refused(name: str) -> str | None:
    if name in _BESIDE_ATEN:
        return None
    if not (match := re.fullmatch(r"aten\.(\w+)\.\w+", name, re.ASCII)):
        return "is not an operator of ATen"
    try:
        operator = find_torch_op(name)
    except (AttributeError, RuntimeError):
        operator = None
    if not isinstance(operator, OpOverload):
        return f"is not an operator of torch {torch.__version__}"
    # TorchScript's built-ins, such as `save`, share the namespace but are not dispatched.
    if not has_dispatch_kernel(qualified_name_of(operator)):
        return "is not an operator on tensors"
    if schema_of(operator).is_mutable:
        return "changes its arguments"
    is_private = match[1][0] == "_" and not match[1].endswith("__")
    if _UNSAFE.search(match[1]) or (is_private and not _CHECKED_PRIVATE.fullmatch(match[1])):
        return "reaches beyond its arguments, or does not check them"
    return None


def _allowed(name: Json) -> str:
    why = _why_refused(typed(name, str, "an operator"))
    expect(why is None, f"a file may run only pure ATen operators, and {name!r} {why}")
    return str(name)


def encode_attrs(node: Node) -> Json:
    try:
        _allowed(node.op)
        return {name: values.encode(x, _encode) for name, x in node.attrs.items()}
    except ArtifactError as error:
        raise ArtifactError(f"node {node.name!r}: {error}") from None


def _encode(value: Any) -> Json:
    if isinstance(value, Input):
        return {"input": value.index}
    if isinstance(value, Operator):
        return {"operator": _allowed(value.name)}
    if isinstance(value, Routine):
        calls = tuple((_allowed(name), args, kwargs) for name, args, kwargs in value.calls)
        return {"routine": values.encode((calls, value.result), _encode)}
    if isinstance(value, _CONSTANTS) or (isinstance(value, torch.device) and value.type == "cpu"):
        return {"torch": str(value).removeprefix("torch.").partition(":")[0]}
    return values.encode(value)


def decode_attrs(op: str, given: dict[str, Json], inputs: int) -> dict[str, Any]:
    _allowed(op)
    expect(given.keys() <= {"args", "kwargs", "reason", "impure"}, "it has unknown attributes")

    def argument(kind: str, content: Json) -> Any:
        value = _decode(kind, content)
        expect(not isinstance(value, Input) or value.index < inputs, f"it has no input {content}")
        return value

    attrs = {name: values.decode(x, argument) for name, x in given.items()}
    for name, kind in (("args", tuple), ("kwargs", dict), ("reason", str)):
        part(attrs, name, kind)
    expect(attrs["reason"], "it gives no reason to run in torch")
    return attrs


def _decode(kind: str, content: Json) -> Any:
    match kind, content:
        case "input", int(index) if index >= 0:
            return Input(index)
        case "operator", name:
            return Operator(_allowed(name))
        case "routine", [list(), _]:
            calls, result = values.decode(content, _decode)
            return Routine(
                tuple((_allowed(op), args, kwargs) for op, args, kwargs in calls), result
            )
        case "torch", "cpu":
            return torch.device("cpu")
        case "torch", str(name) if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
    return values.unknown(kind, content)
