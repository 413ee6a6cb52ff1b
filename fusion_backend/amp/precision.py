"""The `precision` and `exclude` of `optimize` and of torch.compile's options."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_backend.amp.api import convert_symbol
from fusion_backend.amp.policy import string_list
from fusion_backend.errors import OptionError
from fusion_backend.graph import dtypes
from fusion_backend.model import FusedModel
from fusion_backend.symbol import Symbol


class Precision:
    """Made before the capture, so that a wrong argument does not wait for the export."""

    def __init__(self, precision: Any, exclude: Sequence[str]) -> None:
        self._dtype = dtypes.name_of(precision)
        if self._dtype not in ("float32", *dtypes.LOW_FLOATS):
            raise OptionError(f"precision must be float32, bfloat16 or float16, not {precision!r}")
        self._excluded = string_list("exclude", [exclude] if isinstance(exclude, str) else exclude)

    def bind(self, symbol: Symbol, options: Mapping[str, Any]) -> FusedModel:
        """Fuse a captured symbol, convert it, and bind it."""
        if self._dtype == "float32":
            return symbol.bind(**options)
        symbol = convert_symbol(
            symbol.get_backend_symbol(**options), self._dtype, excluded_sym_names=self._excluded
        )
        return symbol.bind(**{**options, "backend": "ONEDNN_AMP" if symbol._is_native else None})
