"""What torch tensors and NumPy arrays have in common, without importing torch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_backend.errors import InputError
from fusion_backend.ops import dtypes


def is_torch(value: object) -> bool:
    # Another thread may be half way through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def dtype_name(tensor: Any) -> str:
    if isinstance(tensor, np.ndarray):
        return str(tensor.dtype.name)
    return str(tensor.dtype).removeprefix("torch.")


def plain(name: str, value: Any) -> Any:
    """The input `name` in a form whose memory native code can read as it lies."""
    if isinstance(value, np.ndarray | np.generic):
        # `np.ma` would import it, and the child of a fork hangs on an import that was under way.
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise InputError(f"input {name!r} is a masked array; fill it first")
        return np.require(value, value.dtype.newbyteorder("="), ["ALIGNED", "ENSUREARRAY"])
    if not is_torch(value):
        raise InputError(
            f"input {name!r} must be a torch tensor or a NumPy array, not {type(value).__name__}"
        )
    torch = sys.modules["torch"]
    if value.device.type != "cpu":
        raise InputError(f"input {name!r} is on {value.device}; expected a tensor on the CPU")
    if value.layout != torch.strided or value.is_nested:
        raise InputError(f"input {name!r} is sparse, nested or opaque; expected a dense tensor")
    return value.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()


def require_changeable(index: int, tensors: Sequence[Any], names: Sequence[str]) -> None:
    """The graph takes its inputs to be apart, so that a change to one shows in no other."""
    target = tensors[index]
    if isinstance(target, np.ndarray | np.generic) and not target.flags.writeable:
        raise InputError(f"input {names[index]!r} is read-only, and the model changes it")
    memory = to_array(target)
    for other, tensor in enumerate(tensors):
        if other != index and np.shares_memory(memory, to_array(tensor)):
            raise InputError(
                f"the model changes input {names[index]!r}, which shares memory with input "
                f"{names[other]!r}: pass a copy of one"
            )


def to_array(tensor: Any) -> Any:
    """A tensor's memory as an array, of raw bits where NumPy lacks the dtype. An array as it is."""
    if not is_torch(tensor):
        return tensor
    raw = getattr(sys.modules["torch"], dtypes.storage(dtype_name(tensor)).name)
    return tensor.detach().resolve_conj().resolve_neg().view(raw).numpy()


def write_back(target: Any, value: Any) -> None:
    """Change an input as the model would have."""
    if isinstance(target, np.ndarray):
        target[...] = to_array(value)
    else:
        target.detach().copy_(value)
