"""One request, from its first byte to the last of its answer, whatever the transport."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from fusion_backend.errors import InputError
from fusion_backend.serving.metrics import Counters
from fusion_backend.serving.refusal import Refusal, quote

SMALL_BYTES = 1 << 15  # so few are never refused: the number of connections bounds their sum


class Budget:
    """The bytes that a worker holds for its clients: bodies, waiting inputs and unread answers."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0


class Exchange:
    __slots__ = ("_held", "budget", "counters", "deadline", "has_left", "start")

    def __init__(
        self, budget: Budget, counters: Counters, seconds: float, has_left: Callable[[], bool]
    ) -> None:
        self.budget, self._held = budget, 0
        self.counters = counters  # the server's own, until the request has named a model
        self.start = monotonic()
        self.deadline = self.start + seconds
        self.has_left = has_left

    def shorten(self, timeout: Any) -> None:
        """To the request's parameter `timeout`, which gives microseconds or None."""
        if timeout is None:
            return
        if type(timeout) not in (int, float) or not 0 <= timeout < 2**63:
            raise InputError(f"the parameter 'timeout' must be microseconds, not {quote(timeout)}")
        if timeout:
            self.deadline = min(self.deadline, self.start + timeout / 1e6)

    def hold(self, nbytes: int) -> None:
        """Claim so much of the budget, in place of what was claimed before."""
        budget, more = self.budget, nbytes - self._held
        if more > 0 and nbytes > SMALL_BYTES and budget.used + more > budget.limit:
            raise Refusal(
                429,
                f"large requests and unread answers hold the limit of {budget.limit >> 20} MB "
                "(16 times --max-body-mb): try again",
            )
        budget.used += more
        self._held = nbytes

    def check(self) -> None:
        """Raise if nobody waits for the answer any more."""
        if self.has_left():
            raise Refusal(499, "the client left")
        if self.deadline < monotonic():
            raise Refusal(504, "the deadline passed before the model could answer")

    def count(self, status: int) -> None:
        self.counters.count_request(status, monotonic() - self.start)
