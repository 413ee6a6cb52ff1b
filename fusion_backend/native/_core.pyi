"""The native executor and its kernels.

A step is made from operands, which are windows on numbered slots. A plan says where each slot
lives. Factories raise ValueError for operands that do not fit together, and `Plan` for a window
that leaves its slot, so no mistake in a lowering can become an access out of bounds.

Operands may have any strides that are not negative (0 broadcasts), and any of their sizes may be 0.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from fusion_backend.native import Int8Layer, Pairing

# slot, offset, dtype name, shape, strides; the offset and the strides count elements.
Operand: TypeAlias = tuple[int, int, str, tuple[int, ...], tuple[int, ...]]
# op, result dtype, the values that it reads, immediates.
Instruction: TypeAlias = tuple[str, str, tuple[int, ...], tuple[float | int, ...]]
# table [N, W], ids [R, C, L], int64 offsets [C, L] or None, weights [R, C, L] or None, an id to
# skip or None, and scales [N] if the table is int8 and not float32. Ids of a float dtype are
# truncated before the offset is added.
Term: TypeAlias = tuple[
    Operand, Operand, Operand | None, Operand | None, int | None, Operand | None
]
Reduction: TypeAlias = Literal["sum", "mean", "max"]
# scale, zero point: a uint8 or int8 q stands for (q - zero point) * scale.
Quantization: TypeAlias = tuple[float, int]

def isa() -> str:
    """The form of our kernels in use: "avx512", "avx2" or "portable"."""

def cpu_features() -> list[str]:
    """Of "avx2", "avx512", "vnni" and "avx512_bf16", those that the form in use may use."""

def available_isas() -> list[str]: ...
def set_isa(name: str) -> None:
    """Choose the form of the steps that are made from now on."""

def max_threads() -> int: ...
def set_max_threads(count: int) -> None:
    """Set OpenMP's count for this thread, which a primitive reads when it is created."""

def dynamic_teams() -> bool: ...
def set_dynamic_teams(on: bool) -> None:
    """Set whether OpenMP may give this thread smaller teams when the machine is busy."""

def thread_limit() -> int:
    """OMP_THREAD_LIMIT, which holds for the life of the process."""

def team_limit() -> int:
    """The most threads that OpenMP promises this thread now, if its teams are not dynamic."""

def pinned_cpus() -> list[int]:
    """The CPUs of OpenMP's places. There are none unless the environment pins its threads."""

def confine(cpus: Sequence[int], /) -> None:
    """Run calls on these in place of the pinned CPUs. The process must have one thread."""

def openmp_stalls() -> bool:
    """Whether OpenMP's threads have lately kept a call waiting."""

def require_headroom() -> None:
    """Raise MemoryError unless there is address space for oneDNN to generate kernels in."""

def guard_fork() -> None:
    """From now on, keep OpenMP usable in the child of a fork."""

def bind_onednn(functions: Mapping[str, int], engine: int) -> None:
    """Hand over the engine, and the address of each function that ONEDNN_FUNCTIONS names."""

ONEDNN_FUNCTIONS: tuple[str, ...]

