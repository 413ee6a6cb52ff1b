"""What random models are made of: single ops, and the idioms that the patterns look for.

An idiom comes in many spellings, some of which are near misses that must not fuse as it does.
"""

import contextlib
import functools
import warnings

import torch

from tests.differential.programs import Rejected, Writer

BLOCKS = {}
_WEIGHTED = []


def block(weight):
    def register(function):
        BLOCKS[function.__name__] = function
        _WEIGHTED.extend([function] * weight)
        return function

    return register


def write_program(random, first=None):
    """A model of a few blocks, which starts with the one that is named `first`."""
    w = Writer(random)
    blocks = [BLOCKS[first]] if first else []
    blocks += [w.pick(*_WEIGHTED) for _ in range(w.pick(1, 2, 2, 3, 3, 4, 6) - len(blocks))]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for write in blocks:
            with contextlib.suppress(Rejected):
                write(w)
        return w.program()


def _rows(w):
    return w.tensor(lambda x: x.has_fixed(-1))


def _image(w, rank):
    sides = [w.pick(w.side, w.side, 6, 1, 11) for _ in range(rank)]
    channels = w.pick(4, 3, 1, 8, 6, 16, 17, 32)
    return w.tensor(lambda x: x.rank == rank + 2 and x.has_fixed(1), w.batch, channels, *sides)


def _number(w):
    return w.pick(2, 0.5, -1.5, 1, 0, -1, 0.875, 3.0)


def then_post_ops(w, x):
    for _ in range(w.pick(0, 1, 1, 2, 3)):
        x = w.pick(activation, arithmetic, arithmetic, residual, relu, unary)(w, x)
    return x


# Elementwise ops

_ACTIVATIONS = """{x}.relu(); {x}.sigmoid(); {x}.tanh(); F.silu({x}); F.mish({x}); F.gelu({x})
F.gelu({x}, approximate='tanh'); F.hardswish({x}); F.hardsigmoid({x}); F.relu6({x}); F.selu({x})
F.leaky_relu({x}, {n}); F.elu({x}, {n}); F.celu({x}, 1.5); F.softplus({x}); F.softplus({x}, 2, 1)
F.hardtanh({x}, -0.5, 2); {x}.clamp(min={n}); {x}.clamp(max={n}); {x}.clamp({n}, 0.75)
{x} * {x}.sigmoid(); {x} * (1.702 * {x}).sigmoid(); {x} * 0.5 * (1 + ({x} / 2 ** 0.5).erf())
0.5 * {x} * (1 + (0.7978845608028654 * ({x} + 0.044715 * {x} ** 3)).tanh())
{x} * 0.5 * (1 + ({x} / 1.5).erf()); F.logsigmoid({x}); F.softsign({x})
F.threshold({x}, 0.1, {n})"""
_UNARY = """-{x}; {x}.abs(); {x}.square(); {x}.sqrt(); {x}.abs().sqrt(); {x}.rsqrt(); {x}.exp()
{x}.reciprocal(); {x}.log(); {x}.abs().log1p(); {x}.sin(); {x}.cos(); {x}.erf(); {x}.floor()
{x}.ceil(); ({x} * 2).round(); {x} ** {n}; {x} ** -0.5; 2 ** {x}; {x}.nan_to_num()
{x}.isnan() * 1.0
{x}.clone(); F.dropout({x}, 0.5, False); {x}.double().float(); {x}.half().float(); {x}.sign()
{x}.bfloat16().float(); {x} * {x}.shape[0]; {x} % 0.75; {x} // 0.75"""
_ARITHMETIC = """{a} + {b}; {a} * {b}; {a} - {b}; {a} / {b}; {a} + {b}; {a} * {b}; {a} - {b}"""
_OF_TENSORS = """torch.add({a}, {b}, alpha={n}); torch.sub({a}, {b}, alpha={n})
torch.rsub({a}, {b}, alpha={n}); torch.maximum({a}, {b}); torch.minimum({a}, {b})
torch.where({a} > 0, {a}, {b}); torch.where({a} <= {b}, {n}, {b}); {a}.masked_fill({b} < 0, {n})
torch.addcmul({a}, {a}, {b}, value={n}); torch.lerp({a}, {b}, 0.25); {a} * ({b} >= 0)
(({a} > 0) & ~({b} > 0.5) | ({a}.floor() == {b}.floor())).float()
(({a} < 0) ^ ({b} != 0)) + {a}
torch.div({a}, {b}, rounding_mode='trunc'); {a}.abs() ** {b}"""


def one_of(w, table, **names):
    return w.pick(*table.replace("\n", "; ").split("; ")).format(n=_number(w), **names)


@block(3)
def activation(w, x=None):
    return w.let(one_of(w, _ACTIVATIONS, x=x or w.tensor()))


