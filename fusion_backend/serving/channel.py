"""Messages between the supervisor and a worker. Each comes whole, and may bring an open file."""

import json
import socket
from typing import IO, Any

_MOST_BYTES = 1 << 17
MOST_TEXT = _MOST_BYTES // 16  # characters, each of which JSON may spell in 12


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(end: socket.socket, *parts: Any, file: IO[bytes] | None = None) -> None:
    socket.send_fds(end, [json.dumps(parts).encode()], [file.fileno()] if file else [])


def receive(end: socket.socket) -> list[Any]:
    """The parts, and after them the file. Raises ConnectionError once the other end is gone."""
    data, descriptors, _, _ = socket.recv_fds(end, _MOST_BYTES, 1)
    if not data:
        raise ConnectionResetError
    return [*json.loads(data), *(open(each, "rb") for each in descriptors)]
