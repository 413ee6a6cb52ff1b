"""`quantize_symbol` and `tune_accuracy`."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusion_backend.errors import OptionError, suggest
from fusion_backend.graph import dtypes
from fusion_backend.model import FusedModel
from fusion_backend.quantization.defaults import default_quantizer
from fusion_backend.quantization.quantizer import Quantizer
from fusion_backend.quantization.settings import Collector, Settings
from fusion_backend.quantization.tuning import Search
from fusion_backend.symbol import Symbol


def quantize_symbol(
    sym: Symbol,
    calib_data: Iterable[Any] | None = None,
    *,
    calib_mode: str | Collector = "naive",
    num_calib_batches: int | None = None,
    quantized_dtype: Any = "auto",
    quantize_mode: str = "smart",
    quantize_granularity: str = "channel-wise",
    excluded_sym_names: Sequence[str] | None = None,
    excluded_op_names: Sequence[str] | None = None,
    calib_input_fn: Callable[[Any], Any] | None = None,
    quantize_embeddings: bool = False,
) -> Symbol:
    """A Symbol whose layers compute in int8. One that has had no backend is fused first.

    `calib_data` is an iterable of batches, each in the form of `example_inputs` or a mapping of
    keywords, or whatever `calib_input_fn` turns into that. It is read once. The backend
    ONEDNN_QUANTIZE then folds the `quantize` nodes into those before them.
    """
    settings = Settings(
        calib_mode,
        num_calib_batches,
        dtypes.name_of(quantized_dtype),
        quantize_mode,
        quantize_granularity,
        excluded_sym_names,
        excluded_op_names,
        calib_input_fn,
        quantize_embeddings,
    )
    return Quantizer(_fused(sym), calib_data, settings, {}).symbol()


def tune_accuracy(
    sym: Symbol,
    calib_data: Iterable[Any],
    evaluate: Callable[[FusedModel], float],
    max_loss: float = 0.005,
    **settings: Any,
) -> Symbol:
    """Quantize a float32 Symbol, leaving in float32 as few layers as its score needs.

    `evaluate(model)` returns a score, where higher is better. `max_loss` is the share of
    float32's score that may be lost. `settings` are keywords of `quantize_symbol`, and default
    to what `optimize` picks. The result is ready to bind, and its report has the trade-off.
    """
    if not callable(evaluate):
        raise OptionError(f"evaluate must be a function of a model, not {evaluate!r}")
    if not isinstance(max_loss, int | float) or not 0 <= max_loss < math.inf:
        raise OptionError(f"max_loss must be a number from 0 up, not {max_loss!r}")
    if calib_data is None:
        raise OptionError("tune_accuracy needs calib_data, on which it ranks the layers")
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in settings.keys() - known:
        raise OptionError(f"quantize_symbol has no keyword {name!r}. {suggest(name, known)}")
    if "quantized_dtype" in settings:
        settings["quantized_dtype"] = dtypes.name_of(settings["quantized_dtype"])
    quantizer = default_quantizer(_fused(sym), calib_data, {}, settings)
    return Search(quantizer, evaluate, max_loss).run()


def _fused(sym: Symbol) -> Symbol:
    if not isinstance(sym, Symbol):
        raise TypeError(f"expected a Symbol, which fb.capture makes, not a {type(sym).__name__}")
    return sym if sym._backends else sym.get_backend_symbol()
