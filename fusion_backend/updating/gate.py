"""A sequence lock: calls take no lock, and one that a write overlaps runs again."""

from collections.abc import Callable
from typing import TypeVar

from fusion_backend._util.locks import building

_T = TypeVar("_T")


class Gate:
    """Writes hold `building`, so no plan is made of half a write, and no fork inherits one."""

    __slots__ = ("version",)

    def __init__(self) -> None:
        self.version = 0  # odd during a write. It differs from `earlier & -2` if one came between

    def read(self, run: Callable[[], _T]) -> _T:
        """What `run` gives between two writes. It must be safe to run again."""
        if not (version := self.version) & 1:
            try:
                result = run()
                if self.version == version:
                    return result
            except Exception:
                if self.version == version:
                    raise
        with building:
            return run()

    def write(self, change: Callable[[], None]) -> None:
        """`change` must be safe to run again, since Ctrl-C may not leave it half done."""
        with building:
            try:
                self.version |= 1
                change()
            except BaseException:
                change()
                raise
            finally:
                self.version = (self.version | 1) + 1
