"""Random models against eager, the same ones each time. `make fuzz` tries many more."""

import contextlib
import math
import random
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fusion_backend as fb
from fusion_backend.calling.shapes import Limits
from fusion_backend.checking import tolerance
from tests.differential.blocks import BLOCKS, write_program
from tests.differential.calls import Call
from tests.differential.check import check, patterns_of, shares, unreached, unreached_skips
from tests.differential.programs import Input, Program, fixed
from tests.differential.real_sizes import LAYERS, write_real_program
from tests.differential.recorder import in_place_of_export

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


def programs(first=None):
    return st.randoms(use_true_random=False).map(lambda choices: write_program(choices, first))


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )


@pytest.mark.parametrize("first", BLOCKS)
def test_models_of_fixed_sizes(first):
    @examples(3)
    @given(programs(first))
    def matches_eager(program):
        check(program, exported=False)

    matches_eager()


@examples(4)
@given(programs())
def test_exported_models_of_free_sizes(program):
    check(program, exported=True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_of_real_sizes(layer):
    for seed in range(2):
        check(write_real_program(random.Random(seed), layer), exported=False)


def past_their_caps(programs, *, exported):
    reached = sum((check(program, exported=exported) for program in programs), Counter())
    return [line for line, is_in_cap in shares(reached) if not is_in_cap]


def test_few_calls_are_refused_and_few_values_excused():
    programs = [write_program(random.Random(seed)) for seed in range(10)]
    assert not past_their_caps(programs, exported=True)


def one_line(expression, batch):
    inputs = {"x0": Input((batch, fixed(999)))}
    return Program(inputs, {}, (f"v0 = {expression}",), ("v0",), seed=1)


def refuse_batches_of(size, monkeypatch):
    def check_limits(limits, tensors, check=Limits.check):
        if len(tensors[0]) == size:
            raise fb.InputError(f"input 'x', dimension 0 has size {size}; expected another")
        return check(limits, tensors)

    monkeypatch.setattr(Limits, "check", check_limits)


def test_a_refusal_needs_a_reason(monkeypatch):
    assert check(one_line("x0.split(2)[-1]", (4, 4, 7)), exported=True)["calls refused"] == 1
    refuse_batches_of(7, monkeypatch)
    with pytest.raises(AssertionError, match="refused for no reason"):
        check(one_line("x0 + 1", (3, 4, 7)), exported=True)


def test_too_many_refusals_fail_though_each_has_a_reason(monkeypatch):
    refuse_batches_of(1, monkeypatch)
    (line,) = past_their_caps([one_line("x0 + 1", (3, 1, 1))] * 2, exported=True)
    assert line.startswith("calls refused: 4 of 4")


def test_a_tolerance_that_excuses_too_much_fails(monkeypatch):
    monkeypatch.setattr(tolerance._Bounds, "excuses", lambda *_: torch.tensor(True))
    monkeypatch.setattr(tolerance, "_distance", lambda a, b: torch.full(a.shape, math.inf))
    (line,) = past_their_caps([one_line("x0 + 1", fixed(3))], exported=False)
    assert line.startswith("values excused")


@pytest.mark.parametrize(("scale", "passes"), [(1e30, True), (1e10, False)])
def test_a_nan_may_be_lost_only_behind_a_product_that_overflows(monkeypatch, scale, passes):
    def without_nan(call, model, through=Call.through):
        results = through(call, model)
        return [results[0].nan_to_num(0), *results[1:]] if hasattr(model, "report") else results

    monkeypatch.setattr(Call, "through", without_nan)
    program = one_line(f"((y := x0.tanh() * {scale}) @ y.T).sqrt() * 0", fixed(5))
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError, match="0 for nan"):
        check(program, exported=False)


def example(program):
    return Call(program, 0, is_example=True).inputs()


def recorded(program):
    with in_place_of_export():
        return fb.capture(program.model(), example(program), dynamic_shapes={})


def patterns_in(program):
    fused = recorded(program).get_backend_symbol("ONEDNN")
    symbols = [fused, fb.amp.convert_symbol(fused, "bfloat16").get_backend_symbol("ONEDNN_AMP")]
    with contextlib.suppress(fb.InputError):  # a value has no finite range
        int8 = fb.quantization.quantize_symbol(fused, [example(program)], quantize_mode="full")
        symbols.append(int8.get_backend_symbol("ONEDNN_QUANTIZE"))
    return set().union(*map(patterns_of, symbols))


@pytest.mark.slow
def test_the_models_reach_every_pattern():
    """By the long run's own count, over those of its first models that could add to it."""
    reached = Counter()
    for seed in range(500):
        if not (missing := unreached(reached)):
            break
        program = write_program(random.Random(seed))
        if not program.mutates and patterns_in(program).intersection(missing):
            reached += check(program, exported=False)
    assert not unreached(reached)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "skips"),
    [
        ("masked_attention", ["hidden keys", "band mask"]),
        ("candidates", ["shared values", "split layer"]),
    ],
)
def test_the_models_reach_each_way_to_skip_work(first, skips):
    """A mask of fixed sizes is a constant, so only an exported model can have a band."""
    reached = Counter()
    for seed in range(20):
        reached += check(write_program(random.Random(seed), first), exported="band mask" in skips)
        if set(skips).isdisjoint(unreached_skips(reached)):
            return
    pytest.fail(f"no model reached {unreached_skips(reached)}")


@pytest.mark.slow
def test_the_recorder_gives_the_ops_that_export_gives():
    for seed in range(100):
        program = write_program(random.Random(seed))
        exported = fb.capture(program.model(), example(program), dynamic_shapes={})
        assert recorded(program).op_counts() == exported.op_counts(), program
