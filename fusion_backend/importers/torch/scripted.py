"""Parts of a model that are in TorchScript, which export trips over."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from fusion_backend._util import torch_internals


@contextlib.contextmanager
def exportable(root: nn.Module) -> Iterator[None]:
    """A part with Python source runs that, which keeps sizes free. Any other is interpreted."""
    with contextlib.ExitStack() as patches:
        for module in root.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                children = torch_internals.submodules_of(module)
                hidden = {k: _Hidden(x) for k, x in children.items() if _lacks_source(x)}
                patches.enter_context(mock.patch.dict(children, hidden))
            for method in vars(module).values():
                if isinstance(method, torch.ScriptMethod) and hasattr(method, "__wrapped__"):
                    source = functools.partial(_from_source, module, method, method.__wrapped__)
                    patches.enter_context(mock.patch.object(method, "__wrapped__", source))
        yield


def _lacks_source(module: nn.Module | None) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_scripted and not hasattr(getattr(module, "forward", None), "__wrapped__")


def _from_source(module: Any, method: Any, source: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
    """Export calls `__wrapped__` with a first argument that the bound source does not take."""
    try:
        return getattr(source, "__func__", source)(module, *args, **kwargs)
    except AttributeError:  # scripting left out something that Python needs
        with torch_internals.patch("is_exporting", lambda: False):
            return method(*args, **kwargs)


class _Hidden(nn.Module):
    """Calls a module that export cannot inspect. Its weights reach the graph as plain tensors."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        vars(self)["_hidden"] = lambda: module

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_hidden"](), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_hidden"]()(*args, **kwargs)