def allocate(nbytes: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Uninitialised bytes, aligned to a cache line, and on huge pages where they are many."""

class IdError(IndexError):
    """An id outside its table. Of several in one step, that of the first row is reported."""

    plan: Plan
    step: int  # index in the plan
    source: int  # which of the step's terms or index operands, counted in the order given
    slot: int
    element: int  # where the id lies in its slot
    value: int | float  # the id with its offset, or the float that is no integer of 64 bits

class NotFiniteError(ArithmeticError):
    """A step has quantized a NaN or an infinity, so the call has no result."""

class Step:
    is_onednn: bool

    @property
    def kernel(self) -> str:
        """Such as "elementwise:avx2"."""
    @property
    def reads(self) -> list[int]: ...
    @property
    def writes(self) -> list[int]: ...

class Formula:
    """Elementwise arithmetic in SSA form: the inputs are the first values, the last is the result.

    The operands of an instruction have one dtype, but for `cast` and the condition of `where`.
    Each follows eager on NaN, infinities and overflow.

    any dtype   constant(value) cast where eq ne lt le gt ge add sub mul neg abs square
                maximum minimum relu
    integers    and or xor not (bitwise, and logical on bool) left_shift right_shift
    not bool    floor_divide trunc_divide remainder fmod (an integer divisor of 0 gives 0)
    float32     div pow reciprocal sqrt rsqrt exp log log1p log2 log10 sin cos erf tanh floor
                ceil round isnan sigmoid silu mish gelu gelu_tanh hardswish hardsigmoid
                leaky_relu(slope) elu(alpha, scale, input_scale) softplus(beta, threshold)
                quantize(scale, zero_point), which gives uint8 or int8
    uint8, int8 dequantize(scale, zero_point), which gives float32

    The dtypes are float32, bool, uint8, int8, int16, int32 and int64. `cast` also reads and
    writes float64, float16 and bfloat16.
    """

    def __init__(self, inputs: Sequence[str], instructions: Sequence[Instruction]) -> None: ...

def elementwise(formula: Formula, inputs: Sequence[Operand], out: Operand, threads: int) -> Step:
    """All operands have the shape of `out`, which may be the same window as an input."""

def arange(start: int, step: int, out: Operand) -> Step:
    """int64."""

def repeat_indices(repeats: Operand, out: Operand) -> Step:
    """Source 0 of an IdError is a negative number of repeats, and source 1 a wrong total."""

def nonzero(mask: Operand, out: Operand) -> Step:
    """A row of `out` [count, rank] for each element that holds. Another count raises."""

def copy(pairs: Sequence[tuple[Operand, Operand]], threads: int) -> Step:
    """Copy each source to its destination, of the same shape and any one dtype."""

def reduce(
    op: Literal["sum", "mean", "max", "min", "norm1", "norm2", "prod"],
    source: Operand,
    axes: Sequence[int],
    out: Operand,
    threads: int,
    wide: bool = False,
) -> Step:
    """`out` has size 1 on `axes`. float32; sum, max and min also take int64, max and min bool.

    With `wide`, here and below, sums of float32 are kept in float64, and rounded once at the end.
    """

def cumsum(source: Operand, axis: int, out: Operand, threads: int) -> Step:
    """float32 or int64."""

def sort(
    source: Operand, axis: int, descending: bool, values: Operand, indices: Operand, threads: int
) -> Step:
    """float32 or int64. Equal values keep their order, and NaN counts as the largest."""

def topk(
    source: Operand,
    axis: int,
    largest: bool,
    sorted: bool,
    values: Operand,
    indices: Operand,
    threads: int,
) -> Step:
    """float32 or int64. k is the size of `values` along the axis."""

def linear_topk(
    queries: Operand, scores: tuple[Any, ...], values: Operand, indices: Operand, threads: int
) -> Step:
    """The largest of the scores that `ItemScores` gives. Of equal ones, the lower item is first."""

def searchsorted(lines: Operand, values: Operand, right: bool, out: Operand, threads: int) -> Step:
    """`lines` has the axes of `values`, and then a sorted one. float32, float64 or int64."""

def scatter(
    source: Operand,
    index: Operand,
    axis: int,
    wrap: bool,
    reduction: Reduction | None,
    out: Operand,
) -> Step:
    """Changes `out` in place. A reduction is sum, prod, max or min, of float32 or int64."""

def distances(norm: Reduction, a: Operand, b: Operand, out: Operand, threads: int) -> Step:
    """out[n, i, j] = norm1 or norm2 of a[n, i] - b[n, j]."""

def grid_sample(
    source: Operand,
    grid: Operand,
    nearest: bool,
    padding: str,
    align_corners: bool,
    out: Operand,
    threads: int,
) -> Step:
    """As torch's, bilinear or nearest. `source` and `out` are [N, H, W, C]."""

def recurrent(
    cell: str,
    gates: Operand,
    panels: Operand,
    bias: Operand,
    projection: Operand | None,
    lengths: Operand | None,
    reverse: bool,
    states: Sequence[tuple[Operand, Operand]],
    out: Operand | None,
    threads: int,
) -> Step:
    """The op `lstm` or `gru`, or `rnn` for the cells "tanh" and "relu".

    The weights are panels of `panel_width`. `states` has the first and the last value of each.
    """

def softmax(
    source: Operand, axis: int, log: bool, out: Operand, threads: int, wide: bool = False
) -> Step: ...
def lookups(
    fields: Sequence[tuple[Sequence[Term], Reduction, Operand]],
    dense: Sequence[tuple[Operand, Operand]],
    threads: int,
    wide: bool = False,
    code: tuple[Quantization, Sequence[Operand | None]] | None = None,
) -> Step:
    """One pass over blocks of rows, with every id checked.

    A field's destination [R, C, W] gets the reduction, over its terms and their L, of the rows
    that the ids name, or zeros where there are none. A dense pair is a source [R, C, W] of any
    dtype and its float32 destination. R, C and W may differ from field to field.

    A max takes no weights. As in eager, it is NaN only where the first of its rows is.

    With `code`, a destination of bytes is quantized. Each field, and then each dense pair, has
    None or factors of its destination's shape, which are applied first.
    """

def embedding_bag(
    table: Operand,
    ids: Operand,
    starts: Operand,
    weights: Operand | None,
    skip: int | None,
    reduction: Reduction,
    out: Operand,
    threads: int,
    wide: bool = False,
    table_scales: Operand | None = None,
) -> Step:
    """Bag b of `out` [B, W] reduces ids[starts[b]:starts[b + 1]], or to the end if there is no
    such start. Source 1 of an IdError is a start that is out of order or range, or a first
    start other than 0.
    """

sliced_embedding_bag = embedding_bag  # but the first start may be anywhere

def take(
    source: Operand,
    indices: Sequence[tuple[Operand, int, int]],
    wrap: bool,
    out: Operand,
    threads: int,
) -> Step:
    """out[i] = the element that lies sum(index[i] * stride) after source[i], for any dtype.

    `indices` holds (index, size, stride). All operands have the shape of `out`. With `wrap`, an
    index from -size to -1 counts from the end.
    """

def normalize(
    source: Operand,
    residual: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    center: bool,
    out: Operand,
    threads: int,
    wide: bool = False,
) -> Step:
    """Layer norm of source + residual over the last axis of [R, W]; RMS norm if not `center`."""

def group_norm(
    source: Operand,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    out: Operand,
    threads: int,
) -> Step:
    """`source` and `out` are [N, C, S]."""

def pool(
    op: Literal["max", "mean"],
    source: Operand,
    windows: Sequence[Sequence[tuple[int, int, int, int]]],
    out: Operand,
    threads: int,
    source_code: Quantization | None = None,
    out_code: Quantization | None = None,
) -> Step:
    """Pool [N, C, D, H, W]. `windows` gives, for each position on each of the last three axes of
    `out`, (first, count, step, divisor); a mean divides by the product of the three divisors.
    An operand with a code is of bytes.
    """

def vector_lanes() -> int:
    """The floats in a vector of the form in use."""

def panel_width() -> int:
    """The width of the panels on which the form in use is fastest."""

def fully_connected(
    source: Operand,
    panels: Operand,
    bias: Operand | None,
    addend: Operand | None,
    low: float,
    high: float,
    out: Operand,
    threads: int,
    activation: Instruction | None = None,
    pairing: Pairing | None = None,
) -> Step:
    """out [M, N] = activation(clamp(source [M, K] @ weights + bias [N] + addend, low, high)).

    `panels` [ceil(N / W), K, W] holds W columns of the weights at a time, where W is a multiple of
    `vector_lanes`. The last axis of all but `source` is dense. `addend` may be `out`.

    With "avx512_bf16", `source` may be bfloat16, in dense rows of whole pairs. The panels then are
    [ceil(N / W), K / 2, W], with a pair in each float, and `addend` and `out` may be bfloat16 too.
    """

def paired_spans() -> tuple[int, int]:
    """(L, U): a paired product takes a multiple of U inputs, in spans of up to L."""

def int8_panel_widths() -> tuple[int, int]:
    """(P, S): a panel has P columns of the weights, as [P / S, K / 4, S, 4]."""

def int8_layer(
    source: Operand, row_rank: int, layer: Int8Layer, out: Operand, threads: int
) -> Step:
    """The first `row_rank` axes of `source` count the rows of `out` [M, N]. The others make a row,
    as dense runs that each count as padded to a multiple of 8. A row of float32 is one run, which
    is rounded to 127 steps of its largest magnitude and then has the zero point 128.

    The sums are exact for weights that are as graph/int8.py says.

    In a depthwise layer, column j reads byte j of each run, and runs are as long as the padded
    columns. A panel is then [runs, P] weights of any int8 value, each as an int16 and a zero.

    With groups, a panel reads a part of each run, from the first input of its first column's group.
    The depth of the panels says how long that part is.

    A source of int32 [M, N] is the products themselves, and gets the epilogue alone. The panels
    then have no depth, and the source's factors are a scale for each row.
    """

def round_rows(
    source: Operand, factors: Operand | None, bytes: Operand, scales: Operand, threads: int
) -> Step:
    """Rows [M, K] of float32, as `int8_layer` rounds them: to uint8, and a scale for each."""

def matmul(a: Operand, b: Operand, scale: float, out: Operand, threads: int) -> Step:
    """out [..., M, N] = scale * a [..., M, K] @ b [..., K, N], all with the same batch axes."""

def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    masks: Sequence[Operand],
    scoring: tuple[float, float | None, bool, float | None, bool, bool],
    out: Operand,
    threads: int,
    band: Operand | None = None,
    spans: Operand | None = None,
) -> Step:
    """softmax(scale * query @ key.T + masks) @ value, for operands [B, H, L, D].

    `scoring` is (scale, cap, causal, fill, masked_rows_zero, skips). With a `cap`, a score s
    becomes cap * tanh(s) before the masks. Neighbouring heads may share a key's or a value's.

    The masks, two at most, broadcast to [B, H, Lq, Lk] and apply in order. A float32 one is added.
    Where a bool one is false the score becomes `fill`, or without that has -inf added, as in SDPA.
    `causal` hides key j from query i where j > i. A row of nothing but -inf gives 0 with
    `masked_rows_zero`, else NaN. With `skips`, keys that the masks hide are left out.

    `band` [Lq + Lk - 1] has the first mask's dtype. That mask then counts as the smaller of itself
    and band[i - j + Lk - 1].

    With `spans` [B, 3], the operands are packed tokens [1, H, T, D]. A text has the rows from
    spans[b, 0] and the masks' positions from spans[b, 1], spans[b, 2] of each, and attends to
    itself alone. The texts lie in order, and a row that belongs to none gives 0.
    """

