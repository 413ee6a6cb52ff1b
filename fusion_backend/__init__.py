"""A oneDNN subgraph fusion backend for PyTorch inference on CPUs.

    fast = fusion_backend.optimize(model, example_inputs)
    fast(*inputs)
    print(fast.report())

The names here, in `amp`, `quantization`, `plugin` and `testing` are public. All else may change.
"""

from fusion_backend import amp, plugin, quantization, testing
from fusion_backend.api import capture, compare, from_mxnet, get_backend_symbol, load, optimize
from fusion_backend.errors import (
    ArtifactError,
    CaptureError,
    FusionError,
    IdOutOfRangeError,
    InputError,
    UnknownBackendError,
)
from fusion_backend.graph import Node
from fusion_backend.model import FusedModel
from fusion_backend.report import Report
from fusion_backend.subgraph.api import SubgraphProperty, SubgraphSelector
from fusion_backend.subgraph.registry import list_backends, register_backend, register_property
from fusion_backend.symbol import Symbol

__all__ = [
    "ArtifactError",
    "CaptureError",
    "FusedModel",
    "FusionError",
    "IdOutOfRangeError",
    "InputError",
    "Node",
    "Report",
    "SubgraphProperty",
    "SubgraphSelector",
    "Symbol",
    "UnknownBackendError",
    "amp",
    "capture",
    "compare",
    "from_mxnet",
    "get_backend_symbol",
    "list_backends",
    "load",
    "optimize",
    "plugin",
    "quantization",
    "register_backend",
    "register_property",
    "testing",
]
