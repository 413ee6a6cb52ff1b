"""Tests that run in a process of their own, which has no torch until they import it."""

import faulthandler
import functools
import importlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import psutil
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds, after which a process is taken to hang


class Case:
    """A captured model, with inputs of several shapes and eager's answers, as NumPy arrays."""

    def __init__(self, symbol, inputs, answers):
        self.symbol, self.inputs, self.answers = symbol, inputs, answers

    def check(self, fast, which=slice(None)):
        for x, answer in zip(self.inputs[which], self.answers[which], strict=True):
            assert_allclose(fast(x), answer, rtol=1e-4, atol=1e-4)


def isolated(**environment):
    """The test's arguments are pickled. It fails if its process does not end well, or in time."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            script = "from tests.process.isolation import main; main()"
            module = f"tests.process.{Path(test.__code__.co_filename).stem}"
            result = subprocess.run(
                [sys.executable, "-X", "faulthandler", "-c", script, module, test.__name__],
                input=pickle.dumps(arguments),
                cwd=ROOT,
                env=os.environ | environment,
                capture_output=True,
                timeout=2 * PATIENCE,
            )
            assert result.returncode == 0, result.stderr.decode(errors="replace")

        return run

    return decorate


def main():
    faulthandler.register(signal.SIGALRM, chain=True)  # a hang says where it is
    signal.alarm(PATIENCE + 60)
    _, module, name = sys.argv
    test = getattr(importlib.import_module(module), name).__wrapped__
    test(**pickle.load(sys.stdin.buffer))


def in_a_fork(work):
    """Run `work` in a child, and fail unless it ends well."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            signal.alarm(PATIENCE // 4)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, "the child hung" if status == -signal.SIGALRM else f"status {status}"


@contextmanager
def room_for(nbytes):
    """The process may take this much more address space."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextmanager
def meanwhile(work, threads=1):
    """Other threads repeat `work` while the block runs. What they raise is raised at its end."""
    stop, errors = threading.Event(), []

    def repeat():
        try:
            work()
            while not stop.is_set():
                work()
        except BaseException as error:
            errors.append(error)

    workers = [threading.Thread(target=repeat) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        stop.set()
        for worker in workers:
            worker.join()
    if errors:
        raise errors[0]
