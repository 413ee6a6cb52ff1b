"""Mixed precision, as a pass from Symbol to Symbol."""

from fusion_backend.amp.api import convert_symbol
from fusion_backend.amp.lists import (
    list_conditional_fp32_ops,
    list_fp32_ops,
    list_lp16_fp32_ops,
    list_lp16_ops,
    list_widest_type_cast,
)

__all__ = [
    "convert_symbol",
    "list_conditional_fp32_ops",
    "list_fp32_ops",
    "list_lp16_fp32_ops",
    "list_lp16_ops",
    "list_widest_type_cast",
]
