"""For the tests of a pattern."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fusion_backend.api import optimize
from fusion_backend.calling.results import Output, describe, outputs_of
from fusion_backend.calling.tensors import is_torch
from fusion_backend.checking.closeness import difference
from fusion_backend.model import FusedModel
from fusion_backend.runtime.lowering.table import NO_ONEDNN

__all__ = ["check_fusion"]

_REFERENCE = re.compile(r"(?<![a-z])ref(?![a-z])")  # as in ref:any, gemm:ref and ref_int8


def check_fusion(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    expect: Mapping[str, int],
    torch_ops: Iterable[str] = (),
    other_inputs: Iterable[Any] = (),
    tolerance: float = 1e-5,
    **options: Any,
) -> FusedModel:
    """Optimize `model`, and assert both what fused and that the answers are eager's.

    `expect` gives the count of each op that it names, 0 included. `torch_ops` names the ops that
    run in torch: one more or one fewer fails, as does a reference kernel of oneDNN. The answers
    are compared on the example and on each of `other_inputs`, which have the form of
    `example_inputs`, or are mappings of keywords where the example has only those. An answer may
    differ by `tolerance` times the largest value of its tensor. `options` go to `optimize`.
    """
    from fusion_backend.importers.torch.tracing import inference

    fast = optimize(model, example_inputs, example_kwargs, **options)
    report, counts = fast.report(), fast.symbol.op_counts()
    context = f"\n\n{fast.symbol}\n\n{report}"
    if (found := {op: counts[op] for op in expect}) != expect:
        raise AssertionError(f"expected {dict(expect)}, found {found}{context}")
    in_torch = {entry.op for entry in report.torch_ops if entry.reason != NO_ONEDNN}
    if in_torch != set(torch_ops):
        raise AssertionError(
            f"expected {sorted(torch_ops)} in torch, found {sorted(in_torch)}{context}"
        )

    keywords = example_kwargs or {}
    has_no_args = example_inputs is None or (type(example_inputs) is tuple and not example_inputs)
    for inputs in (keywords if has_no_args else example_inputs, *other_inputs):
        args = inputs if type(inputs) is tuple else (inputs,)
        call = ((), inputs) if has_no_args and isinstance(inputs, Mapping) else (args, keywords)
        theirs, ours = copy.deepcopy(call), copy.deepcopy(call)
        with inference():
            expected = model(*theirs[0], **theirs[1])
            actual = fast(*ours[0], **ours[1])
        if type(actual) is not type(expected):
            raise AssertionError(f"returned {type(actual)} where eager returns {type(expected)}")
        _assert_close(
            {"result": actual, "inputs": ours}, {"result": expected, "inputs": theirs}, tolerance
        )
        if slow := [str(step) for step in fast.report().kernels if _REFERENCE.search(step.kernel)]:
            raise AssertionError(f"reference kernels ran: {slow}")
    return fast


def _assert_close(actual: Any, expected: Any, tolerance: float) -> None:
    ours, theirs = dict(_leaves(actual)), dict(_leaves(expected))
    if list(ours) != list(theirs):
        raise AssertionError(f"found {list(ours)} where eager has {list(theirs)}")
    for path, value in theirs.items():
        if is_torch(value) and is_torch(ours[path]):
            if how := difference(ours[path], value, tolerance):
                raise AssertionError(f"{path} differs from eager's: it {how}")
        elif is_torch(value) or is_torch(ours[path]) or ours[path] != value:
            raise AssertionError(f"{path} is {ours[path]!r} where eager's is {value!r}")


def _leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in `value`, by their paths."""
    found: list[Any] = []

    def leaf(part: Any) -> Output | None:
        if not is_torch(part) and not isinstance(part, int | float):
            return None
        found.append(part)
        return Output(len(found) - 1)

    for path, output in outputs_of(describe(value, leaf)):
        yield ".".join(map(str, path)), found[output.index]
