"""What MODEL names on a command line: a file of one of several kinds, a function, or a hub name."""

import contextlib
import importlib
import importlib.util
import itertools
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import fusion_backend as fb
from fusion_backend import config
from fusion_backend._util.formats import OTHER_SUFFIXES, foreign_format
from fusion_backend.calling.results import Output, describe
from fusion_backend.calling.tensors import dtype_name, is_torch
from fusion_backend.cli.mxnet import MXNetModel
from fusion_backend.cli.output import progress
from fusion_backend.errors import CaptureError, suggest
from fusion_backend.graph import Array, dtypes
from fusion_backend.subgraph.backends import choose_backends
from fusion_backend.text.names import is_text_model

_FUNCTION = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>\w+)")
_SOURCES = (
    "a .pt2 file from torch.export.save, MXNet's model-symbol.json, module:function, "
    "or a text model's owner/name or folder"
)


@dataclass(frozen=True)
class Source:
    """A model that is yet to be captured, and its example."""

    model: Any
    args: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_exported: bool = False

    def example(self, symbol: fb.Symbol) -> list[Array] | None:
        """An array for each input. A file need not have kept an example."""
        from fusion_backend.calling.tensors import to_array

        if self.is_exported and self.args is None:
            return None
        tensors = symbol._interface.arguments.read(*self.call)
        return [
            to_array(x).view(dtypes.numbers(dtype_name(x))) if is_torch(x) else x for x in tensors
        ]

    def call_on(self, symbol: fb.Symbol, tensors: Sequence[Any]) -> Callable[[], Any]:
        """The example's call with other tensors. The model may need its arguments' own classes."""
        places = defaultdict(list)
        for index, tensor in enumerate(symbol._interface.arguments.read(*self.call)):
            places[id(tensor)].append(index)
        turns = {key: itertools.cycle(indices) for key, indices in places.items()}
        form = describe(self.call, lambda x: Output(next(turns[id(x)])) if id(x) in turns else None)
        args, kwargs = form.build(tensors)
        return partial(self.model, *args, **kwargs)

    @property
    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = self.args if type(self.args) is tuple else () if self.args is None else (self.args,)
        return args, dict(self.kwargs)


def is_source(model: str) -> bool:
    is_function = _FUNCTION.fullmatch(model) is not None and not os.path.exists(model)
    return model.lower().endswith(".pt2") or is_function or is_text_model(model)


def open_model(
    model: str | MXNetModel, options: Mapping[str, Any]
) -> tuple[fb.FusedModel, Source | None]:
    """A source is fused in float32."""
    if isinstance(model, MXNetModel) or is_source(model):
        symbol, source = capture(model, options)
        with progress("Fusing"):
            return symbol.bind(**options), source
    if Path(model).suffix.lower() in OTHER_SUFFIXES:
        raise CaptureError(
            f"cannot use {model!r}: {_advice(model)}expected a .fused file, {_SOURCES}"
        )
    return fb.load(model, **options), None


def capture(
    model: str | MXNetModel,
    options: Mapping[str, Any],
    outputs: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> tuple[fb.Symbol, Source]:
    if isinstance(model, str) and not is_source(model):
        raise CaptureError(f"cannot capture {model!r}: {_advice(model)}expected {_SOURCES}")
    choose_backends(config.resolve(options))  # a wrong name should not wait for the export
    if importlib.util.find_spec("torch") is None:
        raise CaptureError(f"capturing {str(model)!r} needs torch, which is not installed")
    if isinstance(model, MXNetModel):
        return model.read(options, outputs), Source(None, is_exported=True)
    # What a model's code prints must not end up in a script's JSON.
    with contextlib.redirect_stdout(sys.stderr):
        if is_text_model(model):
            if outputs:
                raise CaptureError("a model of texts keeps all its outputs")
            return _capture_text(model, options, trust_remote_code)
        with progress(f"Reading {model}"):
            source = _exported(model) if model.lower().endswith(".pt2") else _built(model)
        with progress("Capturing"):
            symbol = fb.capture(
                source.model, source.args, source.kwargs, output_names=outputs, **options
            )
    return symbol, source


def _capture_text(
    name: str, options: Mapping[str, Any], trust_remote_code: bool
) -> tuple[fb.Symbol, Source]:
    with progress("Importing sentence-transformers"):
        from fusion_backend.text import hub
    with progress(f"Reading {name}"):
        text = hub.read(name, trust_remote_code)
    with progress("Capturing"):
        symbol = text.adopt(fb.capture(text.module, None, text.example, **options))
    return symbol, Source(text.module, None, text.example)


def _advice(path: str) -> str:
    return f"{advice}; " if (advice := foreign_format(path)) else ""


def _exported(path: str) -> Source:
    from fusion_backend.importers.torch.exported import load_program

    program = load_program(path)
    args, kwargs = program.example_inputs or (None, {})
    return Source(program, args, kwargs, is_exported=True)


def _built(model: str) -> Source:
    module_name, _, name = model.rpartition(":")
    module = _import_file(module_name) if module_name.endswith(".py") else _import(module_name)
    if not callable(function := getattr(module, name, None)):
        known = [x for x, value in vars(module).items() if callable(value) and x[0] != "_"]
        where = getattr(module, "__file__", None) or module_name
        hint = f" {suggest(name, known)}" if known else ""
        raise CaptureError(f"{where} has no function {name!r}.{hint}")
    with _users_code(f"{name}()"):
        result = function()
    if not (isinstance(result, tuple) and len(result) in (2, 3)):
        raise CaptureError(
            f"{name}() returned {type(result).__name__}; expected (model, example_inputs) "
            "or (model, example_inputs, example_kwargs)"
        )
    return Source(result[0], result[1], (result[2] if result[2:] else None) or {})


def _import(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    with _users_code(f"importing {name}"):
        return importlib.import_module(name)


def _import_file(file: str) -> ModuleType:
    """By its path: its name may hold a dot, be a link's, or be that of another module."""
    if not Path(file).is_file():
        raise CaptureError(f"there is no file {file!r}")
    path = Path(file).resolve()
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _users_code(f"importing {Path(file).stem}"):
        loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(what: str) -> Iterator[None]:
    """In place of a traceback, the error and the line of the user's that led to it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (__file__, importlib.__file__, "<")
        files = [frame.filename for frame in frames if not frame.filename.startswith(ours)]
        lines = [frame.lineno for frame in frames if frame.filename in files[:1]]
        place = f" at {files[0]}, line {lines[-1]}" if files else ""
        raise CaptureError(f"{what} raised {type(error).__name__}{place}: {error}") from error