def relu(w, x):
    return w.let(f"{x}.relu()")


@block(3)
def unary(w, x=None):
    return w.let(one_of(w, _UNARY, x=x or w.tensor()))


@block(5)
def arithmetic(w, x=None):
    x = x or w.tensor()
    other, table = (_number(w), _ARITHMETIC) if w.chance(0.25) else (w.like(x), _OF_TENSORS)
    a, b = w.shuffled([x, other])
    return w.let(one_of(w, w.pick(_ARITHMETIC, table), a=a, b=b))


@block(2)
def residual(w, x=None):
    x = x or w.tensor()
    earlier = [y for y in w.values if y.shape == x.shape and y is not x and y.dtype == x.dtype]
    other = w.pick(*earlier) if earlier else w.let(f"{w.input(*x.shape)}.sin()")
    return w.let(w.either(x, "+", other))


@block(1)
def integers(w):
    x = w.tensor()
    dtype = w.pick("int64", "int32", "int16", "int8", "uint8")
    n = w.let(f"({x}.nan_to_num().clamp(-9, 9) * 3).long().to(torch.{dtype})")
    forms = """{x} + 3; {x} * {x} * 5; {x} // 4; {x} % -3; {x}.abs(); -{x}; {x}.clamp(1, 5); {x} / 2
{x}.sum(-1); {x}.cumsum(0); {x} & 5; ~{x}; {x} > 2.5; {x} * 0.5; {x}.amax(0); {x}.bool().any(-1)"""
    w.let(f"({one_of(w, forms, x=n)}).float()")


@block(1)
def other_floats(w):
    x, dtype = _rows(w), w.pick("float64", "bfloat16", "float16")
    layer = w.part(f"nn.Linear({x.size(-1)}, {w.width()}, dtype=torch.{dtype})")
    y = w.let(w.pick(f"{layer}({x}.to(torch.{dtype}))", f"{x}.to(torch.{dtype}) * 3"))
    w.let(f"({w.pick(y, f'{y}.relu()', f'{y}.softmax(-1)', f'{y}.sum(0)')}).float()")


# Views, and changes through them

_VIEWS = """{x}.transpose({a}, {b}); {x}.flatten(); {x}.flatten(1); {x}.flatten(0, 1)
{x}.unsqueeze({a}); {x}.select({a}, 0); {x}.select({a}, -1); {x}[..., 1:]; {x}[..., ::2]; {x}[:2]
{x}[:, :3]; {x}[:, -2:]; {x}[1::3]; {x}[..., :-1]; {x}[..., 2:2]; {x}.movedim({a}, {b})
{x}.chunk(2, -1)[-1]; {x}.unflatten(-1, (2, -1)); {x}.transpose({a}, {b}).flatten(-2)
{x}.transpose({a}, {b}).contiguous(); {x}.narrow({a}, 0, 1); {x}.split(3, -1)[0]; {x}[:, None]"""
_MOVES = """{x}.flip({a}); {x}.roll(1, {a}); {x}.repeat_interleave(2, {a}); {x}.tril()
{x}.unsqueeze(1).expand(-1, 3, *{x}.shape[1:]); {x}[..., :1].expand_as({x}); {x}[..., [0, -1, 0]]
F.pad({x}, (1, 2), value={n}); F.pad({x}, (-1, 1, 2, 0)); F.pad({x}, (1, 1), mode='reflect')
{x}.index_select({a}, torch.tensor([0, 0])); {x}.gather({a}, ({x} > 0).long()); {x}.tile(2)
{x} + torch.arange({x}.shape[-1]); torch.ones_like({x}) * {n}; F.glu({x}, -1)"""


@block(5)
def view(w, x=None):
    x = x or w.tensor()
    return w.let(one_of(w, _VIEWS, x=x, a=w.axis(x), b=w.axis(x)))


@block(2)
def move(w):
    x = w.tensor()
    w.let(one_of(w, _MOVES, x=x, a=w.axis(x)))


@block(2)
def in_place(w):
    if any(".unfold(" in line for line in w.lines):
        raise Rejected  # torch leaves a change through overlapping windows undefined
    x = w.tensor()
    x = activation(w, x) if w.chance(0.6) else x
    target = view(w, x) if w.chance(0.4) else x
    forms = """{x}.relu_(); {x}.add_({y}, alpha={n}); {x}.mul_({n}); {x}.clamp_(-1, 1)
{x}.copy_({y})
{x}[..., 0] = {n}; {x}.masked_fill_({y} > 0, {n}); {x}.sigmoid_(); {x}.sub_({y}); {x}[:1].zero_()"""
    other = w.let(f"{w.like(target)} * 2")  # torch leaves an overlap with the target undefined
    w.do(one_of(w, forms, x=target, y=other))
    w.let(f"{x} + 1")


