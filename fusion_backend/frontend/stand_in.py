"""A fused model in the shape of an `nn.Module`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fusion_backend.calling.interface import Interface
from fusion_backend.calling.results import Container


class _Forward:
    """Callers read a module's signature to choose what to pass it."""

    def __init__(self, fused: Callable[..., Any], interface: Interface) -> None:
        self._fused = fused
        self.__signature__ = interface.arguments.parameters
        result = interface.result
        returns_record = isinstance(result, Container) and result.style == "keywords"
        self._drops_return_dict = returns_record and "return_dict" not in interface.arguments.given

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Libraries ask for the record that the model was seen to return anyway.
        if self._drops_return_dict and kwargs.get("return_dict") is True:
            del kwargs["return_dict"]
        return self._fused(*args, **kwargs)


class StandIn(nn.Module):
    """It has no parameters: its weights are the snapshot that capture took."""

    def __init__(self, fused: Callable[..., Any], interface: Interface) -> None:
        super().__init__()
        vars(self).update(interface.attributes)
        self.forward = _Forward(fused, interface)
        self.training = False
