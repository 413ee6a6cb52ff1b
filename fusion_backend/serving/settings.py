"""What the operator of a server chooses. The defaults are those of the command's flags."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from fusion_backend import config
from fusion_backend.errors import FusionError, OptionError
from fusion_backend.runtime.cpus import thread_count
from fusion_backend.serving.refusal import log

_DAY = 86400


@dataclass(frozen=True)
class Settings:
    """How requests are treated, whoever listens for them."""

    max_batch: int = 64  # rows that are gathered into one call
    max_queue: int = 1024  # requests that wait for one model in one worker
    timeout: float = 30.0  # seconds
    max_body_mb: int = 64
    assume_independent_rows: tuple[str, ...] = ()  # names of models
    token: str | None = field(default=None, repr=False)
    max_batch_tokens: int = 384  # of texts, in one call
    max_connections: int = 4096  # on each port of each worker
    load_timeout: float = 600.0  # seconds in which a file must load and warm up

    def __post_init__(self) -> None:
        for name in "max_batch max_batch_tokens max_queue max_body_mb max_connections".split():
            if type(value := getattr(self, name)) is not int or value < 1:
                raise OptionError(f"{name} is {value!r}; expected a whole number from 1 up")
        for name in ("timeout", "load_timeout"):
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value <= _DAY:
                raise OptionError(f"{name} is {value!r}; expected seconds, up to {_DAY}")
        if not isinstance(self.assume_independent_rows, list | tuple):
            raise OptionError("assume_independent_rows must be a list of models' names")

    @property
    def max_body(self) -> int:
        return self.max_body_mb << 20

    @property
    def max_memory(self) -> int:
        """The most bytes in the tensors of one call, and in all that is held for clients."""
        return 16 * self.max_body


@dataclass(frozen=True)
class Address:
    """Where a server listens. Port 0 takes any that is free."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def with_port(self, port: int | None) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def __str__(self) -> str:
        url = f"{'https' if self.tls_cert else 'http'}://{self.with_port(self.port)}"
        return url if self.grpc_port is None else f"{url}, gRPC on {self.with_port(self.grpc_port)}"


def read_token(path: Path | None) -> str | None:
    """From a file, since every user of a machine can read a command's arguments."""
    if path is None:
        return None
    try:
        token = path.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise FusionError(f"cannot read {path}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise FusionError(f"{path} must hold a token: one word of printable ASCII")
    return token


def share_cores(workers: int, threads: int | str | None) -> int:
    """The threads of each worker, such that all together fit the affinity and the quota."""
    cores = thread_count(sys.maxsize)
    share, wanted = max(cores // workers, 1), config.resolve({"threads": threads}).threads
    if workers * (wanted or 1) > cores:
        log.warning("%d workers share %d cores, so each gets threads=%d", workers, cores, share)
    return min(wanted or thread_count(), share)
