"""Linux's files in memory. conda's Python is built without these calls, so libc makes them."""

import ctypes
import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEALS = 0b1111  # against writing, growing, shrinking and other seals


def memory_file(name: str) -> int:
    """The descriptor of a new, empty file."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := int(create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def forbid_changes(descriptor: int) -> None:
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEALS)


def is_sealed(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, _GET_SEALS) & _SEALS == _SEALS
    except OSError:
        return False
