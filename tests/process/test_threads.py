import ctypes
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
from tests.process.isolation import Case, isolated, meanwhile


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


@pytest.fixture(scope="module")
def divided():
    """oneDNN divides its work as it plans, so a thread that never comes leaves a part undone."""
    import torch

    from tests.helpers import Lambda

    model = Lambda(lambda x, conv: (y := conv(x)) @ y.mT / 256, torch.nn.Conv1d(256, 256, 3, 1, 1))
    x = torch.randn(2, 256, 256)
    symbol = fb.capture(model.requires_grad_(False), x).get_backend_symbol()
    return Case(symbol, [x.numpy()], [model(x).numpy()])


def openmp():
    return ctypes.CDLL("libgomp.so.1")  # the one that is loaded already


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "setting", ["OMP_THREAD_LIMIT=1", "OMP_MAX_ACTIVE_LEVELS=0", "OMP_DYNAMIC=true"]
)
def test_openmp_may_be_told_to_give_smaller_teams(case, divided, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    check_in_smaller_teams(cases=[divided, case])


@isolated()
def check_in_smaller_teams(cases):
    models = [case.symbol.bind(threads=2) for case in cases]
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # a dynamic team follows the cores
    for case, fast in zip(cases, models, strict=True):
        case.check(fast)


@pytest.mark.parametrize(("setting", "value"), [("dynamic", 1), ("max_active_levels", 0)])
@isolated()
def test_a_setting_changes_between_calls_and_is_left_alone(divided, setting, value):
    read, write = (getattr(openmp(), f"omp_{verb}_{setting}") for verb in ("get", "set"))
    planned, fresh = (divided.symbol.bind(threads=2) for _ in range(2))
    divided.check(planned)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for state in (value, read()):
        write(state)
        for fast in (planned, fresh):
            fast(np.zeros_like(divided.inputs[0]))  # or the last answer might still lie there
            divided.check(fast)
        assert read() == state


@pytest.mark.parametrize("nested", [0, 1])
@isolated()
def test_calls_from_inside_a_parallel_region(divided, nested):
    fast, results = divided.symbol.bind(threads=2), []
    fast(np.zeros_like(divided.inputs[0]))
    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: results.append(fast(*divided.inputs))
    )
    openmp().omp_set_nested(nested)
    openmp().GOMP_parallel(member, None, 2, 0)
    assert len(results) == 2
    for result in results:
        np.testing.assert_allclose(result, divided.answers[0], atol=1e-4)
    divided.check(fast)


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