@block(4)
def concat(w):
    x = w.tensor()
    axis = w.axis(x)

    def others(shape):
        return [size for index, size in enumerate(shape) if index != axis % x.rank]

    fitting = [y for y in w.values if y.rank == x.rank and others(y.shape) == others(x.shape)]
    parts = [x, *(w.pick(*fitting) for _ in range(w.pick(1, 2, 0)))]
    parts = [w.pick(activation, unary)(w, y) if w.chance(0.4) else y for y in w.shuffled(parts)]
    joined = w.let(f"torch.{w.pick('cat', 'cat', 'stack')}([{', '.join(map(str, parts))}], {axis})")
    if w.chance(0.3):
        w.let(f"torch.cat([{w.pick(x, joined)}, {joined}], {w.pick(axis, w.axis(x))})")


@block(3)
def reduction(w):
    x = w.tensor()
    forms = """{x}.sum({a}, {k}); {x}.mean({a}, {k}); {x}.amax({a}, {k}); {x}.amin({a}, {k})
{x}.sum()
{x}.mean((0, -1), {k}); {x}.norm(2, {a}, {k}); {x}.norm(1, {a}, {k}); {x}.var({a}, keepdim={k})
{x}.std({a}, correction=0); {x}.max({a}, {k}).values; {x}.logsumexp({a}, {k}); {x}.softmax({a})
{x}.softmax({a}); {x}.log_softmax({a}); {x}.cumsum({a}); {x}.sort({a}).values
{x} - {x}.mean({a}, True)"""
    w.let(one_of(w, forms, x=x, a=w.axis(x), k=w.pick(False, True)))


@block(2)
def only_in_torch(w):
    x = w.tensor()
    forms = """{x}.atan(); {x}.cummax({a}).values; {x}.cumprod({a}); {x}.sinh()
{x}.topk(1, {a}).values
{x}.argmax({a}) + 0.5; {x}.prod({a}); {x}.diagonal(0, 0, -1); {x}.unfold(-1, 2, 1)"""
    w.let(one_of(w, forms, x=x, a=w.axis(x)))


# Layers


@block(8)
def fully_connected(w, x=None):
    x = x or _rows(w)
    depth = x.size(-1)
    width = w.pick(w.width(), depth)
    form = w.pick(*["module"] * 3, "matmul", "addmm", "einsum", "computed", "column")
    if form == "addmm" and x.rank == 2:
        bias = w.constant(*w.pick([width], [1, width], [1]))
        factors = f"beta={_number(w)}, alpha={_number(w)}"
        y = w.let(f"torch.addmm({bias}, {x}, {w.constant(depth, width)}, {factors})")
    elif form == "matmul":
        y = w.let(f"{x} @ {w.constant(*w.pick([depth, width], [depth]))}")
    elif form == "column":
        y = w.let(f"{w.constant(width, depth)} @ {x}[..., None]")
    elif form == "einsum":
        y = w.let(f"torch.einsum('...i,oi->...o', {x}, {w.constant(width, depth)})")
    elif form == "computed":
        y = w.let(f"F.linear({x}, {w.input(width, depth)}, {w.pick(None, w.constant(width))})")
    else:
        y = w.let(f"{w.part(f'nn.Linear({depth}, {width}, bias={not w.chance(0.25)})')}({x})")
    return then_post_ops(w, _batch_norm(w, y) if w.chance(0.15) else y)


@block(2)
def branches(w):
    """Layers of one input, read through views or joined again."""
    x = _rows(w)
    results = [fully_connected(w, x) for _ in range(w.pick(2, 3))]
    if w.chance(0.5):
        w.let(f"torch.cat([{', '.join(map(str, results))}], -1)")
    else:
        for y in results:
            view(w, y)


def _batch_norm(w, x):
    rank = max(x.rank - 2, 1)
    return w.let(
        f"{w.part(f'nn.BatchNorm{min(rank, 3)}d({x.size(1)}, affine={w.chance(0.7)})')}({x})"
    )


@block(1)
def batch_norm(w):
    then_post_ops(w, _batch_norm(w, w.tensor(lambda x: x.has_fixed(1), w.batch, w.width())))


