"""Where correct kernels, torch's own among them, disagree by more than rounding.

That happens at NaN, overflow and underflow. So some of a `Reference`'s noisy runs, its trials,
compute an operator as another kernel would.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusion_backend._util.torch_internals import tree_map, tree_map_only

SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_NAN_ROW_TRIAL = 4
UNROUNDED_TRIAL = 5
_NAN_TRIAL, _LIMIT_TRIAL = 6, 7
_FLUSHING_TRIAL = 8
_ZERO_SIGN_TRIAL = 10
_PRODUCTS = ("mm", "bmm", "addmm", "convolution")
_BLENDS = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_IN_PLACE = re.compile(r"\w*[^_]_(\.\w+)?|__setitem__")


def alternative_result(trial: int, name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """The result of the ATen operator `name`, or None if this trial leaves it to torch."""
    if name == "gelu" and trial in (_NAN_TRIAL, _LIMIT_TRIAL):
        # Near infinity, some of torch's kernels overflow and some give the limit.
        is_huge = args[0].isinf() | (args[0] > torch.finfo(args[0].dtype).max / 2)
        limit = math.nan if trial == _NAN_TRIAL else args[0].relu()
        return torch.where(is_huge, limit, func(*args, **kwargs))
    if name in _BLENDS and trial == _NAN_TRIAL and not args[2]:
        return _without_fused_weights(func(*args, **kwargs), args[0].shape, args[3:])
    if name in _PRODUCTS and trial == _FLUSHING_TRIAL and args[0].is_floating_point():
        # Fused attention, torch's too, and bfloat16 instructions take a subnormal for 0.
        tiny = torch.finfo(torch.float32).tiny
        args = tree_map_only(Tensor, lambda x: x.masked_fill(x.abs() < tiny, 0), args)
        return func(*args, **kwargs)
    if name in _PRODUCTS and trial == _ZERO_SIGN_TRIAL and args[0].is_floating_point():
        # A sum of -0 alone is -0 if it starts from its first term, and 0 if it starts from 0.
        result = func(*args, **kwargs)
        return torch.where(result == 0, -result, result)
    return None


def _without_fused_weights(resized: Tensor, shape: Any, scales: Any) -> Tensor:
    """Where a result lies on a pixel, the next one's weight is 0, or by FMA about 1e-8.

    The first makes NaN of an infinity there, and the second keeps it.
    """
    for axis in range(2, len(shape)):
        count, scale = resized.shape[axis], (*scales, None, None, None)[axis - 2]
        places = (torch.arange(count).double() + 0.5) / (scale or count / shape[axis]) - 0.5
        is_on_a_pixel = (places - places.round()).abs() < 1e-9
        along_axis = is_on_a_pixel.view(count, *[1] * (len(shape) - axis - 1))
        resized = resized.masked_fill(resized.isinf() & along_axis, math.nan)
    return resized


class AlternativeAttention(TorchFunctionMode):
    """Torch's own kernels disagree on scores that are not finite.

    Under a causal mask they may or may not reach the result, and a row of NaN may become zeros.
    """

    def __init__(self, trial: int) -> None:
        # Half the trials mask those scores, to show the noise in the numbers that then come out.
        self._hides, self._spreads = trial % 2 == 1, trial == _NAN_ROW_TRIAL

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.scaled_dot_product_attention or len(args) < 3:
            return func(*args, **kwargs)
        if self._hides and kwargs.get("is_causal"):
            query, key, value = args[:3]
            return _causal_by_formula(query, key, value.nan_to_num(0, 0, 0), kwargs.get("scale"))
        result = func(*args, **kwargs)
        if not self._spreads:
            return result
        is_lost = ~(args[0] @ args[1].mT).isfinite().any(-1, keepdim=True)
        return result.masked_fill(is_lost, math.nan)


def _causal_by_formula(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """A hidden score is replaced, whatever it was, and a row of nothing but -inf gives zeros."""
    if query.ndim > 2 and key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    is_hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    scores = scores.masked_fill(is_hidden, -math.inf)
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0) @ value


class Unrounded(TorchFunctionMode):
    """16-bit operators in float32, as inside a fused node, where nothing overflows on the way."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.float() if x.dtype in SIXTEEN_BITS else x
            return torch.float32 if isinstance(x, torch.dtype) and x in SIXTEEN_BITS else x

        kwargs = kwargs or {}
        if not _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            args, kwargs = tree_map(widened, (args, kwargs))
        if func is torch.nn.functional.gelu:  # on AVX-512, torch makes NaN of +inf
            return torch.where(args[0].isposinf(), args[0], func(*args, **kwargs))
        return func(*args, **kwargs)
