"""int8, as a pass from a Symbol to a Symbol.

`sites` finds the layers, `extent` says which values around them become int8, `calibration` watches
those values, `codes` chooses their scales, and `rewriting` writes the result into the graph. None
of it depends on the machine.
"""

from fusion_backend.quantization.api import quantize_symbol, tune_accuracy
from fusion_backend.quantization.settings import Collector

__all__ = ["Collector", "quantize_symbol", "tune_accuracy"]