@block(6)
def conv(w):
    rank = w.pick(2, 2, 2, 1, 1, 3)
    x = _image(w, rank)
    channels = x.size(1)
    if w.chance(0.2):
        amounts = [w.pick(1, 0, 2, -1) for _ in range(2 * rank)]
        x = w.let(f"F.pad({x}, {amounts}, value={w.pick(0, 0, 0, 1)})")

    def each(*options):
        return w.pick(options[0], w.pick(*options), tuple(w.pick(*options) for _ in range(rank)))

    groups = w.pick(1, 1, 1, channels, 2 - channels % 2)
    width = w.pick(
        channels, groups * w.pick(1, 2, 5), groups * w.pick(8, 32) if groups < 3 else groups
    )
    stride, kind = each(1, 2, 3), w.pick("Conv", "Conv", "Conv", "ConvTranspose")
    options = f"stride={stride}, padding={each(1, 0, 2)}, dilation={each(1, 1, 2)}"
    if kind == "ConvTranspose":
        options += f", output_padding={int(stride in (2, 3) and w.chance(0.5))}"
    elif w.chance(0.4):
        options = f"padding='same', padding_mode='{w.pick('zeros', 'zeros', 'zeros', 'replicate')}'"
    options += f", groups={groups}, bias={w.chance(0.6)}"
    layer = w.part(f"nn.{kind}{rank}d({channels}, {width}, {w.pick(each(3, 1, 2), 1)}, {options})")
    y = w.let(f"{layer}({x})")
    if w.chance(0.15):  # tied weights, as an autoencoder's are
        other = "conv_transpose" if kind == "Conv" else "conv"
        y = w.let(f"F.{other}{rank}d({y}, {layer}.weight, None, {stride}, groups={groups})")
    then_post_ops(w, _batch_norm(w, y) if w.chance(0.35) else y)


@block(2)
def pool(w):
    rank = w.pick(2, 1, 2, 3)
    x = _image(w, rank)
    window = f"{w.pick(2, 3)}, {w.pick(2, 1, 3)}, {w.pick(0, 1)}, ceil_mode={w.chance(0.3)}"
    forms = """F.max_pool{r}d({x}, {window}); F.max_pool{r}d({x}, {window}, dilation=2)
F.avg_pool{r}d({x}, {window}); F.avg_pool{r}d({x}, {window}, count_include_pad=False)
F.adaptive_avg_pool{r}d({x}, {size}); F.adaptive_max_pool{r}d({x}, {size})"""
    w.let(one_of(w, forms, x=x, r=rank, window=window, size=w.pick(1, 2, 3)))


@block(1)
def resize(w, x=None):
    """Under a factor of 1.1, a short side keeps its size."""
    x = x or _image(w, w.pick(2, 2, 1, 3))
    smooth = {3: ["linear"], 4: ["bilinear", "bicubic", "bicubic"], 5: ["trilinear"]}[x.rank]
    mode = w.pick("nearest", "nearest-exact", *smooth * 2)
    factors = tuple(w.pick(2.0, 1.0, 1.1, 0.5, 1.7) for _ in x.shape[2:])
    sizes = tuple(w.pick(12, 1, 6, 11, size[0]) for size in x.shape[2:])
    target = w.pick(f"scale_factor={factors[0]}", f"scale_factor={factors}", f"size={sizes}")
    corners = w.pick(False, False, True) if mode in smooth else None
    w.let(f"F.interpolate({x}, {target}, mode='{mode}', align_corners={corners})")


@block(2)
def between_convs(w):
    """Pools and sums that int8 can run on bytes."""
    x = _image(w, 2)
    width = w.pick(8, 3, 16)

    def layer(x):
        y = f"{w.part(f'nn.Conv2d({x.size(1)}, {width}, 3, padding=1)')}({x})"
        return w.let(y + w.pick(".relu()", ""))

    form = w.pick(
        "avg_pool2d({}, 3, 1, 1)",
        "avg_pool2d({}, 3, 1, 1, count_include_pad=False)",
        "avg_pool2d({}, 2, ceil_mode=True)",
        "adaptive_avg_pool2d({}, (3, 1))",
        "max_pool2d({}, 3, 1, 1)",
    )
    y = layer(x)
    result = w.let(f"F.{form.format(y)}")
    if w.chance(0.6):
        # A pool takes in the step from bytes only where no sum reads its input too.
        is_shared = result.shape == y.shape and w.chance(0.4)
        other = y if is_shared else w.let(f"F.{form.format(layer(x))}")
        result = w.let(w.either(result, "+", other))
    layer(result)


@block(2)
def matmul(w):
    x = w.tensor(lambda x: x.rank > 1)
    batch = [w.pick(size, size, 1) for size in x.shape[:-2]][w.pick(0, 0, 1) :]
    other = f"{x}.mT" if w.chance(0.3) else w.input(*batch, x.shape[-1], w.width())
    then_post_ops(w, w.let(f"{x} @ {other}"))


