"""Random models with the widths, windows, strides and lengths of real ones.

Libraries pick other kernels at such sizes, and a long sum shows what a short one hides. Each model
is one layer with its post-ops, and is drawn again until it is cheap enough to run many times.
"""

import contextlib
import math
import warnings

import torch

from tests.differential.blocks import one_of, resize, then_post_ops
from tests.differential.programs import Rejected, Writer

_MOST_PRODUCTS = 200_000_000
_MOST_WEIGHTS = 2_400_000
_MOST_INPUTS = 1_100_000
_MOST_RESULTS = 200_000
_WIDTHS = (256, 1, 10, 64, 100, 384, 512, 768, 845, 1000, 1024, 2048, 3072, 4096, 11008, 30522)
_CHANNELS = (64, 1, 3, 16, 21, 32, 48, 96, 100, 128, 192, 256, 320, 512, 1024, 2048)
_SIDES = {
    1: (100, 1, 17, 250, 1000, 3000, 16000),
    2: (14, 1, 4, 7, 8, 19, 28, 33, 56, 112, 224),
    3: (8, 2, 4, 7, 14, 16, 32),
}


def write_real_program(random, layer=None):
    """A model of the layer that is so named, or of any."""
    write = LAYERS[layer or random.choice(_WEIGHTED)]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        while True:
            with contextlib.suppress(Rejected):
                write(w := Writer(random, _MOST_INPUTS))
                return w.program()


def _afford(results, depth=1, weights=0):
    if not 0 < results <= _MOST_RESULTS or results * depth > _MOST_PRODUCTS:
        raise Rejected
    if weights > _MOST_WEIGHTS:
        raise Rejected


