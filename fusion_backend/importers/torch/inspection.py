"""What can be learnt of a model without running it."""

import functools
import gc
import inspect
import re
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from fusion_backend._util.torch_internals import DropoutBase, NormBase, submodules_of
from fusion_backend.calling.interface import Attributes
from fusion_backend.errors import CaptureError
from fusion_backend.fallback.stand_in import StandIn
from fusion_backend.importers.torch.aten.layers import training_error

_QUANTIZED = re.compile(
    r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)|torchao|bitsandbytes"
)


def find_module(model: Any) -> nn.Module:
    """The module whose weights `model` reads: itself, a method's owner, or those in its scope."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        return owner
    found = {name: x for name, x in _scope(model).items() if isinstance(x, nn.Module)}
    if len(found) == 1:
        return found.popitem()[1]
    holder = nn.Module().eval()
    submodules_of(holder).update(found)
    return holder


def _scope(function: Any) -> dict[str, Any]:
    """The values that a callable can name."""
    if isinstance(function, functools.partial):
        values = (getattr(function.func, "__self__", function.func), *function.args)
        given = {f"argument_{index}": value for index, value in enumerate(values)}
        return _scope(function.func) | given | function.keywords
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return dict(getattr(getattr(function, "__self__", function), "__dict__", {}))
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # one of them has no value yet
        return {}
    return {**variables.globals, **variables.nonlocals}


def require_capturable(model: nn.Module) -> None:
    """Running a model in training mode once would change it, so this cannot wait for the trace."""
    for path, module in model.named_modules():
        what = f"{path or 'the model'} ({type(module).__name__})"
        if _acts_on_training(module) and module.training:
            raise training_error(what)
        if isinstance(module, StandIn):
            raise CaptureError(
                f"{path or 'the model'} is fused already, and cannot be traced: "
                "capture the original module"
            )
        if _is_quantized(module):
            raise CaptureError(
                f"{what} is already quantized. Capture the float model, and quantize it with "
                "precision='int8'"
            )


def _is_quantized(module: nn.Module) -> bool:
    parts = (module, *module.parameters(recurse=False), *module.buffers(recurse=False))
    packages = [type(x).__module__ for x in parts]
    is_float = packages[0].endswith("functional_modules")  # such as FloatFunctional
    return not is_float and any(map(_QUANTIZED.match, packages))


def _acts_on_training(module: nn.Module) -> bool:
    if isinstance(module, DropoutBase):
        return bool(module.p > 0)
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, NormBase) and module.track_running_stats


def parameters(model: Any) -> inspect.Signature:
    """The signature, without the annotations, which may not pickle."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        signature = inspect.signature(lambda *args, **kwargs: None)
    empty = inspect.Parameter.empty
    return inspect.Signature([p.replace(annotation=empty) for p in signature.parameters.values()])


def plain_attributes(module: nn.Module) -> Attributes:
    """What a stand-in for the module should show too, short of anything that holds weights."""
    public = {k: v for k, v in vars(module).items() if k[0] != "_" and k != "training"}
    return Attributes({k: v for k, v in public.items() if not (callable(v) or holds_tensors(v))})


def holds_tensors(value: Any) -> bool:
    """Whether a tensor or a module can be reached from `value`."""
    seen, pending = set(), [value]
    while pending:
        part = pending.pop()
        if isinstance(part, torch.Tensor | nn.Module):
            return True
        if id(part) not in seen and not isinstance(part, type | ModuleType):
            seen.add(id(part))
            is_function = isinstance(part, FunctionType)  # its globals would lead everywhere
            pending += part.__closure__ or () if is_function else gc.get_referents(part)
    return False
