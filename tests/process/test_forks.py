"""A child works or raises. It never hangs."""

import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import fusion_backend as fb
from tests.process.isolation import in_a_fork, isolated, meanwhile


@pytest.mark.slow
@isolated()
def test_pools_of_each_start_method(case):
    fast = case.symbol.bind()
    case.check(fast)
    for method in multiprocessing.get_all_start_methods():
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            case.check(lambda x, pool=pool: pool.submit(fast, x).result())
    case.check(fast)


@pytest.mark.slow
@isolated()
def test_a_grandchild_and_the_child_of_another_thread(case):
    fast = case.symbol.bind()

    def check_and_fork():
        case.check(fast, slice(1))
        in_a_fork(lambda: case.check(fast))

    case.check(fast, slice(1))
    in_a_fork(check_and_fork)
    with meanwhile(check_and_fork):
        pass


@isolated()
def test_a_first_call_imports_nothing(case, counter):
    """The child would wait for ever on an import that another thread had begun."""
    fast, counting = case.symbol.bind(), counter.bind()
    before = set(sys.modules)
    fast(case.inputs[0])
    counting(np.zeros(1, np.float32))
    assert set(sys.modules) == before or fast.report().torch_ops


@isolated()
def test_while_other_threads_bind_plan_and_call(case):
    fast, sizes = case.symbol.bind(), itertools.cycle(range(1, 130))
    with (
        meanwhile(lambda: fast(case.inputs[-1][: next(sizes)])),
        meanwhile(case.symbol.bind),
    ):
        for _ in range(6):
            in_a_fork(lambda: (case.check(fast, slice(2)), case.symbol.bind()))


@isolated()
def test_while_another_thread_changes_a_models_state(counter):
    fast, zero = counter.bind(), np.zeros(1, np.float32)

    def is_consistent():
        assert not fast(zero)[0].any()

    with meanwhile(is_consistent):
        for _ in range(10):
            in_a_fork(is_consistent)


@pytest.mark.slow
@isolated()
def test_torch_comes_second_and_uses_the_threads_before_any_model(case):
    assert "torch" not in sys.modules
    import torch

    torch.ones(1 << 20).exp()
    in_a_fork(lambda: case.check(case.symbol.bind(), slice(1)))


@pytest.mark.slow
@isolated()
def test_during_a_capture(case):
    import torch

    inside, forked = threading.Event(), threading.Event()

    def waits(x):
        inside.set()
        forked.wait()
        return x + 1

    def child():
        case.check(case.symbol.bind(), slice(1))
        with pytest.raises(fb.CaptureError, match="forked while another thread was capturing"):
            fb.capture(torch.relu, torch.ones(2))

    with meanwhile(lambda: forked.is_set() or fb.capture(waits, torch.ones(2))):
        inside.wait()
        try:
            in_a_fork(child)
        finally:
            forked.set()
    in_a_fork(lambda: fb.capture(lambda x: x + 1, torch.ones(2)))