@block(4)
def attention(w):
    heads, depth = w.pick(2, 1, 3), w.pick(4, 2, 5, 16, 1)
    x = w.tensor(lambda x: x.rank == 3 and x.has_fixed(-1), w.batch, w.length, heads * depth)
    batch, length, width = x.shape
    if w.chance(0.4):
        split = f"unflatten(-1, ({heads}, {depth})).transpose(1, 2)"
        layers = [w.part(f"nn.Linear({width[0]}, {heads * depth})") for _ in range(3)]
        q, k, v = (w.let(f"{layer}({x}).{split}") for layer in layers)
    else:
        keys, lead = w.pick(length, depth, 9), w.pick([batch, heads], [batch])
        shared = [*lead[:-1], 1] if w.chance(0.15) else lead
        q, k = w.input(*lead, length, depth), w.input(*shared, keys, depth)
        v = w.pick(k, None, None) or w.input(*shared, keys, w.pick(depth, 3))
    whole = [*q.shape[:-1], k.shape[-2]]

    def mask(dtype):
        shape = w.pick([batch, *[1] * (q.rank - 2), whole[-1]], whole[-2:], whole)
        if dtype == "bool":
            kept = w.input(*shape, dtype="bool")
            return w.pick(kept, f"(~{kept}).expand({q}.shape[:-1] + (-1,))")
        if w.chance(0.5):
            return w.input(*shape)
        low = w.pick("-1e4", "torch.finfo(torch.float32).min")
        return f"((1 - {w.input(*shape, dtype='bool')}.float()) * {low})"

    if w.chance(0.35):
        masks = w.pick("None", "is_causal=True", "bool", "float32")
        masks = mask(masks) if masks in ("bool", "float32") else masks
        # Torch's fast kernel scales its causal mask too, and so gives NaN for a negative scale.
        scale = w.pick(None, 0.3, 2.0 if masks == "is_causal=True" else -1.0)
        y = w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {masks}, scale={scale})")
    else:
        scores = w.let(w.pick(f"{q} @ {k}.mT", f"({q} * 0.5) @ {k}.mT", f"{q} @ ({k}.mT / 3)"))
        for _ in range(w.pick(1, 0, 2, 3)):
            fill = w.pick("-inf", -1e4, 0.0)
            step = w.pick(
                lambda s: f"{s} {w.pick('/', '*')} {w.pick(2, 0.3, -2)}",
                lambda s: w.either(s, w.pick("+", "+", "-"), mask("float32")),
                lambda s, fill=fill: f"{s}.masked_fill({mask('bool')}, {fill})",
                lambda s, fill=fill: f"torch.where({mask('bool')}, {s}, {fill})",
            )
            scores = w.let(step(scores))
        weights = w.let(f"{scores}.softmax({w.pick(-1, -1, -1, -1, -2)})")
        y = w.let(f"{weights} @ {v}")
    if y.rank == 4 and w.chance(0.5):
        w.let(f"{y}.transpose(1, 2).flatten(2)")


@block(3)
def padded_texts(w):
    """Layers over texts with a mask, and then a reader that may or may not need the padding."""
    heads, depth = w.pick(2, 1, 3), w.pick(4, 2, 5)
    width, kept = heads * depth, w.input(w.batch, w.length, dtype="bool")
    private = functools.partial(w.let, is_shared=w.chance(0.1))
    at = f"torch.arange({kept}.shape[1])"
    mask = w.pick(kept, f"({at} < {kept}.sum(1, True))", f"({at} >= (~{kept}).sum(1, True))")
    mask, x = w.let(f"{mask} | False"), w.input(w.batch, w.length, width)

    def layer(x):
        return private(f"{w.part(f'nn.Linear({width}, {width})')}({x})")

    for _ in range(w.pick(1, 2, 0)):
        split = f"unflatten(-1, ({heads}, {depth})).transpose(1, 2)"
        q, k, v = (private(f"{layer(x)}.{split}") for _ in range(3))
        if w.chance(0.25):
            q = private(
                f"{q} * ({w.pick(at, f'{mask}.cumsum(1)[:, None]')}[..., None] * 0.3).cos()"
            )
        band = w.pick("True", f"({at}[:, None] >= {at})", f"(({at}[:, None] - {at}).abs() < 2)")
        seen = f"({mask}[:, None, None] & {band})"
        low = w.pick("torch.finfo(torch.float32).min", -1e9, -3.0)
        y = w.pick(
            f"F.scaled_dot_product_attention({q}, {k}, {v}, {seen})",
            f"({q} @ {k}.mT / 2 + torch.where({seen}, 0.0, {low})).softmax(-1) @ {v}",
            f"({q} @ {k}.mT).masked_fill(~{seen}, {low}).softmax(-1) @ {v}",
        )
        x = private(f"{x} + {layer(private(f'({y}).transpose(1, 2).flatten(2)'))}")
        mixing = w.pick("tanh()", "softmax(-1)", "tanh()", "roll(1, -1)", "cumsum(1)", "flip(1)")
        x = private(f"{x}.{mixing}")
    x, last = layer(x), f"{mask}.sum(1) - 1"
    for _ in range(w.pick(1, 1, 2)):
        w.let(
            w.pick(
                f"({x} * {mask}[..., None]).sum(1)",
                f"{x}[:, {w.pick(0, -1, ':2', '1::9')}]",
                f"{x}[torch.arange({x}.shape[0]), {last}]",
                f"{x}.gather(1, ({last}).clamp(min=0)[:, None, None].expand(-1, 1, {width}))",
                f"{x}.masked_fill({w.pick('~', '')}{mask}[..., None], -2).amax(1)",
                f"{x}[{w.pick(0, -1)}]",
                f"{x}.mean(1)",
            )
        )


