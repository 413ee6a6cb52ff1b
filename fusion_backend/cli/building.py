"""A model's file for `serve`, made by a process of its own: the server never imports torch."""

import contextlib
import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fusion_backend.cli.models import capture
from fusion_backend.cli.mxnet import MXNetModel
from fusion_backend.cli.output import progress
from fusion_backend.errors import FusionError
from fusion_backend.importers.mxnet.files import model_name
from fusion_backend.precision import Precision


@contextlib.contextmanager
def built(
    model: str | MXNetModel, precision: str, trust_remote_code: bool, options: Mapping[str, Any]
) -> Iterator[Path]:
    """A temporary file that is named after the model."""
    chosen, forking = Precision(precision, ()), multiprocessing.get_context("fork")
    name = Path(model).resolve().name if isinstance(model, str) else model_name(model.symbol_file)
    ours, theirs = forking.Pipe(duplex=False)

    def build() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent gets that too, and ends it
        try:
            symbol, source = capture(model, options, trust_remote_code=trust_remote_code)
            with progress("Fusing"):
                chosen.bind(symbol, options, source.call if source.kwargs else None).save(path)
        except (FusionError, MemoryError, OSError) as error:
            theirs.send(error)
        else:
            theirs.send(None)

    with tempfile.TemporaryDirectory(prefix="fusion-backend-") as folder:
        path, builder = Path(folder, f"{name}.fused"), forking.Process(target=build)
        builder.start()
        theirs.close()
        handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            if error := ours.recv():
                raise error
        except EOFError:
            builder.join()
            raise FusionError(f"building {model} ended with status {builder.exitcode}") from None
        finally:
            signal.signal(signal.SIGTERM, handler)
            builder.kill()
            builder.join()
            ours.close()
        yield path