def winograd_filters(weight: Operand, out: Operand, threads: int) -> Step:
    """Transform `weight` [O, I, 3, 3] into [36, ceil(O / W), I, W], where W is `panel_width`."""

def winograd(
    source: Operand,
    weight: Operand,
    filters: Operand,
    bias: Operand | None,
    addend: Operand | None,
    low: float,
    high: float,
    top: int,
    left: int,
    out: Operand,
    threads: int,
) -> Step:
    """out = clamp(conv(source, weight) + bias + addend, low, high), for 3x3 with stride 1.

    Images are [N, C, H, W] with dense channels. `top` and `left` pad, and the size of `out` decides
    the other sides. `weight` must be finite, and is read only for tiles whose result is not.
    `addend` may be `out`.
    """

def primitive(
    handle: int,
    arguments: Sequence[tuple[int, int, Operand, bool]],
    scratchpad: tuple[int, int] | None,
    kernel: str,
    owner: object,
    threads: int,
) -> Step:
    """A oneDNN primitive that was created for `threads`, and is kept alive by `owner`.

    An argument is (its DNNL_ARG, its memory descriptor, where it lies, whether it is written).
    The scratchpad is (its descriptor, its bytes).
    """

def deferred(
    make: Callable[[list[Operand], int], Sequence[Step]], operands: Sequence[Operand], threads: int
) -> Step:
    """The steps that `make` gives for `operands`, as one. It is called again for each new size,
    with plain numbers, and gives no step where it has none for that size.
    """

