"""Random models against eager, the same ones each time. `make fuzz` tries many more."""

import contextlib
import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fusion_backend as fb
from tests.differential.blocks import BLOCKS, write_program
from tests.differential.calls import Call
from tests.differential.check import check, patterns_of, unreached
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
def test_the_recorder_gives_the_ops_that_export_gives():
    for seed in range(100):
        program = write_program(random.Random(seed))
        exported = fb.capture(program.model(), example(program), dynamic_shapes={})
        assert recorded(program).op_counts() == exported.op_counts(), program