def _free(w, size):
    """A size that is `size` in the example, and no larger in the other calls."""
    return size, max(size - w.pick(1, 3), 1), max(size // w.pick(2, 3), 1)


def _values(w, *shape, flat=0.2):
    """Errors of rounding cancel in a sum of noise, and pile up in one of like terms."""
    x = w.input(*shape)
    forms = "{x}.clamp(min=2.1); {x} * 0.01 + 0.7; {x}.relu()"
    return w.let(one_of(w, forms, x=x)) if w.chance(flat) else x


def _with_post_ops(w, expression):
    y = w.let(expression)
    with contextlib.suppress(Rejected):
        then_post_ops(w, y)


def linear(w):
    rows, depth, width = w.pick(32, 1, 2, 7, 100, 256, 1000), w.pick(*_WIDTHS), w.pick(*_WIDTHS)
    _afford(rows * width, depth, depth * width)
    x = _values(w, _free(w, rows), depth)
    _with_post_ops(w, f"{w.part(f'nn.Linear({depth}, {width}, bias={w.chance(0.7)})')}({x})")


def matmul(w):
    batch, (rows, depth, width) = w.pick(1, 2, 12), (w.pick(*_WIDTHS) for _ in range(3))
    _afford(batch * rows * width, depth)
    x = _values(w, batch, _free(w, rows), depth)
    other = f"{w.input(batch, width, depth)}.mT" if w.chance(0.5) else w.input(batch, depth, width)
    _with_post_ops(w, f"{x} @ {other} * {depth**-0.5:.3g}")


def conv(w, kind="Conv"):
    rank, batch = w.pick(2, 2, 2, 1, 3), w.pick(1, 1, 2, 4)
    channels, width = w.pick(*_CHANNELS), w.pick(*_CHANNELS)
    groups = w.pick(1, 1, 1, 1, 2, 4, 32, channels)
    width = channels * w.pick(1, 1, 2) if groups == channels > 1 else width
    window = w.pick(3, 3, 1, 2, 4, 4, 5, 7, 8, 11, 16, 31, *[64, 400] * (rank == 1))
    stride = w.pick(1, 2, 2, 3, 4, window, max(window // 2, 1))
    dilation, padding = w.pick(1, 1, 1, 1, 2, 6), w.pick(0, 1, window // 2)
    sides = [w.pick(*_SIDES[rank])] * rank
    sides[0] = w.pick(sides[0], w.pick(*_SIDES[rank]))
    span = dilation * (window - 1) + 1 - 2 * padding
    options = f"{window}, {stride}, {padding}, dilation={dilation}, groups={groups}"
    weights = channels * width * window**rank // groups
    if kind == "Conv":
        places = batch * math.prod(max((side - span) // stride + 1, 0) for side in sides)
    else:
        places = batch * math.prod(max((side - 1) * stride + span, 0) for side in sides)
        options += f", output_padding={w.pick(0, 0, stride - 1)}"
    _afford(places * width, weights / width / (1 if kind == "Conv" else stride**rank), weights)
    x = _values(w, _free(w, batch), channels, _free(w, sides[0]), *sides[1:])
    y = f"{w.part(f'nn.{kind}{rank}d({channels}, {width}, {options}, bias={w.chance(0.6)})')}({x})"
    _with_post_ops(w, f"{w.part(f'nn.BatchNorm{rank}d({width})')}({y})" if w.chance(0.3) else y)


def conv_transpose(w):
    conv(w, "ConvTranspose")


def pool(w):
    rank, channels = w.pick(2, 2, 1, 3), w.pick(1, 1, 3, 3, 16, 64, 512, 2048)
    side = w.pick(*{1: (500, 16000, 300_000), 2: (7, 56, 224, 600, 1000), 3: (8, 32, 64)}[rank])
    window = w.pick(2, 3, 7, 13, 32, side // 2, side)
    stride = w.pick(window, window, 1, 2, max(window // 2, 1))
    if w.chance(0.5):
        form = f"adaptive_{w.pick('avg', 'avg', 'max')}_pool{rank}d({{}}, {w.pick(1, 1, 2, 7)})"
    else:
        _afford(channels * max(side // stride, 1) ** rank, 20 * window**rank)
        options = f"{window}, {stride}, {w.pick(0, window // 2)}, ceil_mode={w.chance(0.2)}"
        form = f"{w.pick('avg', 'avg', 'max')}_pool{rank}d({{}}, {options})"
    sides = [(side, side + 1, side + 2), *[side] * (rank - 1)]
    w.let("F." + form.format(_values(w, 1, channels, *sides, flat=0.7)))


def reduction(w):
    length, others = w.pick(4096, 768, 30522, 100_000, 1_000_000), w.pick(1, 3, 16, 200)
    axis = w.pick(1, 0)
    shape = [others, _free(w, length)] if axis else [_free(w, length), others]
    forms = "{x}.sum({a}); {x}.mean({a}); {x}.sum(); {x}.norm(2, {a}); {x}.var({a}); {x}.amax({a})"
    if w.chance(0.5):
        _afford(length * others)
        forms = """{x}.softmax({a}); {x}.log_softmax({a}); {x}.logsumexp({a}); {x}.cumsum({a})
F.normalize({x}, dim={a})"""
    w.let(one_of(w, forms, x=_values(w, *shape, flat=0.6), a=axis))


def norm(w):
    rows, width = w.pick(32, 1, 4, 128), w.pick(768, 384, 4096, 11008, 50176)
    _afford(rows * width)
    groups = f"GroupNorm({w.pick(1, rows)}, {rows})"
    layer = w.part("nn." + w.pick(f"LayerNorm({width})", f"RMSNorm({width})", groups))
    w.let(f"{layer}({_values(w, 1, rows, width, flat=0.4)})")


def bags(w):
    batch, length, width = w.pick(4, 1, 64), w.pick(100, 1000, 20_000), w.pick(16, 64, 128)
    rows, mode = w.pick(10_000, 3), w.pick("sum", "mean", "max")
    _afford(batch * width, 100 * length)
    ids = w.input(_free(w, batch), _free(w, length), dtype="int64", rows=rows)
    w.let(f"{w.part(f'nn.EmbeddingBag({rows}, {width}, mode={mode!r})')}({ids})")


def attention(w):
    heads, depth = w.pick(1, 2, 8, 12), w.pick(64, 32, 80, 128)
    keys = w.pick(512, 77, 197, 384, 1024, 1500, 4096)
    queries = w.pick(keys, keys, 1, 16, 100)
    _afford(heads * queries * keys // 5)
    _afford(heads * queries * depth, 2 * keys)
    keys, queries = _free(w, keys), _free(w, queries)
    q, k = w.input(1, heads, queries, depth), w.input(1, heads, keys, depth)
    v = _values(w, 1, heads, keys, depth)
    mask = w.input(1, 1, 1, keys, dtype="bool")
    forms = """F.scaled_dot_product_attention({q}, {k}, {v})
F.scaled_dot_product_attention({q}, {k}, {v}, {mask})
F.scaled_dot_product_attention({q}, {k}, {v}, is_causal=True)
({q} @ {k}.mT / 8).masked_fill(~{mask}, -1e4).softmax(-1) @ {v}"""
    w.let(one_of(w, forms, q=q, k=k, v=v, mask=mask))


def resizing(w):
    channels, side = w.pick(3, 1, 21, 256), w.pick(14, 37, 64, 224)
    _afford(4 * channels * side**2)
    resize(w, w.input(1, channels, _free(w, side), side))


_WEIGHTS = {linear: 4, matmul: 1, conv: 5, conv_transpose: 4, pool: 3, reduction: 2, attention: 2}
_WEIGHTS |= {norm: 1, bags: 1, resizing: 1}
LAYERS = {write.__name__: write for write in _WEIGHTS}
_WEIGHTED = [write.__name__ for write, weight in _WEIGHTS.items() for _ in range(weight)]
