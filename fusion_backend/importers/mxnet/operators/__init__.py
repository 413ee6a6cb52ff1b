"""MXNet's operators in terms of our ops, with a file for each family."""

from fusion_backend.importers.mxnet.operators import (  # noqa: F401
    elementwise,
    layers,
    lookups,
    movement,
    recurrent,
    reductions,
)
from fusion_backend.importers.mxnet.operators.table import OPERATORS, Csr, Value

__all__ = ["OPERATORS", "Csr", "Value"]
