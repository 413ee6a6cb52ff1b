"""How each unit becomes native steps: a file for each family of ops.

Whether a node can be lowered is decided once, at bind, from its dtypes and attributes. A lowering
then has to succeed at every shape.
"""

from fusion_backend.runtime.lowering import (  # noqa: F401 (each registers its rules)
    elementwise,
    indexing,
    layers,
    lookups,
    movement,
    norms,
    pooling,
    recurrent,
    reductions,
    retrieval,
)
from fusion_backend.runtime.lowering.table import lower, why_not_native

__all__ = ["lower", "why_not_native"]
