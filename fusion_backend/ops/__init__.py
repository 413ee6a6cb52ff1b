"""All that is known of an op, in one entry. A file holds each family of entries.

There is one spelling for each computation. Axes are never negative, and the operands of an
elementwise op have one dtype. An op that is not in the table is a fused node's, or else torch's,
and then has a dot in its name. `dims` and `dtypes` say what sizes and element types are.
"""

from fusion_backend.ops import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
)
from fusion_backend.ops.entry import OPS, Kind, Op, Precision
from fusion_backend.ops.lowered import LOWERED_OPS

ALL_OPS = OPS | LOWERED_OPS


def having(trait: str) -> frozenset[str]:
    """The ops, lowered ones too, whose entries list `trait`."""
    return frozenset(name for name, op in ALL_OPS.items() if trait in op.traits)


LAYERS = having("layer")  # the compute-bound ops
ATTENTIONS = having("attention")
POOLS = having("pool")
LOOKUPS = having("lookup")  # which read rows of their `weight` by their `indices`
QUANTIZERS = having("quantizer")  # the conversions to and from int8
MOVERS = having("mover")  # they only move data: each result is an input's element, or padding
COUNTERS = having("counter")  # the sum of their input is the length of their result
ACCUMULATORS = having("accumulator")  # those that safe accumulation makes add in float64

__all__ = ["ALL_OPS", "LOWERED_OPS", "OPS", "Kind", "Op", "Precision"]
