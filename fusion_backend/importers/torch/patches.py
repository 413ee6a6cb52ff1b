"""Replacements for the functions on which export would fix a free size or lose a mutation.

Each patch holds only while the model is traced, and changes no answer.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fusion_backend._util.torch_internals import buffers_of, data_property, schema_of

STAND_INS = "fusion_backend"  # the namespace of operators that stand for ATen's of the same name
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class ExportableOps(TorchFunctionMode):
    def __init__(self) -> None:
        self._replacements = _replacements()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **(kwargs or {}))


@functools.cache
def _replacements() -> dict[Any, Callable[..., Any]]:
    return {
        data_property.__set__: _set_data,
        functional.dropout: _dropout,
        functional.max_pool1d: _max_pool1d,
        torch.max_pool1d: _max_pool1d,
        **{getattr(torch, name): _whole_recurrent_layer(name) for name in _RECURRENT},
    }


class StableSorts(TorchFunctionMode):
    """For eager, as the oracle of a trace: unless it is asked, it leaves equals in any order."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and func in (torch.sort, torch.argsort, torch.Tensor.sort, torch.Tensor.argsort):
            named = dict(zip(("dim", "descending"), args[1:], strict=False))
            return func(args[0], **named | (kwargs or {}) | {"stable": True})
        return func(*args, **(kwargs or {}))


def _set_data(x: torch.Tensor, value: torch.Tensor) -> None:
    if (x.shape, x.dtype) != (value.shape, value.dtype):
        raise RuntimeError("an assignment to `.data` changes a tensor's shape or dtype")
    x.detach().copy_(value)


@contextlib.contextmanager
def numpy_tiling() -> Iterator[None]:
    """Positions are often made by `np.tile(positions, [batch, 1])`, which would fix the batch."""
    tile = np.tile

    def tile_by_sizes(array: Any, reps: Any) -> Any:
        is_free = isinstance(reps, list | tuple) and any(type(n) is torch.SymInt for n in reps)
        return torch.tensor(array).tile(reps) if is_free else tile(array, reps)

    with mock.patch.object(np, "tile", tile_by_sizes):
        yield


def _dropout(x: torch.Tensor, p: float, training: bool, inplace: bool) -> torch.Tensor:
    """Eager returns the tensor itself, so a later change shows in both. Export makes a copy."""
    return functional.dropout(x, p, training, inplace) if training and p else x


def _max_pool1d(*args: Any, **kwargs: Any) -> Any:
    """The form without indices reads the length as a plain number."""
    return functional.max_pool1d_with_indices(*args, **kwargs)[0]


@functools.cache
def _stand_in(name: str, signature: str, shapes: Callable[..., Any]) -> Any:
    torch.library.define(f"{STAND_INS}::{name}", signature)
    torch.library.register_fake(f"{STAND_INS}::{name}", shapes)
    return operator.attrgetter(f"{STAND_INS}.{name}")(torch.ops)


def _recurrent_stand_in(name: str) -> Any:
    """To learn such a layer's shapes export unrolls it, which fixes the length."""
    schema = str(schema_of(getattr(torch.ops.aten, name).input))
    signature = schema[schema.index("(") :]
    # The second overload takes the length of each sequence too.
    padded = signature.replace(") ->", ", Tensor lengths) ->")
    _stand_in(f"{name}.padded", padded, _recurrent_shapes)
    _stand_in(f"{name}.input", signature, _recurrent_shapes)
    return getattr(getattr(torch.ops, STAND_INS), name)


def _whole_recurrent_layer(name: str) -> Callable[..., Any]:
    stand_in = _recurrent_stand_in(name).input

    def layer(*args: Any) -> Any:
        is_packed = isinstance(args[3], list | tuple)
        return (getattr(torch, name) if is_packed else stand_in)(*args)

    return layer


def _recurrent_shapes(x: torch.Tensor, state: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    is_bidirectional = settings[5]
    states = [state] if isinstance(state, torch.Tensor) else state
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    return x.new_empty(*x.shape[:2], width), *(part.new_empty(part.shape) for part in states)


class WithLengths(TorchFunctionMode):
    """In this block, a recurrent layer stops each sequence at its length."""

    def __init__(self, lengths: torch.Tensor) -> None:
        self._lengths = lengths
        self._layers = {getattr(torch, x): _recurrent_stand_in(x).padded for x in _RECURRENT}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._layers:
            return self._layers[func](*args, self._lengths)
        return func(*args, **(kwargs or {}))


def up_to_the_longest(padded: torch.Tensor, is_reached: torch.Tensor) -> Any:
    """`padded[:, is_reached]`, under a name that lets a converter know it for unpacking."""
    signature = "(Tensor padded, Tensor is_reached) -> Tensor"
    return _stand_in("_up_to_the_longest", signature, _shorter_shape)(padded, is_reached)


def _shorter_shape(padded: torch.Tensor, is_reached: torch.Tensor) -> torch.Tensor:
    length = torch.library.get_ctx().new_dynamic_size()
    return padded.new_empty(padded.shape[0], length, *padded.shape[2:])


@contextlib.contextmanager
def assignments_in_place(model: nn.Module) -> Iterator[list[Any]]:
    """Turn each `self.buffer = value` into a copy: export sees those of the top module alone.

    The list is for the model's outputs, as one of them may be a buffer as it was.
    """
    tables = map(buffers_of, model.modules())
    before = [(buffers, name, x) for buffers in tables for name, x in buffers.items()]
    outputs: list[Any] = []
    yield outputs
    assigned = [
        (buffers, name, old, new.clone())
        for buffers, name, old in before
        if old is not None and name in buffers and (new := buffers[name]) is not old
        if new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)
    ]
    if assigned:
        outputs[:] = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
    for buffers, name, old, new in assigned:
        buffers[name] = old
        with torch.inference_mode(old.is_inference()), torch.no_grad():
            old.copy_(new)


@contextlib.contextmanager
def inference_weights_frozen(model: nn.Module) -> Iterator[None]:
    """Export fails on a weight that was made in inference mode and asks for gradients."""
    weights = [x for x in model.parameters() if x.is_inference() and x.requires_grad]
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        with torch.inference_mode():
            for weight in weights:
                weight.requires_grad_(True)
