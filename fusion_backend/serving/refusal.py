"""Why a request gets no answer, in a form that both transports can send."""

import logging
import reprlib

from fusion_backend.errors import FusionError, InputError

log = logging.getLogger("fusion_backend.serving")

_short = reprlib.Repr()
_short.maxstring, _short.maxlist, _short.maxlevel = 100, 17, 2
quote = _short.repr  # a client's value, in a message: escaped, and never long


class Refusal(FusionError):
    """Carries an HTTP status, which gRPC translates."""

    def __init__(self, status: int, message: str, retry_seconds: int = 1) -> None:
        super().__init__(message)
        self.status, self.retry_seconds = status, retry_seconds


def too_much_memory(inputs: str, nbytes: int, limit: int) -> Refusal:
    return Refusal(
        413,
        f"{inputs} needs {nbytes >> 20} MB, past the limit of {limit >> 20} MB "
        "(16 times --max-body-mb): send it in parts",
    )


def as_refusal(error: Exception) -> Refusal:
    """What to tell the client. A fault that is not the client's is logged too."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    if isinstance(error, MemoryError):
        return Refusal(503, "the server has too little memory for this request")
    log.error("a request failed", exc_info=error)
    return Refusal(500, f"{type(error).__name__}: {error}")
