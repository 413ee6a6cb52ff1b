import contextlib
import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import fusion_backend as fb
from fusion_backend import native
from fusion_backend.runtime.context import Context
from tests.helpers import needs_onednn
from tests.process.isolation import in_a_fork, isolated, room_for

unsanitized = pytest.mark.skipif(native.SANITIZED, reason="a sanitizer has its own use of memory")
MB = 1 << 20


def holdings():
    gc.collect()
    process = psutil.Process()
    return np.array([process.memory_info().rss, process.num_fds(), process.num_threads()])


def assert_levels_off(work, warm_up, rounds, slack):
    for index in range(warm_up):
        work(index)
    before = holdings()
    for index in range(warm_up, warm_up + rounds):
        work(index)
    growth = holdings() - before
    assert (growth <= [slack, 0, 0]).all(), f"bytes, files and threads grew by {growth}"


@pytest.fixture(scope="module")
def small():
    import torch

    model = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 2), torch.nn.ReLU()).eval()
    return fb.capture(model, torch.ones(2, 3, 5)).get_backend_symbol()


@pytest.mark.slow
@unsanitized
@isolated()
def test_a_thousand_models_are_made_and_dropped(small):
    x = np.ones((2, 3, 5), np.float32)
    assert_levels_off(lambda _: small.bind()(x), 100, 1000, slack=1 * MB)


@pytest.mark.slow
@unsanitized
@isolated(ONEDNN_PRIMITIVE_CACHE_CAPACITY="64")  # so that it fills before we measure
def test_two_thousand_shapes(small):
    fast = small.bind(threads=1)

    def call(index):
        batch, length = divmod(index * 7 % 2000, 40)
        assert fast(np.ones((batch + 1, 3, length + 2), np.float32)).shape[0] == batch + 1

    assert_levels_off(call, 500, 1500, slack=8 * MB)


@pytest.mark.slow
@unsanitized
@isolated()
def test_models_are_captured_and_dropped():
    import torch

    def optimize(_):
        x = torch.ones(2, 512)
        fb.optimize(torch.nn.Linear(512, 512).eval(), x)(x)

    assert_levels_off(optimize, 30, 100, slack=25 * MB)  # the weights alone are 100 MB


@pytest.mark.slow
@unsanitized
@isolated()
def test_threads_come_and_go(case):
    fast = case.symbol.bind()

    def call_in_a_new_thread(_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(case.check, fast, slice(1)).result()

    for index in range(10):
        call_in_a_new_thread(index)
    before = holdings()
    for index in range(50):
        call_in_a_new_thread(index)
    growth = holdings() - before
    assert growth[0] < 8 * MB
    assert growth[2] < 25  # OpenMP's workers end a moment after their thread does


def test_a_dropped_model_is_freed_at_once_and_its_outputs_stay(case):
    """A server that swaps models cannot wait for the collector of cycles."""
    gc.disable()
    try:
        fast = case.symbol.bind()
        output = fast(case.inputs[0])
        watched = [weakref.ref(fast), weakref.ref(fast._context), weakref.ref(fast._program)]
        del fast
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()
    case.check(lambda _: output, slice(1))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_no_cycle_keeps_a_dropped_recommenders_tables(tmp_path, precision):
    import torch

    from tests.helpers import Lambda

    def forward(ids, first, second, layer):
        rows = torch.cat([first(ids[:, 0]), second(ids[:, 1])], 1)
        return layer(rows).relu(), rows.sum(1)

    tables = [torch.nn.Embedding(9, 64) for _ in range(2)]
    model, ids = Lambda(forward, *tables, torch.nn.Linear(128, 128)), torch.ones(2, 2).long()
    fb.optimize(model, ids, precision=precision).save(path := tmp_path / "model.fused")
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        fb.load(path)(ids)
        gc.collect()
        assert not [x for x in gc.garbage if isinstance(x, fb.Node | Context)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_fused_model_does_not_keep_the_original_alive():
    import torch

    model = torch.nn.Linear(4, 4).eval()
    fast, weight = fb.optimize(model, torch.ones(2, 4)), weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None
    assert fast(torch.ones(3, 4)).shape == (3, 4)


def test_a_model_is_dropped_during_its_calls(case):
    for _ in range(3):
        models, started = [case.symbol.bind()], threading.Barrier(3)

        def call(x, models=models, started=started):
            return (models[0], started.wait())[0](x)

        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(case.check, call, slice(n, n + 1)) for n in (0, 3)]
            started.wait()
            watched = weakref.ref(models.pop())
            gc.collect()
            assert [done.result() for done in calls] == [None, None]
        assert watched() is None


@pytest.mark.slow
@unsanitized
@isolated()
def test_a_call_that_no_machine_has_room_for(case):
    fast = case.symbol.bind()
    with room_for(1024 * MB):
        for rows in (1 << 20, 1 << 36):
            with pytest.raises(MemoryError):
                fast(np.broadcast_to(np.float32(0), (rows, *case.inputs[0].shape[1:])))
        case.check(fast)


@unsanitized
@isolated()
@needs_onednn
def test_memory_runs_out_at_each_stage_of_a_call(case):
    """Each try is in a new child, which has yet to start its threads."""
    fast, x = case.symbol.bind(), np.tile(case.inputs[0], (4, 1, 1, 1))

    def fails_or_works_and_then_works(room):
        with contextlib.suppress(MemoryError), room_for(room):
            fast(x)
            assert room > 0
        case.check(lambda _: fast(x)[-64:], slice(1))

    for room in (0, 1, 2, 4, 8, 64, 129, 132, 160):
        in_a_fork(functools.partial(fails_or_works_and_then_works, room * MB))


@unsanitized
@isolated()
@needs_onednn
def test_there_is_no_room_for_a_new_callers_workers(case):
    fast = case.symbol.bind()
    case.check(fast)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with room_for(MB):
            error = pool.submit(fast, case.inputs[0]).exception()
        assert isinstance(error, MemoryError)
        pool.submit(case.check, fast).result()
