"""ATen's many spellings of a computation, turned into the op table's one.

A converter gets the result's type and then the operator's arguments, as its schema orders them and
with defaults filled in. If it declines, the node stays torch's, with that reason.
"""

from fusion_backend.importers.torch.aten import (  # noqa: F401 (each registers its converters)
    elementwise,
    indexing,
    layers,
    masks,
    products,
    recurrent,
    reductions,
    resampling,
    scattering,
    searching,
    views,
)
from fusion_backend.importers.torch.aten.table import CONVERTERS, Type

__all__ = ["CONVERTERS", "Type"]