def place(
    sizes: Mapping[int, int], steps: Sequence[Sequence[int]], guard: int
) -> dict[int, tuple[int, int]]:
    """An offset and a size in the arena for each slot of `sizes` that a step touches."""

class Arenas:
    """Scratch memory that plans share: one arena for each call that runs at the same time."""

    def __init__(self) -> None: ...
    @property
    def nbytes(self) -> int: ...

SANITIZED: bool  # whether this is a build with AddressSanitizer

class Plan:
    """An immutable list of steps. Many threads may run it at once, with the GIL released."""

    notes: Any  # the maker's own; the executor never reads it
    sizes: tuple[int, ...]  # those that an OpenPlan made it for
    sampled_seconds: tuple[float, ...]  # of each step, in a recent call
    arena_bytes: int
    own_bytes: int  # about what it holds alone

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[tuple[int, str, tuple[int, ...]]],
        outputs: Sequence[tuple[int, str, tuple[int, ...]]],
        constants: Mapping[int, np.ndarray[Any, Any]],
        temporaries: Mapping[int, tuple[int, int]],
        arenas: Arenas,
        guard_bytes: int = 0,
    ) -> None:
        """Inputs and outputs are (slot, dtype, shape), and contiguous as steps see them.
        Constants are contiguous arrays. A temporary is (offset, size) in the arena, in bytes.
        Each must have `guard_bytes` to itself on both sides, and a step that writes there raises.
        """
    def run(self, tensors: Sequence[Any], as_torch: bool) -> list[Any]:
        """Run on torch tensors or NumPy arrays of any strides, and return new ones."""
    def profile(self, tensors: Sequence[Any], as_torch: bool) -> tuple[list[Any], list[float]]:
        """Like `run`, with the seconds that each step took."""