_BANDS = """{j} <= {i}; {j} <= {i} + ({k}.shape[2] - {q}.shape[2]); ({i} - {j}).abs() <= 2
({j} <= {i}) & ({j} > {i} - 3); ~({j} > {i} + 1); ({i} - {j}) % 2 == 0; {j} < {i}; {i} + {j} < 9
{i} // 4 == {j} // 4; ({j} == {i}) | ({j} == 0); {j} >= {i} * 2; {j} + 0 * {i} < 3"""


@block(3)
def masked_attention(w):
    """Causal, windowed and padded, at lengths that have several strips of queries."""
    heads, depth, lengths = w.pick(1, 2), w.pick(4, 16), w.pick(w.length, (50, 9, 101))
    q = w.input(w.batch, heads * w.pick(1, 2), w.pick(lengths, lengths, 1), depth)
    k, v = (w.input(w.batch, heads, lengths, depth) for _ in range(2))
    if q.shape[1] != k.shape[1]:
        k, v = (w.let(f"{x}.repeat_interleave(2, 1)") for x in (k, v))
    i, j = f"torch.arange({q}.shape[2])[:, None]", f"torch.arange({k}.shape[2])"
    ends = w.input(w.batch, 1, 1, 1)
    padding = f"({j} {w.pick('<', '>')} ({ends} + 1) * {k}.shape[2] / 2)"
    band = f"({one_of(w, _BANDS, i=i, j=j, q=q, k=k)})"
    keep = w.pick(band, padding, w.either(band, "&", padding), f"({band} | {padding})")
    keep = w.let(keep, is_shared=False)
    hidden = w.pick("-inf", "torch.finfo(torch.float32).min", -1e9, -30.0)
    added = f"torch.where({keep}, 0, {hidden})"
    if w.chance(0.4):
        mask = w.pick(f"torch.atleast_2d({keep})", f"torch.atleast_2d({added})")
        w.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask})")
        return
    scores = w.pick(f"{q} @ {k}.mT / 3", f"({q} @ {k}.mT / 9).tanh() * 5")
    scores = w.pick(f"({scores}).masked_fill(~{keep}, {hidden})", f"({scores} + {added})")
    w.let(f"{scores}.softmax(-1) @ {v}")


# Norms


@block(3)
def norm(w, x=None):
    x = x or _rows(w)
    x = residual(w, x) if w.chance(0.5) else x
    shape = [x.size(-2), x.size(-1)] if x.has_fixed(-2) and w.chance(0.2) else x.size(-1)
    kind = w.pick("LayerNorm", "RMSNorm")
    w.let(f"{w.part(f'nn.{kind}({shape}, 1e-3, {w.chance(0.7)})')}({x})")


@block(1)
def group_norm(w):
    x = _image(w, w.pick(2, 1))
    groups = w.pick(1, x.size(1), 2)
    then_post_ops(w, w.let(f"{w.part(f'nn.GroupNorm({groups}, {x.size(1)})')}({x})"))


@block(3)
def written_out_norm(w):
    x = _rows(w)
    axis = w.axis(x) if w.chance(0.15) else -1
    if w.chance(0.2):  # Dice
        y = w.let(f"{x} - {x}.mean({axis}).unsqueeze({axis})")
        gate = w.let(f"({y} / ({y} ** 2 + 0.001).sum({axis}).unsqueeze({axis}).sqrt()).sigmoid()")
        w.let(f"{gate} * {x} + (1 - {gate}) * {w.constant(1)} * {x}")
        return
    y = w.let(f"{x} - {x}.mean({axis}, True)") if w.chance(0.5) else x
    squares = w.pick(f"{y}.pow(2)", f"({y} * {y})")
    spread = f"{squares}.mean({axis}, True)"
    spread = (
        f"{x}.var({axis}, correction={w.pick(0, 1)}, keepdim=True)" if w.chance(0.2) else spread
    )
    spread = w.let(w.either(spread, "+", w.pick(1e-5, 0.1)))
    y = w.let(w.pick(f"{y} / {spread}.sqrt()", w.either(y, "*", f"{spread}.rsqrt()")))
    for operator in w.pick("", "*", "*+", "+", "+*"):
        y = w.let(w.either(y, operator, w.constant(x.size(-1))))


