"""Post-training int8 quantization, as a pass from a Symbol to a Symbol.

`sites` finds the layers, `region` says which values around them become int8, `calibration` observes
those values, `params` chooses their scales and zero points, and `rewriting` writes the result into
the graph. None of it depends on the CPU. "Bytes" are quantized values, whether int8 or uint8.
"""

from fusion_backend.quantization.api import quantize_symbol, tune_accuracy
from fusion_backend.quantization.settings import Collector

__all__ = ["Collector", "quantize_symbol", "tune_accuracy"]
