"""The inputs of one call: its sizes, its strides, and any extreme values."""

import copy
import math
import random

import torch
from torch.utils._python_dispatch import _disable_current_modes

_EXTREMES = (math.nan, math.inf, -math.inf, 0.0, 40.0, -100.0)
_BAD_IDS = (-1, -2, 1000)


class Call:
    """`sizes` says which of the program's sets of sizes. An example has no extreme value."""

    def __init__(self, program, sizes, *, is_example=False):
        self.sizes, self.is_example = sizes, is_example
        self.is_extreme = self.has_bad_id = False
        self._notes = [f"{'the example' if is_example else 'a call'} of sizes {sizes}"]
        self._tensors, self._layouts, self._rows = [], [], []
        seed = program.seed * 16 + sizes * 2 + is_example
        choices, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        may_be_extreme = not is_example and choices.random() < 0.5
        for name, spec in program.inputs.items():
            x = spec.distinct_rows(sizes, generator)
            is_empty = not spec.repeated(x, sizes).numel()
            if may_be_extreme and not is_empty and x.dtype != torch.bool and choices.random() < 0.6:
                at, value = choices.randrange(x.numel()), choices.choice(_EXTREMES)
                if spec.rows:
                    value, self.has_bad_id = choices.choice([spec.rows, *_BAD_IDS]), True
                x.view(-1)[at], self.is_extreme = value, True
                self._notes.append(f"{name} has {value} at {at}")
            # Whether a change reaches an input through `reshape` is decided for a contiguous one.
            is_odd = not program.mutates and x.dim() and choices.random() < 0.3
            self._layouts.append(choices.choice(_LAYOUTS) if is_odd else torch.clone)
            self._notes += [f"{name} is {self._layouts[-1].__name__[1:]}"] if is_odd else []
            self._tensors.append(spec.repeated(x, sizes))
            self._rows.append(x if choices.random() < 0.85 else None)

    def inputs(self):
        with _disable_current_modes():  # a reference's noise is for the model alone
            return tuple(lay(x) for lay, x in zip(self._layouts, self._tensors, strict=True))

    def through(self, model):
        """What `model` returns, and what it leaves in its inputs. Most shared ones get one row."""
        inputs = self.inputs()
        given = list(inputs)
        for index, spec in enumerate(getattr(model, "inputs", ())):
            if spec.shared and self._rows[index] is not None:
                given[index] = self._layouts[index](self._rows[index])
        return [*model(*given), *inputs]

    def without_nonfinite(self):
        clean = copy.copy(self)
        with _disable_current_modes():
            clean._tensors = [x.nan_to_num(0, 0, 0) for x in self._tensors]
        return clean

    def __str__(self):
        return ", ".join(self._notes)


def _reversed(x):
    axes = list(range(x.dim()))[::-1]
    return x.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


def _channels_last(x):
    if x.dim() > 2 and x.shape[-1] == 1:  # on which torch's padded, strided 1x1 convolution crashes
        return x.clone()
    axis = min(1, x.dim() - 1)
    return x.movedim(axis, -1).clone(memory_format=torch.contiguous_format).movedim(-1, axis)


def _strided(x):
    return x.new_zeros(*x.shape[:-1], 3 * x.shape[-1] + 1)[..., 1::3].copy_(x)


def _expanded(x):
    return x[:1].clone().expand_as(x)


_LAYOUTS = (_reversed, _channels_last, _strided, _expanded)