class Size:
    """Value `number` of a SizeProgram. It may stand for an integer in a step or an OpenPlan."""

    number: int
    traced: int

    def __init__(self, number: int, traced: int) -> None: ...

class SizeProgram:
    """Integer arithmetic in SSA form, whose first values are the free sizes."""

    def __init__(self, inputs: int) -> None: ...
    def append(self, op: str, a: int, b: int) -> int:
        """Add a value, and give its number. "constant" is `a` itself. The others read two values:
        add sub mul floordiv mod min max less equal, and "guard", which fails unless they are equal.
        """
    def evaluate(self, sizes: Sequence[int]) -> tuple[int, ...] | None: ...

class OpenPlan:
    """What makes a Plan for any sizes that pass the guards of a SizeProgram."""

    def __init__(
        self,
        sizes: SizeProgram,
        once: Sequence[Step],
        steps: Sequence[Step],
        inputs: Sequence[tuple[int, str, tuple[int, ...]]],
        outputs: Sequence[tuple[int, str, tuple[int, ...]]],
        constants: Mapping[int, np.ndarray[Any, Any]],
        temporaries: Mapping[int, int],
        held: Mapping[int, int],
        arenas: Arenas,
        guard_bytes: int,
        openmp_threads: int,
        /,
    ) -> None:
        """`temporaries` and `held` give bytes. The steps of `once` run as a Plan is made, and
        write the slots that it holds. With `openmp_threads` above 1, our steps use OpenMP too.
        """
    def at(self, sizes: Sequence[int]) -> Plan | None: ...

class PlanCache:
    """The plans that were used last, by their inputs' dtypes and shapes and a key of integers."""

    def __init__(self, max_plans: int, max_bytes: int) -> None: ...
    def __len__(self) -> int: ...
    def add(self, plan: Plan, key: tuple[int, ...], nbytes: int, team: int | None = None) -> None:
        """`nbytes` is what the plan holds alone. The newest plan always stays."""
    def team(self) -> int:
        """The threads that a plan may use now. Plans that were added for others are not found."""
    def find(self, tensors: Sequence[Any], key: tuple[int, ...]) -> Plan | None: ...
    def run(
        self, tensors: Sequence[Any], key: tuple[int, ...] = (), as_torch: bool | None = None
    ) -> list[Any] | None:
        """Find and run. By default the results are torch's if any input is.

        None means that there is no plan, or that an input is not plain: plain is a dense CPU
        tensor or Parameter without a lazy negation, or an aligned ndarray in native byte order.
        """
    @property
    def last(self) -> Plan | None:
        """The plan that was added or found last."""

class Chain:
    """Runs segments one after another, each at the counts that those before it found."""

    def __init__(
        self, stages: Sequence[tuple[PlanCache, Callable[..., Plan | None], Sequence[int]]]
    ) -> None: ...
    def run(self, tensors: Sequence[Any]) -> list[Any] | None:
        """None where `PlanCache.run` gives that, for the first stage, or a later has no plan."""