@block(1)
def normalize(w):
    x = w.tensor()
    forms = """F.normalize({x}, dim={a}); {x} / {x}.norm(2, {a}, True); F.normalize({x}, 1, {a})
{x} / {x}.norm(2, {a}); {x} / {x}.norm(2, {a}, True).clamp(0.5, 2)
F.cosine_similarity({x}, {x} + 1, {a})"""
    w.let(one_of(w, forms, x=x, a=w.axis(x)))


# Recommenders


def _table(w, rows, width):
    return w.part(f"nn.Embedding({rows}, {width}{w.pick('', '', ', padding_idx=0')})")


@block(4)
def columns(w):
    """Ids and dense columns in one input, as Wide & Deep has them."""
    count, rows, dtype = w.pick(2, 1, 3, 4), w.pick(5, 1, 11), w.pick("float32", "int64", "int32")
    x = w.input(w.batch, count + 2, dtype=dtype, rows=rows)
    width, join = w.width(), w.pick("cat", "cat", "cat", "stack", "sum", "offsets")
    if join == "offsets":
        ids = f"{x}[:, :{count}].long() + {w.part(f'torch.arange({count}) * {rows}')}"
        y = w.let(f"{_table(w, rows * count, width)}({ids})")
        y = w.let(f"{y}.{w.pick('flatten(1)', 'sum(1)', 'mean(1)', 'sum((1, 2))')}")
    else:
        pieces = []
        for _ in range(count):
            column = w.pick(*range(count))
            cut = w.pick(f"{x}[:, {column}]", f"{x}.split(1, 1)[{column}].squeeze(1)")
            table = _table(
                w, rows + w.pick(0, 3), w.pick(width, w.width()) if join == "cat" else width
            )
            pieces.append(w.let(f"{table}({cut}.long())").name)
        if join == "cat" and w.chance(0.6):
            pieces.append(w.pick(f"{x}[:, {count}:].float()", str(w.input(w.batch, w.pick(3, 1)))))
        listed = ", ".join(w.shuffled(pieces))
        y = w.let(f"sum([{listed}])" if join == "sum" else f"torch.{join}([{listed}], 1)")
    if w.chance(0.6):
        fully_connected(w, y)


@block(2)
def embeddings(w):
    width, rows = w.width(), w.pick(7, 2, 30)
    ids = w.input(w.batch, w.length, dtype="int64", rows=rows)
    terms = [f"{_table(w, rows, width)}({ids})" for _ in range(w.pick(1, 2))]
    if w.chance(0.5):
        terms.append(f"{_table(w, 20, width)}(torch.arange({ids}.shape[1]))")
    y = w.let(" + ".join(w.shuffled(terms)))
    if w.chance(0.7):
        norm(w, y)


@block(2)
def bags(w):
    width, rows, mode = w.width() or 1, w.pick(7, 2, 30), w.pick("sum", "mean", "max")
    ids = w.input(w.batch, w.length, dtype=w.pick("int64", "int32"), rows=rows)
    table = w.part(
        f"nn.EmbeddingBag({rows}, {width}, mode='{mode}', padding_idx={w.pick(None, 0)})"
    )
    scales = w.input(*ids.shape) if mode == "sum" and w.chance(0.5) else None
    if w.chance(0.3):
        offsets = f"torch.arange({ids}.shape[0], dtype={ids}.dtype) * {w.pick(1, 0)}"
        w.let(f"{table}({ids}.flatten(), {offsets}, {scales and f'{scales}.flatten()'})")
    else:
        w.let(f"{table}({ids}, per_sample_weights={scales})")


@block(3)
def pooling(w):
    if w.chance(0.5):
        ids = w.input(w.batch, w.length, dtype="int64", rows=6)
        x, mask = w.let(f"{_table(w, 6, w.width())}({ids})"), f"({ids} > 0)"
    else:
        x = w.tensor(lambda x: x.rank > 2, w.batch, w.length, w.width())
        mask = w.input(*x.shape[:-1], dtype=w.pick("bool", "float32"))
    weights = w.let(f"{mask}.unsqueeze(-1){w.pick('', f'.expand_as({x})')}.float()")
    total = w.let(f"{w.either(x, '*', weights)}.sum({w.pick(-2, -2, -2, 0)}, {w.chance(0.2)})")
    if w.chance(0.5):
        w.let(f"{total} / {weights}.sum(-2).clamp(min=1e-9)")


