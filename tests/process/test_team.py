"""Our own threads: they are not waited for, they rest, and they use the cores that were given."""

import os
import threading
import time

import numpy as np
import psutil
import pytest

from fusion_backend import native
from fusion_backend.runtime import cpus
from tests.process.isolation import isolated

CORES = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores")


def copying(threads, on_openmp=False):
    """A function that checks a copy, which is made by so many threads."""
    source = np.arange(1 << 16, dtype=np.float32)
    windows = [(slot, 0, "float32", source.shape, (1,)) for slot in (0, 1)]
    steps, outputs = [native.copy([windows], threads)], [(1, "float32", source.shape)]
    rest = native.Arenas(), 0, threads if on_openmp else 1
    opened = native.OpenPlan(
        native.SizeProgram(0), [], steps, [], outputs, {0: source}, {}, {}, *rest
    )
    plan = opened.at([])
    return lambda: np.testing.assert_array_equal(plan.run([], False)[0], source)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def new_threads(call):
    before = thread_ids()
    call()
    return thread_ids() - before


@isolated()
def test_a_caller_takes_back_the_parts_of_workers_that_never_run():
    os.sched_setaffinity(0, CORES[:1])
    copy = copying(8)
    for worker in (workers := new_threads(copy)):
        os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))
    assert len(workers) == 7
    for _ in range(2000):
        copy()


@isolated()
def test_idle_workers_sleep_and_end_with_their_caller():
    (worker,) = new_threads(copying(2))
    for _ in range(200):
        if psutil.Process(worker).status() == psutil.STATUS_SLEEPING:
            break
        time.sleep(0.05)
    assert psutil.Process(worker).status() == psutil.STATUS_SLEEPING

    before = thread_ids()
    (caller := threading.Thread(target=copying(3))).start()
    caller.join()
    for _ in range(200):
        time.sleep(0.05 * (thread_ids() != before))
    assert thread_ids() == before


@pytest.mark.slow
@isolated(OMP_WAIT_POLICY="active")
def test_openmp_is_given_up_while_its_threads_share_a_core():
    copy, cache = copying(2, on_openmp=True), native.PlanCache(1, 1)
    assert not native.openmp_stalls()
    for thread in (*new_threads(copy), 0):
        os.sched_setaffinity(thread, CORES[:1])
    for _ in range(20):
        copy()
    assert native.openmp_stalls()
    assert cache.team() > 1  # it has no plan that needs OpenMP


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "setting", ["OMP_PROC_BIND=true", "OMP_PLACES=threads", "GOMP_CPU_AFFINITY={cores}"]
)
def test_pinned_threads_use_the_cores_of_the_process(monkeypatch, setting):
    monkeypatch.setenv(*setting.format(cores=" ".join(map(str, CORES))).split("="))
    check_pinned(cores=CORES)


@isolated()
def check_pinned(cores):
    assert len(os.sched_getaffinity(0)) == 1  # OpenMP's doing
    cpus.quotas = list
    assert cpus.thread_count(4096) == len(cores)
    (worker,) = new_threads(copying(2))
    assert os.sched_getaffinity(worker) == set(cores)

    cpus.take_share(1, 2)
    share = set(cores[len(cores) // 2 :])
    for thread in (*new_threads(copying(2, on_openmp=True)), 0):
        assert os.sched_getaffinity(thread) == share
