"""What the recurrent ops mean, step by step in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def _scan(
    step: Callable[..., Sequence[Tensor]],
    x: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, ...]:
    if lengths is not None and ((lengths < 1) | (lengths > x.shape[1])).any():
        raise IndexError("a length is not from 1 to that of the padded sequences")
    out = x.new_zeros(*x.shape[:2], states[0].shape[1])
    for t in range(x.shape[1])[:: -1 if reverse else 1]:
        is_live = torch.tensor(True) if lengths is None else lengths[:, None] > t
        pairs = zip(step(x[:, t], *states), states, strict=True)
        states = [new.where(is_live, old) for new, old in pairs]
        out[:, t] = states[0].where(is_live, 0)
    return out, *states


def rnn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    hidden: Tensor,
    lengths: Tensor | None = None,
    *,
    reverse: bool,
    activation: str,
) -> Any:
    def step(gates: Tensor, h: Tensor) -> list[Tensor]:
        return [getattr(torch, activation)(gates + linear(h, weight, bias))]

    return _scan(step, x, [hidden], lengths, reverse)


def gru(
    x: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor, lengths: Any = None, *, reverse: bool
) -> Any:
    def step(gates: Tensor, h: Tensor) -> list[Tensor]:
        (xr, xz, xn), (hr, hz, hn) = gates.chunk(3, 1), linear(h, weight, bias).chunk(3, 1)
        new = (xn + (xr + hr).sigmoid() * hn).tanh()
        return [(h - new) * (xz + hz).sigmoid() + new]

    return _scan(step, x, [hidden], lengths, reverse)


def lstm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    lengths: Tensor | None = None,
    projection: Tensor | None = None,
    *,
    reverse: bool,
) -> Any:
    def step(gates: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, f, g, o = (gates + linear(h, weight, bias)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return [h if projection is None else linear(h, projection), c]

    return _scan(step, x, [hidden, cell], lengths, reverse)
