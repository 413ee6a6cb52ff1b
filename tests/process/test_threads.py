import itertools
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import fusion_backend as fb
from fusion_backend import native
from fusion_backend.runtime import cpus
from tests.process.isolation import isolated, meanwhile


@pytest.mark.slow
@isolated()
def test_many_threads_from_the_first_bind_on(case, counter):
    sys.setswitchinterval(1e-5)
    shared, barrier = [], threading.Barrier(16)

    def caller(_):
        barrier.wait()
        shared.append((case.symbol.bind(backend="ONEDNN"), counter.bind()))
        fast, counting = shared[0]
        case.check(fast)
        return [int(counting(np.zeros(1, np.float32))[1]) for _ in range(5)]

    with ThreadPoolExecutor(16) as pool:
        counts = itertools.chain(*pool.map(caller, range(16)))
        assert sorted(counts) == list(range(1, 81))


def test_captures_and_calls_at_once(case):
    import torch

    def capture_and_call():
        layer, x = torch.nn.Linear(4, 3).eval(), torch.randn(2, 4)
        torch.testing.assert_close(fb.optimize(layer, x)(x), layer(x).detach())

    natively, in_torch = case.symbol.bind(), case.symbol.bind(backend="NONE")
    with (
        meanwhile(lambda: (case.check(natively, slice(1, 3)), case.check(in_torch, slice(1, 3)))),
        meanwhile(capture_and_call),
    ):
        capture_and_call()


def test_torchs_thread_count_changes_between_calls_and_is_left_alone(case):
    import torch

    before, models = torch.get_num_threads(), []
    try:
        for index, count in enumerate((2, 1, 5)):
            torch.set_num_threads(count)
            models.append(case.symbol.bind())
            for fast in models:
                case.check(fast, slice(index + 1))
            assert torch.get_num_threads() == native.max_threads() == count
    finally:
        torch.set_num_threads(before)


def assert_starts_no_thread(case, **options):
    before = psutil.Process().num_threads()
    case.check(fast := case.symbol.bind(**options))
    assert psutil.Process().num_threads() == before or fast.report().torch_ops


@isolated()
def test_a_quota_of_one_core_starts_no_thread(case):
    cpus.quotas = lambda: [1]
    assert_starts_no_thread(case, threads=2)


@isolated(OMP_NUM_THREADS="1")
def test_without_torch_the_threads_are_openmps(case):
    """That is how Ray tells a replica its `num_cpus`."""
    assert_starts_no_thread(case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["OMP_THREAD_LIMIT=1", "OMP_MAX_ACTIVE_LEVELS=0", "OMP_DYNAMIC=true"]
)
def test_openmp_may_be_told_to_give_smaller_teams(case, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    on_one_core_with_two_threads(case=case)


@isolated()
def on_one_core_with_two_threads(case):
    """oneDNN divides its work as it plans, so a thread that never comes leaves a part undone."""
    fast = case.symbol.bind(threads=2)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    case.check(fast)


@pytest.mark.slow
@isolated()
def test_torch_is_imported_while_a_model_runs(case):
    fast = case.symbol.bind()
    case.check(fast)
    assert "torch" not in sys.modules or fast.report().torch_ops
    with meanwhile(lambda: case.check(case.symbol.bind(), slice(1, 2))):
        import torch

    case.check(lambda x: fast(torch.from_numpy(x)).numpy())
    with open("/proc/self/maps") as maps:
        assert len({line.split()[-1] for line in maps if "libgomp.so" in line}) == 1


@pytest.mark.parametrize("torch", [None, types.ModuleType("torch")], ids=["barred", "importing"])
def test_a_torch_that_is_not_there_yet_counts_as_none(case, monkeypatch, torch):
    if case.symbol.report().torch_ops:
        pytest.skip("this model needs torch here")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        case.check(case.symbol.bind(), slice(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("plans", [False, True], ids=["calling", "planning"])
@isolated()
def test_exit_while_daemon_threads_are_at_work(case, plans):
    fast, started = case.symbol.bind(), threading.Semaphore(0)

    def work():
        for size in itertools.cycle(range(1, 130) if plans else [130]):
            fast(case.inputs[-1][:size])
            started.release()

    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    for _ in range(6):
        started.acquire()
