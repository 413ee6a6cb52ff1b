"""Finding and opening a model's two files."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fusion_backend._util.decline import Decline, require
from fusion_backend.errors import CaptureError


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a refusal into an error that names the file."""
    try:
        yield
    except Decline as reason:
        raise CaptureError(f"cannot import {str(path)!r}: {reason}") from None
    except OSError as error:
        raise CaptureError(f"cannot read {str(path)!r}: {error.strerror}") from None


def open_file(path: Path) -> BinaryIO:
    require(path.is_file() or not path.exists(), "it is not a file")  # a pipe would wait
    return path.open("rb")


def model_name(symbol: Path) -> str:
    return re.sub(r"(?<=.)[-_]symbol$", "", symbol.stem)


def params_beside(symbol: Path) -> Path:
    """`model-0007.params` for `model-symbol.json`: the last epoch, where there are several.

    Files that are named otherwise are paired only if the folder has no other of either kind.
    """
    stem = model_name(symbol)
    files = [x for x in symbol.parent.iterdir() if not x.name.startswith(".")]
    candidates = [x for x in files if x.suffix.lower() == ".params"]
    epochs = sorted(
        (int(match[1] or -1), path)
        for path in candidates
        if (match := re.fullmatch(rf"{re.escape(stem)}(?:-([0-9]+))?", path.stem))
    )
    if len(epochs) > 1:
        logging.getLogger("fusion_backend").warning(
            "%s has %d checkpoints. Using the last, %s",
            symbol.name,
            len(epochs),
            epochs[-1][1].name,
        )
    if epochs:
        return epochs[-1][1]
    is_only_pair = len(candidates) == sum(x.suffix.lower() == ".json" for x in files) == 1
    require(
        is_only_pair,
        f"there is no {stem}-0000.params, or other epoch, beside it. Name the file of its weights "
        "in params_file (--params)",
    )
    return candidates[0]
