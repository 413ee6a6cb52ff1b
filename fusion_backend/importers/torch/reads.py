"""Values that the model reads out of tensors into Python, as `float(x)` and `if x` do.

Export has no values, so it fails on most such reads. Where the tensor follows from weights that
never change, the trace can be given what eager read in the same place.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusion_backend._util import torch_internals
from fusion_backend.importers.torch import empty_masks, frames

_READERS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__contains__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__),
    *(Tensor.is_nonzero, Tensor.equal, Tensor.allclose),
    *(torch.is_nonzero, torch.equal, torch.allclose),
}
_GET_DATA = torch_internals.data_property.__get__
_FORWARDERS = [frames.TORCH + file for file in torch_internals.FORWARDING_FILES]


class Read(NamedTuple):
    """One evaluation of an expression that reads a value."""

    code: CodeType
    line: int
    span: tuple[int | None, ...]  # in the source: which instruction makes a call may change
    repetition: int

    def __str__(self) -> str:
        return frames.place(self.code.co_filename, self.line)


def reader() -> FrameType:
    """The frame that called the function which a mode is handling."""
    return next(x for x in frames.callers() if x.f_code.co_filename not in _FORWARDERS)


class _ReadMode(TorchFunctionMode):
    def __init__(self) -> None:
        self._repetitions = Counter[Hashable]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _GET_DATA:
            # Export cannot follow `.data`, and in eager a change through it would go uncounted.
            return args[0].detach()
        if func not in _READERS:
            return func(*args, **(kwargs or {}))
        return self._read(self._here(), lambda: func(*args, **(kwargs or {})), args)

    def _here(self) -> Read:
        frame = reader()
        span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        self._repetitions[site := (frame.f_code, frame.f_lineno, span)] += 1
        return Read(*site, self._repetitions[site])

    def _read(self, read: Read, compute: Callable[[], Any], operands: Any) -> Any:
        raise NotImplementedError


class Recording(_ReadMode):
    """Records eager's reads. The model gets a read's `forced` value in place of the true one."""

    def __init__(self, forced: Mapping[Read, Any] | None = None) -> None:
        super().__init__()
        self.values: dict[Read, Any] = {}
        self._forced = forced or {}

    def _read(self, read: Read, compute: Callable[[], Any], operands: Any) -> Any:
        value = self._forced[read] if read in self._forced else compute()
        self.values[read] = _own_copy(value)
        return value


class Replay(_ReadMode):
    """While tracing, gives a read its recorded value, unless it is known to be `variable`."""

    def __init__(self, recorded: Mapping[Read, Any], variable: Collection[Read]) -> None:
        super().__init__()
        self._recorded, self._variable = recorded, variable
        self.assumed: list[tuple[Read, Tensor]] = []  # the graph must show each to be a constant
        self.reached: set[Read] = set()
        self.errors: list[Exception] = []
        # What `empty_masks` has taken on trust: an `if mask.any()`, and the lines that ask a size.
        self.skips_empty_work = False
        self.not_empty: list[str] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A fake tensor has a `tolist` of its own, which no mode sees."""
        own = torch_internals.fake_tolist

        def tolist(x: Tensor) -> Any:
            return self._read(self._here(), lambda: own(x), [x])

        not_empty = empty_masks.selections_not_empty(self.not_empty)
        with self, torch_internals.patch("fake_tolist", tolist), not_empty:
            yield

    def _read(self, read: Read, compute: Callable[[], Any], operands: Any) -> Any:
        is_branch = read in self._variable and isinstance(self._recorded[read], bool)
        if is_branch and empty_masks.only_writes_under_mask(reader()):
            self.skips_empty_work = True
            return True
        self.reached.add(read)
        if read in self._recorded and read not in self._variable:
            self.assumed += [(read, x.clone()) for x in operands if isinstance(x, Tensor)]
            return _own_copy(self._recorded[read])
        try:
            return compute()
        except Exception as error:
            self.errors.append(error)
            raise


def _own_copy(value: Any) -> Any:
    return value.copy() if hasattr(value, "copy") else value
