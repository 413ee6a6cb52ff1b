"""Locks that the child of a fork never inherits from a thread that it does not have."""

import logging  # noqa: F401  A fork must take logging's lock after ours, so that registers first.
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

# Held while a plan is made, or oneDNN or the plugins load, and a fork waits for it. That is
# Python's work anyway, weights are then packed once, and no lock inside oneDNN is held at a fork.
building = threading.RLock()
os.register_at_fork(
    before=building.acquire, after_in_parent=building.release, after_in_child=building.release
)


class LockPerProcess:
    """`with lock():`. A fork does not wait for it, so what it guards must change in one step.

    It is reentrant, so that a signal's handler may save a model that is in a call.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> "threading.RLock":
        return self._locks.setdefault(os.getpid(), threading.RLock())


class cached_property(Generic[_T]):
    """Like that of functools, but without the lock that it has before Python 3.12."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
