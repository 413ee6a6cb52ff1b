"""Writes ops.md from the op table and the converters: `python docs/write_ops.py`."""

import itertools
import textwrap
from pathlib import Path

from fusion_backend.importers.torch.aten import CONVERTERS
from fusion_backend.ops import OPS, Op

PAGE = Path(__file__).with_name("ops.md")

_TEMPLATE = """\
<!-- Written by `python docs/write_ops.py`. Edit that file, not this one. -->
# Supported ops

## PyTorch's operators

Capture turns these {count} ATen operators, and their in-place forms, into our own ops:

{operators}

Any other operator runs in torch, between native segments. So does a call that we have no kernel
for, such as a float64 layer or a bicubic `grid_sample`. `fast.report().torch_ops` gives each with
its reason.

## Our ops

A `Symbol` is made of these, and they are what a [pattern](patterns.md) matches. An input with a `?`
may be absent, and one with a `+` may be repeated. The last column is what
[mixed precision](precision.md) does with the op by default.

| Ops | Kind | Inputs | Attributes | Meaning | Precision |
|---|---|---|---|---|---|
{rows}
"""


def page() -> str:
    names = sorted({name.split(".")[1] for name in CONVERTERS})
    names = [name for name in names if not name.startswith("_")]
    runs = itertools.groupby(OPS, OPS.__getitem__)
    return _TEMPLATE.format(
        count=len(names),
        operators=textwrap.fill(_code(names), 100),
        rows="\n".join(_row(list(names), op) for op, names in runs),
    )


def _row(names: list[str], op: Op) -> str:
    inputs = _code([x.name + x.arity for x in op.inputs])
    cells = _code(names), op.kind, inputs, _code(list(op.attrs)), op.meaning, op.precision.value
    return f"| {' | '.join(cells)} |"


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
