"""The arguments of `quantize_symbol`, checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from fusion_backend.errors import OptionError, suggest
from fusion_backend.graph import Array


@runtime_checkable
class Collector(Protocol):
    """A calibration mode of your own. A value goes by the name of the node that computes it."""

    def collect(self, name: str, values: Array) -> None:
        """Called for each batch and each value that will be quantized."""

    def range(self, name: str) -> tuple[float, float]:
        """The least and the largest number to represent. Those beyond are clipped."""


_CHOICES = {
    "calib_mode": ("naive", "entropy", "percentile", "none"),
    "quantized_dtype": ("auto", "uint8", "int8"),
    "quantize_mode": ("smart", "full"),
    "quantize_granularity": ("channel-wise", "tensor-wise"),
}


@dataclass(frozen=True)
class Settings:
    calib_mode: str | Collector = "naive"
    num_calib_batches: int | None = None
    quantized_dtype: str = "auto"
    quantize_mode: str = "smart"
    quantize_granularity: str = "channel-wise"
    excluded_sym_names: Sequence[str] | None = None
    excluded_op_names: Sequence[str] | None = None
    calib_input_fn: Callable[[Any], Any] | None = None
    quantize_embeddings: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if name == "calib_mode" and not isinstance(value, str):
                if not isinstance(value, Collector) or isinstance(value, type):
                    raise OptionError(
                        f"calib_mode must be one of {', '.join(choices)}, or an object with the "
                        f"methods collect(name, values) and range(name), not {value!r}"
                    )
            elif not isinstance(value, str) or value not in choices:
                raise OptionError(f"{name}={value!r} is unknown. {suggest(str(value), choices)}")
        count = self.num_calib_batches
        if count is not None and (type(count) is not int or count < 1):
            raise OptionError(f"num_calib_batches must be None or at least 1, not {count!r}")
        for name in ("excluded_sym_names", "excluded_op_names"):
            names = getattr(self, name)
            is_list = isinstance(names, list | tuple) and all(isinstance(x, str) for x in names)
            if names is not None and not is_list:
                raise OptionError(f"{name} must be a list of strings, not {names!r}")
        if self.calib_input_fn is not None and not callable(self.calib_input_fn):
            raise OptionError(f"calib_input_fn must be a function, not {self.calib_input_fn!r}")
        if not isinstance(self.quantize_embeddings, bool):
            raise OptionError(f"quantize_embeddings={self.quantize_embeddings!r} is not a bool")

    @property
    def is_dynamic(self) -> bool:
        """Whether scales are found at run time, for each row."""
        return isinstance(self.calib_mode, str) and self.calib_mode == "none"

    @property
    def finds_ranges(self) -> bool:
        """Whether calibration chooses the ranges, and not a collector or each call."""
        return isinstance(self.calib_mode, str) and not self.is_dynamic
