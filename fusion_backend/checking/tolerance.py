"""Telling a wrong answer from one that was rounded differently, by stochastic arithmetic.

No fixed tolerance can do that: one that is wide enough for `floor`, a cancellation or an int8 step
also passes a missing factor. So the reference is run again in trials, with noise of a few roundings
on each operator. Each element may differ by a small multiple of what that noise does to it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend._util.torch_internals import (
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from fusion_backend.checking import closeness
from fusion_backend.checking.poles import Poles
from fusion_backend.checking.special_values import (
    SIXTEEN_BITS,
    UNROUNDED_TRIAL,
    AlternativeAttention,
    Unrounded,
    alternative_result,
)

_NOISE = {torch.float64: 1e-14, torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# Where the roundings are the same, a float32 error can flip one that is near a tie. This noise is
# far above that error, so that the trials find each such tie, and far below a rounding's own step.
_TIE_NOISE = 2**-14
_INT8_NOISE = 2**-5  # a few steps, for a value of the usual size
_MARGIN = 4
_TRIALS = 32
_EXACT_SUM_TRIAL, _SNAPPING_TRIAL = 2, 9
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
    With `same_roundings`, `compute` itself rounds to 16 bits or to int8 wherever the answer does.
    """

    def __init__(
        self,
        compute: Callable[[], Sequence[Tensor]],
        precision: torch.dtype = torch.float64,
        *,
        same_roundings: bool = False,
    ) -> None:
        self.values = list(compute())
        self.counts = Counter[str]()  # of the values that passed, and of how they did
        self._compute, self._precision = compute, precision
        self._least_noise = _TIE_NOISE if same_roundings else _NOISE.get(precision, _INT8_NOISE)
        self._trials = 0
        self._most_trials = _SIXTEEN_BIT_TRIALS if precision in SIXTEEN_BITS else _TRIALS
        self._poles = Poles(_MARGIN, self._most_trials)
        self._bounds = []
        tiny = torch.finfo(precision).tiny if precision.is_floating_point else 0
        for x in self.values:
            noise = _TIE_NOISE if same_roundings else max(_NOISE.get(x.dtype, 0), self._least_noise)
            self._bounds.append(_Bounds(x, noise, tiny))

    def difference(self, answers: Sequence[Tensor]) -> tuple[int, str] | None:
        """The position of the first answer that is wrong, and how. None if all are right."""
        for index, (answer, bounds) in enumerate(zip(answers, self._bounds, strict=True)):
            value = bounds.value
            if mismatch := closeness.type_difference(answer, value):
                return index, mismatch
            distance = _distance(answer, value)
            while (far := distance > bounds.allowed).any():
                wrong = far & ~bounds.excuses(answer, self._most_trials)
                if not wrong.any():
                    break
                if self._trials == self._most_trials:
                    arrays = wrong.numpy(), bounds.allowed.numpy(force=True)
                    return index, closeness.describe(answer, value, *arrays, "rounding explains")
                self._run_trial()
            self.counts["compared"] += value.numel()
            self.counts["within noise"] += int(((distance > bounds.last_bits) & ~far).sum())
            self.counts["excused"] += int(far.sum())
        return None

    def _run_trial(self) -> None:
        self._trials += 1
        is_wide = self._trials == UNROUNDED_TRIAL and self._precision in SIXTEEN_BITS
        self._poles.start(self._trials)
        noise = _Noise(self._trials, self._precision, self._least_noise, self._poles)
        mode = Unrounded() if is_wide else noise
        try:
            with mode, AlternativeAttention(self._trials):
                noisy = self._compute()
        except (IndexError, RuntimeError):  # the noise moved an id out of its table
            return
        for x, bounds in zip(noisy, self._bounds, strict=True):
            if x.shape == bounds.value.shape:
                bounds.widen(x.to(bounds.value.dtype))