def _user_or_item(w, item, *shape, **kind):
    """Rows for each candidate: its own, or those of a shared input, or one that is expanded."""
    source = w.pick("shared", "own", "expanded")
    if source == "expanded":
        row = w.input(1, *shape, **kind)
        return w.let(f"{row}.expand({item}.shape[0], *{row}.shape[1:])", is_shared=False)
    return w.input(w.batch, *shape, is_one_row=source == "shared", **kind)


@block(3)
def candidates(w):
    """One user beside many items, with their columns in any order."""
    width, axis = w.width(), w.pick(None, 1)
    item = w.input(w.batch, width, is_one_row=False)
    pieces = [item]
    for _ in range(w.pick(1, 2, 4)):
        own = width if axis else w.width()
        if w.chance(0.5):
            ids = _user_or_item(w, item, dtype="int64", rows=7)
            pieces.append(w.let(f"{_table(w, 7, own)}({ids})"))
        else:
            piece = _user_or_item(w, item, own)
            pieces.append(w.pick(activation, fully_connected)(w, piece) if w.chance(0.3) else piece)
    listed = ", ".join(map(str, w.shuffled(pieces)))
    joined = w.let(f"torch.{'stack' if axis else 'cat'}([{listed}], 1)")
    if axis:
        w.let(f"{joined}.sum(1) ** 2 - ({joined} ** 2).sum(1)")
        joined = w.let(f"{joined}.flatten(1)")
    if w.chance(0.3):
        joined = w.let(f"torch.cat([{joined}, {_user_or_item(w, item, w.width())}], -1)")
    fully_connected(w, joined)


@block(2)
def target_attention(w):
    """Each candidate attends to one history."""
    width = w.pick(4, 3, 16)
    item = w.input(w.batch, width, is_one_row=False)
    keys = _user_or_item(w, item, w.length, width)
    form = w.pick("layer", "flat layer", "product", "attention")
    if form == "attention":
        mask = w.pick(None, f"{keys}[:, None, :, 0] > 0")
        w.let(f"F.scaled_dot_product_attention({item}[:, None], {keys}, {keys}, {mask})")
        return
    if form == "product":
        scores = w.let(f"{keys} @ {item}[..., None]")
    else:
        q = w.let(f"{item}[:, None].expand_as({keys})")
        terms = w.shuffled([q, keys, w.either(q, w.pick("-", "+"), keys), f"{q} * {keys}"])
        x = w.let(f"torch.cat([{', '.join(map(str, terms[w.pick(0, 0, 1) :]))}], -1)")
        x = w.let(f"{x}.flatten(0, 1)") if form == "flat layer" else x
        hidden = then_post_ops(w, w.let(f"{w.part(f'nn.Linear({x.size(-1)}, 5)')}({x})"))
        scores = w.let(f"{hidden}.sum(-1).view({keys}.shape[:2])[..., None]")
    w.let(f"({scores}.softmax(1) * {keys}).sum(1)")


@block(1)
def mixture(w):
    x = _rows(w)
    parts = [activation(w, x) for _ in range(w.pick(2, 1, 4))]
    gates = w.input(*w.pick(x.shape[:-1], x.shape[:-1], ()), len(parts), 1)
    w.let(f"torch.stack([{', '.join(map(str, parts))}], -1) @ {gates}")


def _fields(w):
    return w.tensor(lambda x: x.rank == 3 and x.has_fixed(1), w.batch, w.pick(3, 2, 6), w.width())


@block(1)
def dot_interaction(w):
    x = _fields(w)
    pairs = w.part(
        f"torch.{w.pick('tril', 'triu')}_indices({x.size(1)}, {x.size(1)}, {w.pick(-1, 0)})"
    )
    dots = w.let(f"torch.bmm({x}, {w.pick(x, x, None) or w.input(*x.shape)}.transpose(1, 2))")
    w.let(f"{dots}[:, {pairs}[0], {pairs}[1]{w.pick('', f' - {x.size(1)}')}]")


@block(1)
def factorization_machine(w):
    x, axis, keeps = _fields(w), w.pick(1, 1, 2), w.chance(0.3)
    squares = w.let(w.pick(f"{x} ** 2", f"{x} * {x}"))
    y = w.let(f"{x}.sum({axis}, {keeps}) ** 2 - {squares}.sum({w.pick(axis, axis, 1)}, {keeps})")
    if w.chance(0.5):
        w.let(f"0.5 * {y}.sum(-1)")


@block(1)
def cross_layers(w):
    x = start = _rows(w)
    width = x.size(-1)
    for _ in range(w.pick(2, 1, 3)):
        layer = w.part(f"nn.Linear({width}, 1, bias={w.chance(0.3)})")
        terms = [w.either(start, "*", f"{layer}({x})"), x, *[w.constant(width)] * w.chance(0.7)]
        x = w.let(" + ".join(map(str, w.shuffled(terms))))
