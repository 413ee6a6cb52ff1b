"""The step executor and our own vector kernels, in C++. They hold no policy.

_core.pyi   the interface
core/       operands, steps, formulas and loop nests: plain C++ for any CPU
kernels/    written once over simd.h, and compiled once for each instruction set
python/     the bindings, and the executor, which handles Python's objects
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from fusion_backend.native._openmp import share_torchs_openmp

share_torchs_openmp()

from fusion_backend.native._core import *  # noqa: E402, F403

# Torch may start the shared threads, and fork, before any model of ours is bound.
guard_fork()  # noqa: F405

if not TYPE_CHECKING:
    # The stub declares these for type checkers; annotations need them at run time too.
    Instruction: TypeAlias = tuple[str, str, tuple[int, ...], tuple[float | int, ...]]
    Term: TypeAlias = tuple[object, ...]
    Quantization: TypeAlias = tuple[float, int]


class Int8Layer(NamedTuple):
    """What `int8_layer` does with rows x of bytes, where an int8 counts as 128 more than it is:

        y = (x @ weights + offsets) * scales + bias + addend
        out = clamp(activation(y), low, high)

    What there is for each column is padded to whole panels. The addend and `out` have dense rows,
    and are float32 unless they have their numbers for each column.
    """

    source_factors: Any  # [K], of a float32 source, or None
    panels: Any  # int8 [ceil(N / P), K * P], see `int8_panel_widths`
    offsets: Any  # int32
    scales: Any
    bias: Any
    addend: Any = None  # [M, N], which may be `out`
    addend_scales: Any = None
    addend_zero_point: int = 0
    activation: Any = None  # an instruction that reads value 0
    low: float = -float("inf")
    high: float = float("inf")
    out_factors: Any = None  # what turns the result into steps of `out`
    out_zero_point: int = 0
    is_depthwise: bool = False
    groups: tuple[int, int] = (0, 0)  # the inputs and the outputs of each, if there are any


class Pairing(NamedTuple):
    """What lets `fully_connected` take the paired product, where that is safe.

    For the weights w of each column and span, `summaries` has the sum of (-1)^k w[3k] w[3k + 1],
    their root mean square, and the lower quartile of their magnitudes.
    """

    summaries: Any  # [N, spans, 3], see `paired_spans`
    typical_weight: float


class ItemScores(NamedTuple):
    """How `linear_topk` scores N items for each of M queries:

        (queries @ table.T + bias) * scale + addend

    or `fill`, where `mask` equals `masks_if` or the item is among a row's `excluded` ids. All
    but the mask have dense rows. P is `panel_width()`.
    """

    table: Any  # [N, K]
    panels: Any  # int8 [ceil(N / P), K * P]: each item, rounded to whole steps of its own
    steps: Any  # [N], with NaN for an item that the bytes say nothing of
    bias: Any = None  # [N]
    scale: float = 1.0  # which is positive
    addend: Any = None  # [M, N]
    mask: Any = None  # bool [M, N]
    excluded: Any = None  # int64 [M or fewer, any]
    masks_if: bool = True
    wrap: bool = False  # whether a negative id counts from the end
    fill: float = -float("inf")