class _Bounds:
    """What the trials have shown of each element of one value."""

    def __init__(self, value: Tensor, noise: float, tiny: float) -> None:
        self.value, self._noise = value, noise
        self.last_bits = torch.zeros((), dtype=torch.float64).expand(value.shape)
        if value.dtype in _NOISE and value.numel():
            sizes, tiny = _magnitudes(value), max(tiny, torch.finfo(value.dtype).tiny)
            self.last_bits = noise * (sizes + sizes.median()) + tiny
        self.allowed = self.last_bits  # the distance from `value`, which is always finite
        self._nonfinite_trials = torch.zeros(())  # how many trials gave another NaN or infinity
        # The finite ones among `value` and its trials span a range, which is NaN while it is empty.
        self._low = self._high = torch.tensor(math.nan, dtype=torch.float64)
        self._neginf = self._posinf = torch.tensor(False)  # whether one was -inf, or inf

    def widen(self, trial: Tensor) -> None:
        distance = _distance(trial, self.value)
        self.allowed = self.allowed.maximum(_MARGIN * distance.nan_to_num(posinf=0))
        if self.value.dtype not in _NOISE:
            return
        self._nonfinite_trials = self._nonfinite_trials + (~trial.isfinite() & (distance > 0))
        for x in (self.value, trial):
            finite = x.nan_to_num(math.nan, math.nan, math.nan)
            self._low, self._high = self._low.fmin(finite), self._high.fmax(finite)
            self._neginf, self._posinf = (self._neginf | x.isneginf(), self._posinf | x.isposinf())

    def excuses(self, answer: Tensor, trials: int) -> Tensor:
        """The elements that pass although they are far, since `value` or a trial is not finite.

        A trial's NaN or infinity excuses another. A number must lie near those of the trials, or
        on the way from them to their infinity.
        """
        is_lost = self._nonfinite_trials > 0
        if self.value.dtype not in _NOISE or (self.value.isfinite().all() and not is_lost.any()):
            return torch.tensor(False)
        low, high, has_pole = (self._low.double(), self._high.double(), self._neginf | self._posinf)
        # Few trials may be left, which show too little of the noise. So half the digits must agree.
        reach = _MARGIN * (high - low + math.sqrt(self._noise) * low.abs().maximum(high.abs()))
        is_near = (self._neginf | (answer >= low - reach)) & (
            self._posinf | (answer <= high + reach)
        )
        is_unknown = has_pole | (self._nonfinite_trials > trials * 3 / 4) | self.value.isnan()
        has_crossed = has_pole & (low < 0) & (high > 0)  # and so may come from either side
        is_lost = is_lost | (has_pole & ~low.isnan())  # a 0 within the noise may have either sign
        return torch.where(answer.isfinite(), (is_near & is_unknown) | has_crossed, is_lost)


def _magnitudes(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0, 0, 0).double()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return torch.from_numpy(closeness.distance(a, b))


class _Noise(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, trial: int, precision: torch.dtype, least: float, poles: Poles) -> None:
        super().__init__()
        self._generator, self._precision = torch.Generator().manual_seed(trial), precision
        self._trial, self._least, self._poles = trial, least, poles

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if (other := alternative_result(self._trial, name, func, args, kwargs)) is not None:
            return other
        if not schema_of(func).is_mutable:
            args = self._poles.arguments(name, args)
        is_exact = name in _EXACT and self._precision == torch.float64
        if is_exact or func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        is_sum = torch.Tag.pointwise not in func.tags or name in _SUMS or "alpha" in kwargs
        if is_sum and name not in _EXACT and not schema_of(func).is_mutable:
            if self._trial == _EXACT_SUM_TRIAL:  # an answer may be more exact than torch's
                return _in_float64(func, args, kwargs)
            # The error of a sum follows its terms, which may be far larger than the sum is.
            args = tree_map_only(Tensor, self._perturbed, args)
        result, terms = func(*args, **kwargs), None
        if self._trial == _SNAPPING_TRIAL and name in ("sum", "mean") and args[0].dtype in _NOISE:
            terms = func(args[0].abs(), *args[1:], **kwargs)  # they may cancel to just 0
        for x in _floats(result):
            x.copy_(self._perturbed(x, name, terms))
        return result

    def _perturbed(self, x: Tensor, op: str = "", terms: Tensor | None = None) -> Tensor:
        if x.dtype not in _NOISE or not x.numel():
            return x
        sizes, level = _magnitudes(x if terms is None else terms), max(_NOISE[x.dtype], self._least)
        if op in _CURVES:
            sizes += 0.25
        elif op == "exp":  # kernels differ in where it underflows to 0
            sizes += torch.finfo(x.dtype).tiny
        elif op in ("convolution", "upsample_bicubic2d"):
            # The error of Winograd's method, and of a cubic's factors, follows the largest value.
            sizes += sizes.max() * _NOISE[x.dtype] / level
        elif op in _EXACT_ON_WHOLE_NUMBERS and x.dtype == torch.float32:
            sizes.masked_fill_((x == x.round()) & (sizes < 2**16) & (sizes > 0), 0)
        reach = level * sizes
        noise = reach * torch.empty(x.shape).uniform_(-1, 1, generator=self._generator)
        if self._trial == _SNAPPING_TRIAL:  # one kernel's tanh is nearly -1, and another's exactly
            noise = torch.where((gap := x.round() - x).abs() <= reach, gap, 0)
        largest = torch.finfo(x.dtype).max  # a mask of that size must not become infinite
        perturbed = (x + noise).clamp(-largest, largest)
        if self._precision in SIXTEEN_BITS and self._trial % 2:
            rounded = perturbed.to(self._precision)  # and so may land on a tie, or on a pole
            perturbed = torch.where(rounded.isfinite(), rounded, perturbed)
        return torch.where(x.isfinite(), perturbed.to(x.dtype), x)


def _in_float64(func: Any, args: Any, kwargs: Any) -> Any:
    def converted(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, values)

    if {x.dtype for x in _floats((args, kwargs))} != {torch.float32}:
        return func(*args, **kwargs)
    args, kwargs = converted((args, kwargs), torch.float32, torch.float64)
    return converted(func(*args, **kwargs), torch.float64, torch.float32)


def _floats(result: Any) -> Iterator[Tensor]:
    return (x for x in tree_leaves(result) if isinstance(x, Tensor) and x.dtype in _NOISE)
