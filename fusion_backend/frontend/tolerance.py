"""Telling a wrong answer from one that was rounded differently.

No fixed tolerance can: one that lets `floor`, a cancellation or an int8 step through lets a lost
factor through too. So the reference is run again with noise of a few roundings on each operator,
and each element may differ by a small multiple of what that noise does to it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend.frontend.readings import (
    SIXTEEN_BITS,
    UNROUNDED_TRIAL,
    OtherAttention,
    Unrounded,
    other_result,
)

_NOISE = {torch.float64: 1e-14, torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_MARGIN = 4
_TRIALS = 32
_LANDING_TRIAL = 9
_SIXTEEN_BIT_TRIALS = 256  # such noise reaches far, and seldom finds a narrow step within its reach

_EXACT = frozenset(
    "_to_copy _unsafe_view clone copy cat stack index index_select gather embedding where "
    "masked_fill constant_pad_nd repeat flip roll full full_like ones ones_like zeros zeros_like "
    "fill scalar_tensor arange empty empty_like abs neg relu clamp clamp_min clamp_max hardtanh "
    "maximum minimum amax amin floor ceil round trunc sign".split()
)
_EXACT_ON_WHOLE_NUMBERS = frozenset({"add", "sub", "mul"})  # such as ids and int8 steps
_SUMS = frozenset({"addcmul", "addcdiv", "lerp"})  # which may or may not round their product
# Near their zeros, these are differences of numbers near 1.
_CURVES = frozenset(
    "gelu silu mish elu softplus hardswish hardsigmoid sigmoid tanh erf sin cos log "
    "_log_softmax log_sigmoid_forward".split()
)


class Reference:
    """What `compute` gives in torch, and how far from that rounding alone can lead.

    `compute` is called many times, and must give the same each time. `precision` is the narrowest
    dtype that an answer may have been computed in, where that is narrower than the reference's.
    `slack` gives, for each value, a difference that is allowed in any case.
    """

    def __init__(
        self,
        compute: Callable[[], Sequence[Tensor]],
        precision: torch.dtype = torch.float64,
        slack: Callable[[Tensor], float] = lambda value: 0,
    ) -> None:
        self.values = list(compute())
        self._compute, self._precision = compute, precision
        self._trials = 0
        self._most_trials = _SIXTEEN_BIT_TRIALS if precision in SIXTEEN_BITS else _TRIALS
        self._allowed = [_last_bits(x, precision) + slack(x) for x in self.values]
        self._losses = [torch.zeros(x.shape) for x in self.values]  # trials that gave no number
        self._poles = [torch.zeros(x.shape) for x in self.values]  # the sign of a trial's infinity
        self._flips = [torch.zeros(x.shape, dtype=torch.bool) for x in self.values]

    def difference(self, answers: Sequence[Tensor]) -> tuple[int, str] | None:
        """The position of the first answer that is wrong, and how. None if all are right."""
        for index, (answer, value) in enumerate(zip(answers, self.values, strict=True)):
            if (answer.dtype, answer.shape) != (value.dtype, value.shape):
                return index, f"is {_type(answer)}, not {_type(value)}"
            while (wrong := self._wrong(index, answer)).any():
                if self._trials == self._most_trials:
                    at = tuple(wrong.nonzero()[0].tolist())
                    return index, (
                        f"has {answer[at].item():.8g} for {value[at].item():.8g} at {list(at)}, "
                        f"where rounding explains {self._allowed[index][at].item():.2g}; "
                        f"{int(wrong.sum())} of {wrong.numel()} values differ"
                    )
                self._widen()
        return None

    def _wrong(self, index: int, answer: Tensor) -> Tensor:
        """A trial's NaN excuses no number, unless too few trials are left to judge.

        Its infinity excuses those that lie on the way there, and any if a trial crossed that pole.
        """
        value, losses = self.values[index], self._losses[index]
        is_excused = ((losses > 0) & ~answer.isfinite()) | (losses > self._most_trials * 3 / 4)
        if answer.is_floating_point():
            pole = self._poles[index]
            is_on_the_way = (answer.double() - value) * pole > 0
            is_excused |= value.isfinite() & (is_on_the_way | (self._flips[index] & (pole != 0)))
        return (_distance(answer, value) > self._allowed[index]) & ~is_excused

    def _widen(self) -> None:
        self._trials += 1
        is_wide = self._trials == UNROUNDED_TRIAL and self._precision in SIXTEEN_BITS
        mode = Unrounded() if is_wide else _Noise(self._trials, self._precision)
        try:
            with mode, OtherAttention(self._trials):
                noisy = self._compute()
        except (IndexError, RuntimeError):  # the noise moved an id out of its table
            return
        for index, (x, value) in enumerate(zip(noisy, self.values, strict=True)):
            if x.shape == value.shape:
                distance = _distance(x := x.to(value.dtype), value)
                is_lost = ~x.isfinite() & (distance > 0)
                self._losses[index] += is_lost
                if x.is_floating_point():
                    self._poles[index] = x.sign().where(x.isinf(), self._poles[index])
                    self._flips[index] |= x.sign() * value.sign() < 0
                distance = distance.masked_fill(is_lost, 0)
                self._allowed[index] = self._allowed[index].maximum(_MARGIN * distance)


def _type(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"


def _noise(dtype: torch.dtype, precision: torch.dtype) -> float:
    return max(_NOISE[dtype], _NOISE[precision]) if dtype in _NOISE else 0.0


def _magnitudes(x: Tensor) -> Tensor:
    return x.abs().double().nan_to_num(0, 0, 0)


def _last_bits(x: Tensor, precision: torch.dtype) -> Tensor:
    """What needs no trial to be allowed."""
    if x.dtype not in _NOISE or not x.numel():
        return torch.zeros(x.shape, dtype=torch.float64)
    sizes = _magnitudes(x)
    smallest = max(torch.finfo(dtype).tiny for dtype in (x.dtype, precision))
    return _noise(x.dtype, precision) * (sizes + sizes.median()) + smallest


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Infinite where one has a NaN or an infinity that the other has not."""
    wide = torch.complex128 if a.is_complex() else torch.float64
    distance = (a.to(wide) - b.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return distance.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


class _Noise(TorchDispatchMode):
    def __init__(self, trial: int, precision: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator, self._precision = torch.Generator().manual_seed(trial), precision
        self._trial = trial

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if (other := other_result(self._trial, name, func, args, kwargs)) is not None:
            return other
        is_exact = name in _EXACT and self._precision == torch.float64
        if is_exact or func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        is_sum = torch.Tag.pointwise not in func.tags or name in _SUMS or "alpha" in kwargs
        if is_sum and name not in _EXACT and not func._schema.is_mutable:
            # The error of a sum follows its terms, which may be far larger than the sum is.
            args = pytree.tree_map_only(Tensor, self._shaken, args)
        result, terms = func(*args, **kwargs), None
        if self._trial == _LANDING_TRIAL and name in ("sum", "mean") and args[0].dtype in _NOISE:
            terms = func(args[0].abs(), *args[1:], **kwargs)  # they may cancel to just 0
        for x in _floats(result):
            x.copy_(self._shaken(x, name, terms))
        return result

    def _shaken(self, x: Tensor, op: str = "", terms: Tensor | None = None) -> Tensor:
        if x.dtype not in _NOISE or not x.numel():
            return x
        sizes = _magnitudes(x if terms is None else terms)
        if op in _CURVES:
            sizes += 0.25
        elif op == "exp":  # kernels differ in where it underflows to 0
            sizes += torch.finfo(x.dtype).tiny
        elif op == "convolution":  # Winograd's error follows the largest value nearby
            sizes += sizes.max()
        elif op in _EXACT_ON_WHOLE_NUMBERS and x.dtype == torch.float32:
            sizes.masked_fill_((x == x.round()) & (sizes < 2**16) & (sizes > 0), 0)
        shares = torch.rand(x.shape, generator=self._generator, dtype=torch.float64) * 2 - 1
        reach = _noise(x.dtype, self._precision) * sizes
        noise = reach * shares
        if self._trial == _LANDING_TRIAL:  # where one tanh is nearly -1, another is just that
            noise = torch.where((gap := x.round() - x).abs() <= reach, gap, 0)
        largest = torch.finfo(x.dtype).max  # a mask of that size must not become infinite
        shaken = (x + noise).clamp(-largest, largest)
        if self._precision in SIXTEEN_BITS and self._trial % 2:
            rounded = shaken.to(self._precision)  # and so may land on a tie, or on a pole
            shaken = torch.where(rounded.isfinite(), rounded, shaken)
        return torch.where(x.isfinite(), shaken.to(x.dtype), x)


def _floats(result: Any) -> Iterator[Tensor]:
    return (x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.dtype in _NOISE)
