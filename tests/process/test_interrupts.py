"""Ctrl-C reaches the caller, and all works as before."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fusion_backend as fb
from fusion_backend import native
from fusion_backend.subgraph import registry
from tests.process.isolation import isolated, meanwhile

PACKAGE = str(Path(fb.__file__).parent)


def is_interrupted(work, at):
    """Raise as the `at`th of our functions starts, which is where Python looks for signals."""
    calls = itertools.count()

    def trace(frame, event, argument):
        # A generator may be resumed only to be closed, and an error is then ignored.
        is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_function and frame.f_code.co_filename.startswith(PACKAGE) and next(calls) == at:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(calls) <= at, "the interrupt was swallowed"
    return False


def test_anywhere_in_a_first_call(case):
    threads = native.max_threads()
    for at in itertools.count(0, 61):
        fast = case.symbol.bind(threads=1)
        if not is_interrupted(lambda fast=fast: fast(case.inputs[2]), at):
            break
        assert native.max_threads() == threads
        with meanwhile(lambda fast=fast: case.check(fast, slice(2, 3))):  # no lock is still held
            pass
    assert at > 0


def test_a_models_state_changes_as_a_whole_or_not_at_all(counter):
    fast, zero = counter.bind(), np.zeros(1, np.float32)
    fast(zero)
    for at in itertools.count():
        if not is_interrupted(lambda: fast(zero), at):
            break
        assert not fast(zero)[0].any()
    assert at > 0


def test_while_the_plugins_load(monkeypatch):
    expected = fb.list_backends()
    monkeypatch.setattr(registry, "_backends", {"NONE": ()})
    monkeypatch.setattr(registry, "_plugins_loaded", False)
    assert is_interrupted(fb.list_backends, 8)
    assert fb.list_backends() == expected


@pytest.mark.parametrize("at", [0, 1], ids=["in eager", "in export"])
def test_a_capture_leaves_the_model_and_torch_as_they_were(at):
    import torch

    from fusion_backend.testing import check_fusion
    from tests.helpers import Lambda

    runs = itertools.count()

    def forward(x, total):
        y = x * len(x) + total.add_(1)
        if next(runs) == at:
            raise KeyboardInterrupt
        return y

    model = Lambda(forward, torch.zeros(3))
    with pytest.raises(KeyboardInterrupt):
        fb.capture(model, torch.ones(2, 3))
    assert model.part_0.tolist() == [0, 0, 0]
    assert "len" not in globals()
    assert torch.is_grad_enabled()
    assert not torch.compiler.is_exporting()
    check_fusion(lambda x: x.exp() + 1, torch.ones(2, 3), expect={"sg_elementwise": 1})


@pytest.mark.slow
@isolated()
def test_the_real_signal_ends_a_loop_of_calls(case):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fast = case.symbol.bind()
    case.check(fast)
    for _ in range(5):
        with contextlib.suppress(KeyboardInterrupt):
            threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                fast(case.inputs[-1])
        case.check(fast)
