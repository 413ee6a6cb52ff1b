"""The `precision`, `calib_data` and `exclude` of `optimize` and of torch.compile's options."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fusion_backend import config
from fusion_backend.amp.api import convert_symbol
from fusion_backend.amp.policy import string_list
from fusion_backend.errors import FusionError, InputError, OptionError
from fusion_backend.graph import dtypes
from fusion_backend.model import FusedModel
from fusion_backend.ops import LAYERS
from fusion_backend.precision.deviation import measure
from fusion_backend.quantization.batches import Batch
from fusion_backend.quantization.defaults import default_quantizer
from fusion_backend.quantization.quantizer import fold_quantize_nodes
from fusion_backend.report import Deviation
from fusion_backend.symbol import Symbol

_logger = logging.getLogger("fusion_backend")

_Call: TypeAlias = tuple[tuple[Any, ...], Mapping[str, Any]]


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

    def bind(self, symbol: Symbol, options: Mapping[str, Any], example: _Call | None) -> FusedModel:
        """Fuse a captured symbol, convert it, measure its error, and bind it."""
        self._warn_of_checkpoint(symbol)
        if self._dtype == "float32":
            return symbol.bind(**options)
        fused, data = symbol.get_backend_symbol(**options), dict[str, Sequence[Batch]]()
        if example is not None:
            with contextlib.suppress(InputError):  # a program's example was never checked
                data["the example"] = [Batch.of("the example", symbol._interface, *example)]
        if self._dtype == "int8":
            given = {"excluded_sym_names": self._excluded}
            quantizer = default_quantizer(fused, self._calib_data, options, given)
            low, data["calib_data"] = (
                fold_quantize_nodes(quantizer.symbol(), options),
                quantizer.batches,
            )
            del quantizer  # and the float32 weights that it packed
        else:
            low = convert_symbol(fused, self._dtype, excluded_sym_names=self._excluded)
            if low._is_native:
                low = low.get_backend_symbol(**{**options, "backend": "ONEDNN_AMP"})

        deviation = measure(fused, low, self._dtype, data, options)
        if deviation and deviation.is_large:
            self._report_large_error(deviation, config.resolve(options).strict)
        return dataclasses.replace(low, _deviation=deviation).bind(**{**options, "backend": None})

    def _report_large_error(self, deviation: Deviation, is_strict: bool) -> None:
        if self._dtype == "int8" and self._calib_data is None:
            raise OptionError(
                f"int8 needs calib_data here. Without it, {deviation}. Give `optimize` some "
                "hundred rows of real inputs, or keep that layer in float32 with `exclude`"
            )
        advice = "`exclude` keeps a layer in float32, and `compare` lists what each one adds"
        if self._dtype == "int8" and deviation.data != "calib_data":
            advice = f"calib_data must cover the range of real inputs. {advice}"
        if is_strict:
            raise FusionError(f"strict is on, and {deviation}. {advice}")
        _logger.warning("%s. %s", deviation, advice)

    def _warn_of_checkpoint(self, symbol: Symbol) -> None:
        """Only float32 is converted, so a checkpoint in 16 bits stays as it is."""
        layers = (node for node in symbol.nodes if node.op in LAYERS)
        weights = {x.dtype for node in layers for x in node.inputs if x.is_constant and x.name}
        for dtype in sorted(weights & dtypes.LOW_FLOATS - {self._dtype}):
            _logger.warning(
                "precision is %s, but the model has layers in %s, and they stay so. To get %s, "
                "convert the model with model.float() or load it with dtype=torch.float32, and "
                "pass float32 inputs. precision=%r keeps it as it is, with no warning",
                *(self._dtype, dtype, self._dtype, dtype),
            )
