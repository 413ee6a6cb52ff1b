"""The `precision`, `calib_data` and `exclude` of `optimize` and of torch.compile's options."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_backend.amp.api import convert_symbol
from fusion_backend.amp.policy import string_list
from fusion_backend.errors import OptionError
from fusion_backend.graph import dtypes
from fusion_backend.model import FusedModel
from fusion_backend.quantization.quantizer import with_folded_steps
from fusion_backend.quantization.recipe import suited_quantizer
from fusion_backend.symbol import Symbol


class Precision:
    """Made before the capture, so that a wrong argument does not wait for the export."""

    def __init__(self, precision: Any, exclude: Sequence[str], calib_data: Any = None) -> None:
        self._dtype = dtypes.name_of(precision)
        if self._dtype not in ("float32", "int8", *dtypes.LOW_FLOATS):
            raise OptionError(
                f"precision must be float32, bfloat16, float16 or int8, not {precision!r}"
            )
        if calib_data is not None and self._dtype != "int8":
            raise OptionError(f"calib_data is for precision='int8', and this is {self._dtype}")
        self._calib_data = calib_data
        self._excluded = string_list("exclude", [exclude] if isinstance(exclude, str) else exclude)

    def bind(self, symbol: Symbol, options: Mapping[str, Any]) -> FusedModel:
        """Fuse a captured symbol, convert it, and bind it."""
        if self._dtype == "float32":
            return symbol.bind(**options)
        symbol = symbol.get_backend_symbol(**options)
        if self._dtype == "int8":
            given = {"excluded_sym_names": self._excluded}
            quantizer = suited_quantizer(symbol, self._calib_data, options, given)
            symbol = with_folded_steps(quantizer.symbol(), options)
            return symbol.bind(**{**options, "backend": None})
        symbol = convert_symbol(symbol, self._dtype, excluded_sym_names=self._excluded)
        return symbol.bind(**{**options, "backend": "ONEDNN_AMP" if symbol._is_native else None})
