"""The errors that the public interface raises."""

import difflib
from collections.abc import Iterable


class FusionError(Exception):
    """The base of every error of ours."""


class CaptureError(FusionError):
    """The model could not be turned into a graph that gives its answers."""


class UnknownBackendError(FusionError):
    """No backend has the name."""


class InputError(FusionError):
    """A call's arguments are not those that the model takes."""


class IdOutOfRangeError(InputError, IndexError):
    """An id lies outside its table."""


class ArtifactError(FusionError):
    """A model cannot be saved, or a file cannot be loaded."""


class OptionError(FusionError, ValueError, TypeError):
    """An option is unknown, or it or its variable has a value that it cannot take."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or else lists them."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}."
