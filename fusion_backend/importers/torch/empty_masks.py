"""Branches that only skip the work on an empty selection, and so can be traced as not skipping.

    if mask.any():                      rows = x[mask]
        out[mask] = layer(x[mask])      if len(rows) == 0: ...

Both are taken on trust here. `lost_reads` then tries the trace on inputs that select nothing.
"""

import ast
import contextlib
import linecache
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch

from fusion_backend._util.torch_internals import expression_of, hint_of, statically_known_true
from fusion_backend.importers.torch import frames


def only_writes_under_mask(frame: FrameType) -> bool:
    """Whether the frame is at `if mask.any():`, and the block has no effect where it is false."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    nodes = list(ast.walk(ast.parse(source)))
    branch = next((x for x in nodes if isinstance(x, ast.If) and x.lineno == frame.f_lineno), None)
    match branch:
        case ast.If(ast.Call(ast.Attribute(ast.Name(mask), "any"), [], []), block, []):
            temporaries = _temporaries(block, mask)
        case _:
            return False
    if temporaries is None or getattr(frame.f_locals.get(mask), "dtype", None) != torch.bool:
        return False
    function = {line for *_, line in frame.f_code.co_lines()}
    lines = function.difference(range(branch.lineno + 1, (branch.end_lineno or 0) + 1))
    outside = [x for x in nodes if isinstance(x, ast.Name) and x.lineno in lines]
    is_local = temporaries <= set(frame.f_code.co_varnames) - set(frame.f_code.co_cellvars)
    return is_local and temporaries.isdisjoint(_names(outside, ast.Load))


def _temporaries(block: Sequence[ast.stmt], mask: str) -> set[str] | None:
    """The names that the block assigns before it reads them. None if it does more than that."""
    read, assigned = set[str](), set[str]()
    for statement in block:
        read |= _names([statement], ast.Load) - assigned
        calls = (x.func for x in ast.walk(statement) if isinstance(x, ast.Call))
        if any(isinstance(x, ast.Attribute) and x.attr.endswith("_") for x in calls):
            return None
        match statement:
            case ast.Assign([ast.Subscript(_, index)]) | ast.AugAssign(ast.Subscript(_, index)):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                if not any(isinstance(x, ast.Name) and x.id == mask for x in parts):
                    return None
            case ast.Assign([ast.Name()]):
                pass
            case ast.Assign([ast.Tuple(parts)]) if all(isinstance(x, ast.Name) for x in parts):
                pass
            case _:
                return None
        assigned |= _names([statement], ast.Store)
    return None if read & assigned else assigned


def _names(trees: Sequence[ast.AST], use: type) -> set[str]:
    found = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Name))
    return {x.id for x in found if isinstance(x.ctx, use)}


@contextlib.contextmanager
def selections_not_empty(places: list[str]) -> Iterator[None]:
    """Where the model asks whether a size from data is 0, it is not. `places` gets each line."""
    evaluate: Any = torch.SymBool.__bool__

    def assume(condition: Any) -> bool:
        frame, question = next(frames.callers()), expression_of(condition)
        is_open = hint_of(condition) is None and len(question.free_symbols) == 1
        if is_open and frames.is_model_code(frame.f_code.co_filename):
            (size,) = question.free_symbols
            if_some = question.subs(size, sympy.Dummy(integer=True, positive=True))
            is_known = any(map(statically_known_true, (condition, condition.__sym_not__())))
            if {if_some, question.subs(size, 0)} == {sympy.true, sympy.false} and not is_known:
                places.append(frames.place(frame.f_code.co_filename, frame.f_lineno))
                return bool(if_some)
        return bool(evaluate(condition))

    with mock.patch.object(torch.SymBool, "__bool__", assume):
        yield
