"""A fused model in the shape of an `nn.Module`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from fusion_backend.calling.arguments import Frozen
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.results import Container
from fusion_backend.errors import FusionError
from fusion_backend.fallback.arrays import torch_dtype


class _Forward:
    """Callers read a module's signature to choose what to pass it."""

    def __init__(self, fused: Callable[..., Any], interface: Interface) -> None:
        self._fused = fused
        self.__signature__ = interface.arguments.parameters
        result = interface.result
        self._returns_record = isinstance(result, Container) and result.style == "keywords"
        asked = interface.arguments.given.get("return_dict")
        self._asked = {"return_dict": asked.value} if isinstance(asked, Frozen) else {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Libraries ask for the record that the model was seen to return anyway, or do not.
        if self._returns_record and kwargs.get("return_dict") is not False:
            kwargs.pop("return_dict", None)
            kwargs |= self._asked
        return self._fused(*args, **kwargs)


class StandIn(nn.Module):
    """It has no parameters: its weights are the snapshot that capture took."""

    def __init__(self, fused: Callable[..., Any], interface: Interface, dtype: str) -> None:
        super().__init__()
        self.device, self.dtype = torch.device("cpu"), torch_dtype(dtype)
        self._dtype = self.dtype  # the original may have had a plain attribute of either name
        vars(self).update(interface.attributes)
        self.forward = _Forward(fused, interface)
        self.training = False

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every `to`, `half` and `cuda` comes here. Only those that change nothing can be done."""
        moved = fn(torch.empty(0, dtype=self._dtype))
        if (moved.device.type, moved.dtype) != ("cpu", self._dtype):
            raise FusionError(
                f"a fused model stays on the CPU in {self._dtype}, and cannot become "
                f"{moved.dtype} on {moved.device}. Convert the original, and optimize it again"
            )
        return self
