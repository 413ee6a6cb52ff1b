"""What the converters are tried on. Each group is exported once, as one function of its inputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import randomise

aten = torch.ops.aten
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 30.0, -30.0, 1e-6]


class Group(NamedTuple):
    inputs: Callable  # of a batch size and a length
    cases: dict[str, Callable]


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def by_name(namespace, names, call):
    return {name: call(getattr(namespace, name)) for name in names.split()}


def special_pairs(batch, length):
    """Ordinary numbers, and in a large enough batch every pair of special ones."""
    x, y = 3 * torch.randn(2, batch, 6, length)
    pairs = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL))
    if x.numel() >= len(pairs):
        x.view(-1)[: len(pairs)], y.view(-1)[: len(pairs)] = pairs.T
    return x, y


SLOPES, TABLE, STARTS = weights(6), weights(6, 5), torch.tensor([0, 0, 1])

FLOATS = Group(
    special_pairs,
    {
        **by_name(
            torch,
            """relu sigmoid tanh abs absolute neg negative square sqrt rsqrt reciprocal exp expm1
            log log1p log2 log10 sin cos erf floor ceil round trunc sign isnan isinf isfinite
            nan_to_num logical_not logit selu""",
            lambda op: lambda x, y: op(x),
        ),
        **by_name(
            F,
            "silu mish hardswish hardsigmoid relu6 logsigmoid softsign hardshrink softshrink",
            lambda op: lambda x, y: op(x),
        ),
        **by_name(torch.special, "expit", lambda op: lambda x, y: op(x)),
        **by_name(
            torch,
            """add sub mul div maximum minimum max min floor_divide remainder pow eq ne lt le gt
            ge logical_and logical_or logical_xor""",
            lambda op: lambda x, y: op(x, y),
        ),
        "special erf": lambda x, y: torch.special.erf(x),
        # At infinity, eager's own kernels for gelu disagree.
        "gelu": lambda x, y: F.gelu(x.clamp(-50, 50)),
        "gelu tanh": lambda x, y: F.gelu(x, approximate="tanh"),
        "leaky_relu": lambda x, y: F.leaky_relu(x, 0.3),
        "elu": lambda x, y: F.elu(x, 0.7),
        "celu": lambda x, y: F.celu(x, 0.7),
        "prelu": lambda x, y: F.prelu(x, SLOPES),
        "prelu with one slope": lambda x, y: F.prelu(x, SLOPES[:1]),
        "softplus": lambda x, y: F.softplus(x, 2, 5),
        "glu": lambda x, y: F.glu(x, 1),
        "threshold": lambda x, y: F.threshold(x, 0.5, -3),
        "hardtanh": lambda x, y: F.hardtanh(x, -0.5, 2),
        "clamp with crossed bounds": lambda x, y: x.clamp(1, -1),
        "clamp_min": lambda x, y: x.clamp_min(0.5),
        "clamp_max by a tensor": lambda x, y: x.clamp_max(y),
        "clamp by a size": lambda x, y: x.clamp(max=x.shape[0]),
        "logit with eps": lambda x, y: x.logit(1e-3),
        "nan_to_num with values": lambda x, y: x.nan_to_num(1, 2, 3),
        "add with alpha": lambda x, y: torch.add(x, y, alpha=0.875),
        "sub with alpha": lambda x, y: torch.sub(x, y, alpha=0.875),
        "rsub with alpha": lambda x, y: torch.rsub(x, y, alpha=0.875),
        "number minus": lambda x, y: 2 - x,
        "number over": lambda x, y: 2 / x,
        "over a size": lambda x, y: x / x.shape[2] ** 0.5,
        "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
        "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=0.5),
        "lerp by a number": lambda x, y: x.lerp(y, 0.75),
        "lerp by a tensor": lambda x, y: x.lerp(y, y.sigmoid()),
        "div trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
        "div floor": lambda x, y: x.div(0.75, rounding_mode="floor"),
        **{f"to the power {n}": lambda x, y, n=n: x**n for n in (2, 3, 0.5, -0.5, -1, -2, 0, 1.5)},
        "power of a number": lambda x, y: 2**x,
        "where": lambda x, y: torch.where(x > y, x, y),
        "where with numbers": lambda x, y: torch.where(x > y, 1.0, -2.0),
        "where with a filled tensor": lambda x, y: torch.where(x[0] > 0, y[0], torch.ones_like(x)),
        "masked_fill": lambda x, y: x.masked_fill(y[:, :1] > 0, -math.inf),
        "tril": lambda x, y: x.tril(-1),
        "triu": lambda x, y: x.triu(2),
        "dropout": lambda x, y: torch.dropout(x, 0.5, False) + 1,
    },
)

INTEGERS = Group(
    lambda batch, length: (
        torch.randint(-9, 10, (batch, length)),
        torch.randint(-9, 10, (batch, length), dtype=torch.int32),
        torch.rand(batch, length) > 0.5,
    ),
    {
        **by_name(
            torch,
            "bitwise_and bitwise_or bitwise_xor add mul maximum true_divide less_equal",
            lambda op: lambda i, j, m: op(i, j),
        ),
        "and": lambda i, j, m: m & (i > 0),
        "or": lambda i, j, m: m | (i > 0),
        "xor": lambda i, j, m: i ^ 5,
        "not": lambda i, j, m: (~m, ~i),
        "sum of bools": lambda i, j, m: m + (i > 0),
        "product of bools": lambda i, j, m: m * (i > 0),
        "floor division": lambda i, j, m: (i // 4, i // -4),
        "truncating division": lambda i, j, m: i.div(4, rounding_mode="trunc"),
        "remainder": lambda i, j, m: (i % 4, i % -4),
        "fmod": lambda i, j, m: (i.fmod(4), j.fmod(-4), (i / 2).fmod(j + 0.25)),
        "shifts": lambda i, j, m: (i << 3, j >> 2, i << j * 9, j >> j * 5, i.byte() >> j.byte()),
        "shifts by name": lambda i, j, m: (
            i.bitwise_left_shift(61),
            torch.bitwise_right_shift(99, j),
            torch.bitwise_left_shift(3, j),
            i.bitwise_right_shift(2),
        ),
        "prod": lambda i, j, m: (i.prod(1), m.prod(), (j / 4).prod(0, keepdim=True)),
        "topk orders equals as eager does": lambda i, j, m: (
            tuple(j.repeat(1, 6).topk(5)),
            tuple(i.repeat(1, 6).topk(4, largest=False, sorted=False)),
            tuple(i.float().repeat(1, 200).topk(3)),
        ),
        "isin": lambda i, j, m: (torch.isin(i, j[0]), torch.isin(j, STARTS, invert=True)),
        "times a fraction": lambda i, j, m: i * 0.5,
        "compared with a fraction": lambda i, j, m: i >= 0.5,
        "compared with a size": lambda i, j, m: i < i.shape[1],
        "clamped by fractions": lambda i, j, m: i.clamp(-1.5, 2.5),
        "a scalar does not widen": lambda i, j, m: j + torch.tensor(3),
        "sign": lambda i, j, m: i.sign(),
        "square": lambda i, j, m: i**2,
        "exp": lambda i, j, m: j.exp(),
        "isfinite": lambda i, j, m: i.isfinite(),
        "casts": lambda i, j, m: (i.bool(), m.float(), (i / 2).long(), i.to(torch.uint8), j.half()),
        "sum": lambda i, j, m: (m.sum(1), j.sum()),
        "cumsum": lambda i, j, m: (m.cumsum(1), j.cumsum(0)),
        "sort keeps the order of equals": lambda i, j, m: (
            tuple(i.sort(stable=True, dim=1, descending=True)),
            j.long().argsort(stable=True, dim=0),
        ),
        "any": lambda i, j, m: (m.any(), i.any(1, keepdim=True), m.any((0, 1))),
        "all": lambda i, j, m: (m.all(), i.all(0), m.all((0, 1))),
        "count_nonzero": lambda i, j, m: (i.count_nonzero(), i.count_nonzero(1)),
        "argmax takes the first": lambda i, j, m: (j.argmax(1), m.long().argmin(0)),
        "diff": lambda i, j, m: (i.diff(prepend=i[:, :1] - 1), m.diff(dim=0, append=m)),
        "one_hot": lambda i, j, m: F.one_hot(i.abs(), 11),
        "masks": lambda i, j, m: (i.nonzero(), *torch.where(m), j.masked_select(m), i[m[:, 0]]),
    },
)


def some_special(*shape):
    """From a batch of 4 on, three samples hold a NaN or infinities."""
    x = torch.randn(shape)
    if len(x) > 3:
        x[0].view(-1)[1], x[1].view(-1)[2], x[2, 0] = math.nan, math.inf, -math.inf
    return x


BOUNDARIES = torch.tensor([-1.0, 0.0, 0.0, 0.5, 2.0])

REDUCTIONS = Group(
    lambda batch, length: (some_special(batch, 6, length),),
    {
        **by_name(
            torch,
            "sum mean amax amin logsumexp var std norm",
            lambda op: lambda x: (op(x, dim=1), op(x, dim=(-1, 1), keepdim=True)),
        ),
        **by_name(
            torch,
            "max min argmax argmin",
            lambda op: lambda x: (op(x), tuple(op(x, 1)) if "arg" not in op.__name__ else op(x, 1)),
        ),
        **by_name(torch, "softmax log_softmax cumsum", lambda op: lambda x: (op(x, 1), op(x, -1))),
        "sort": lambda x: (x.sort(1).values, x[:, 1:].argsort()),
        "stable sort": lambda x: tuple(x.sort(stable=True, dim=1, descending=True)),
        "topk": lambda x: (tuple(x.topk(2, 1)), tuple(x.topk(x.shape[2], largest=False))),
        "bucketize": lambda x: [
            torch.bucketize(x.round(), BOUNDARIES, right=right, out_int32=right)
            for right in (False, True)
        ],
        "bucketize in float64": lambda x: torch.bucketize(x, BOUNDARIES.double()),
        "searchsorted": lambda x: (
            torch.searchsorted(x.sort().values, x.flip(0), side="right"),
            torch.searchsorted(x, x.cos(), sorter=x.argsort()),
        ),
        "isin of floats": lambda x: torch.isin(x.round(), x[:, 0].round()),
        "over all axes": lambda x: (x.sum(), x.mean(), aten.var(x, False), aten.std(x, True)),
        "var_mean": lambda x: torch.var_mean(x.tanh(), dim=1),
        "argmax keeps its axis": lambda x: x.argmax(-1, keepdim=True),
        "biased variance": lambda x: (x.var(1, unbiased=False), x.std(1, correction=2)),
        "norms": lambda x: (x.norm(1, 2), x.norm(math.inf, 1), torch.linalg.norm(x, dim=(1, 2))),
        "other norms": lambda x: [x.norm(order, 1) for order in (3, 0.5, 0, -1, -math.inf)],
        "matrix norms": lambda x: (aten.frobenius_norm(x, [1, 2]), torch.linalg.matrix_norm(x)),
        "normalize": lambda x: F.normalize(x, dim=1),
        "cosine_similarity": lambda x: F.cosine_similarity(x, x[-1:].flip(1), 1),
        "cosine_similarity of zero": lambda x: F.cosine_similarity(x * 0, x[:, :1], 1),
    },
)


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


VIEWS = Group(
    lambda batch, length: (torch.randn(batch, 6, length + 3),),
    {
        "reshapes": lambda x: (x.flatten(1), x.unflatten(1, (2, 3)), x[:, None].squeeze(1)),
        "reshape of a permutation": lambda x: x.transpose(0, 2).flatten(1),
        "clone": lambda x: x.mT.contiguous().clone(),
        "expand": lambda x: x[:, :1].expand(2, -1, 4, -1),
        "broadcast_tensors": lambda x: torch.broadcast_tensors(x[:, :1], x[:1]),
        "permute": lambda x: (x.permute(-1, 0, 1), x[0].T, x[0].t(), x.swapaxes(0, -1)),
        "movedim": lambda x: (x.movedim(0, -1), x.movedim((0, 2), (1, 0))),
        "slices": lambda x: (x[:, 1:5:2], x[..., -2:], x[..., :-1], x[:, 4:2], x[:, -100:100]),
        "narrow": lambda x: (x.narrow(1, -4, 2), x.narrow(2, -2, 2)),
        "select": lambda x: (x[:, -1], x[..., -1], x[..., x.shape[2] - 2]),
        "split": lambda x: (*x.split(4, 1), *x.split([1, 5], 1), *x.chunk(4, 1)),
        "tensor_split": lambda x: x.tensor_split(4, 1),
        "unbind": lambda x: x.unbind(1),
        "cat": lambda x: torch.cat([x, torch.empty(0), x[:, :0], (x > 0)[:, :2]], -2),
        "stack": lambda x: torch.stack([x, -x], -1),
        "hstack": lambda x: (torch.hstack([x, x]), torch.hstack([x[0, 0], x[0, 1]])),
        "vstack": lambda x: torch.vstack([x[0], x[0, 0]]),
        "meshgrid": lambda x: [
            torch.meshgrid(x[0, 0], x[:, 0, 0], x[0, :, 0], indexing=way) for way in ("ij", "xy")
        ],
        "roll": lambda x: x.roll((-8, 2), (1, 2)),
        "repeat": lambda x: (x.repeat(2, 1, 2, 3), x[:, :1].repeat(1, 3, 1), x.tile(2)),
        "repeat_interleave": lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(2)),
        "flip": lambda x: x.flip(0, -1),
        "diagonal": lambda x: (x[0, :, :2].diagonal(-1), x[..., :3].diagonal(1, 2, 1)),
        "slice_scatter": lambda x: (
            x.slice_scatter(-x[:, :2], 1, 3, 5),
            x.slice_scatter(-x[..., :2], 2, -2),
        ),
        "select_scatter": lambda x: x.select_scatter(-x[..., 0], 2, -1),
        "copy": lambda x: aten.copy(x, x[:, :1] > 0),
        "write by a mask": lambda x: (
            written(x, x > 0, 2.0),
            written(x, x[..., 0] > 0, x[0, 0]),
            written(x, (slice(None), x[0, :, 0] > 0), -1.0),
        ),
        "add by a mask": lambda x: x.index_put((x > 0,), torch.tensor(2.0), accumulate=True),
        "filled": lambda x: (torch.zeros_like(x), x.new_ones(len(x[0]), 2), torch.full_like(x, 3)),
        "filled with a size": lambda x: torch.full((2,), x.shape[0]),
        "filled with a tensor": lambda x: aten.fill(x, x[0, 0, 0]),
        "arange": lambda x: (torch.arange(x.shape[0]), torch.arange(x.shape[2], -3, -2)),
        "arange of floats": lambda x: torch.arange(-3.0, x.shape[2], 2.0),
        "eye": lambda x: torch.eye(x.shape[0], x.shape[2]),
    },
)

INDEXING = Group(
    lambda batch, length: (torch.randn(batch, 6, length), torch.randint(6, (batch, length))),
    {
        "embedding": lambda x, i: F.embedding(i, TABLE, padding_idx=2),
        "bags of rows": lambda x, i: F.embedding_bag(i, TABLE, mode="mean", padding_idx=-1),
        "ragged bags": lambda x, i: F.embedding_bag(i.flatten(), TABLE, STARTS, mode="max"),
        "decomposed bags": lambda x, i: aten._embedding_bag(TABLE, i.flatten(), STARTS)[0],
        "index": lambda x, i: (x[:, i], x[:, i - 6], x[:, i[0], i[0] * 0]),
        "index on axes apart": lambda x, i: x[i * 0, :, i * 0 - 1],
        "index_select": lambda x, i: (x.index_select(1, i[0]), x.index_select(-2, i[0, 0])),
        "gather": lambda x, i: x.gather(1, i[:, None]),
        "take_along_dim": lambda x, i: TABLE.take_along_dim(i[0, 0].view(1, 1), 0),
        "scatter": lambda x, i: (x.scatter(1, i[:, None], -x), (x + 1).scatter_(1, i[:1, None], 2)),
        "scatter_add": lambda x, i: x[..., 0].scatter_add(1, i, x[:, 0]),
        "scatter_reduce": lambda x, i: [
            x[..., 0].scatter_reduce(1, i, x[:, 1], how, include_self=with_self)
            for how in ("sum", "prod", "mean", "amax", "amin")
            for with_self in (False, True)
        ],
        "narrow sums wrap around": lambda x, i: (
            i.new_ones(i.shape[0], 6, dtype=torch.uint8).scatter_add(1, i, (i * 50).byte()),
            (x[..., 0] > 0).scatter_reduce(1, i, i > 2, "amin", include_self=False),
        ),
        "counts": lambda x, i: i.new_zeros(i.shape[0], 6).scatter_add_(1, i, torch.ones_like(i)),
        "repeat_interleave": lambda x, i: (
            x.repeat_interleave(i[:, 0], 0),
            x[:, 0].repeat_interleave(i[0, 0].int()),
            torch.repeat_interleave(i[0].int()),
            x.repeat_interleave(i[0] * 0 + 2, 2, output_size=2 * x.shape[2]),
        ),
        "a count as a size": lambda x, i: torch.arange(x[i[:, 0] > 2].shape[0]) * 2,
        "write rows by a mask": lambda x, i: written(x, i[:, 0] > 2, x[i[:, 0] > 2].cos()),
        "index_add": lambda x, i: TABLE.index_add(0, i[:, 0].int(), x[:, :5, 0], alpha=2),
        "index_copy": lambda x, i: x.index_copy(1, i[0, :1], x[:, :1] * 2),
        "index_fill": lambda x, i: x.index_fill(1, i[0] - 6, 3),
        "index_put": lambda x, i: (
            written(x, (slice(None), i[0] - 3), 2.0),
            written(x, (torch.arange(x.shape[0])[:, None], i), x[:, :1]),
            written(x, (torch.arange(x.shape[0]), i[:, 0]), 7.0),
            written(x, (i * 0, slice(None), i * 0 - 1), TABLE[:, 0]),
        ),
        "index_put that adds": lambda x, i: TABLE.index_put((i, i % 5 - 5), x[:, 0], True),
    },
)

MATRIX, VECTOR, CUBE, MANY_ROWS = weights(6, 4), weights(6), weights(3, 6, 6), weights(30, 6)
EQUATIONS = """bld,bmd->blm bld,bmd bld,bld->b bld,bmd->mb bld,bme->blmde ...d,...d->...
...ld,...md->...ml bld,bld->dlb"""

PRODUCTS = Group(
    lambda batch, length: (torch.randn(batch, length, 6), some_special(batch, length, 6)),
    {
        "linear": lambda x, y: (F.linear(y, MATRIX.T, VECTOR[:4]), F.linear(x, VECTOR)),
        "linear with a computed weight": lambda x, y: F.linear(x, x[0], x[0, :, 0]),
        "matmul": lambda x, y: (x @ y.mT, x[:, None] @ x.mT, MATRIX.T @ x.mT),
        "matmul with vectors": lambda x, y: (x @ x[0, 0], x[0, 0] @ x.mT, x[0, 0] @ MATRIX),
        "dot": lambda x, y: (x[0, 0].dot(VECTOR), x[0].mv(x[0, 0])),
        "addmm": lambda x, y: torch.addmm(VECTOR[:4], x[0], MATRIX, beta=0.5, alpha=2),
        "addmm ignores a NaN": lambda x, y: torch.addmm(y[0, :, :4], x[0], MATRIX, beta=0),
        "addmv": lambda x, y: torch.addmv(x[0, :, 0], x[0], VECTOR, beta=2),
        "baddbmm": lambda x, y: torch.baddbmm(x[..., :1], x, x.mT, beta=-1, alpha=0.25),
        "cdist": lambda x, y: (
            torch.cdist(x, y.nan_to_num(0, 0, 0)[:1], 1),
            torch.cdist(x, CUBE[0]),
        ),
        "cdist by a product": lambda x, y: torch.cdist(x, MANY_ROWS),
        "outer": lambda x, y: torch.outer(x[:, 0, 0], x[0, 0] > 0),
        **{e: lambda x, y, e=e: torch.einsum(e, x, x.cos()) for e in EQUATIONS.split()},
        "einsum of one": lambda x, y: torch.einsum("bld->db", x),
        "einsum of three": lambda x, y: torch.einsum("bld,kde,bme->bklm", x, CUBE, x),
        "einsum with weights first": lambda x, y: torch.einsum("de,bld->bel", MATRIX, y),
        "einsum that broadcasts": lambda x, y: torch.einsum("bld,bld->bl", x[:1, :, :1], x),
        "tensordot": lambda x, y: torch.tensordot(x, CUBE, ([-1], [1])),
        "bilinear": lambda x, y: F.bilinear(x, x.cos(), CUBE, VECTOR[:3]),
    },
)

KERNELS = {rank: weights(4, 2, *[3, 2, 2][:rank]) for rank in (1, 2, 3)}
CHANNELS, VARIANCE = weights(4), weights(4).exp()


def of_rank(x, rank):
    return {1: x[:, :, 0], 2: x, 3: torch.stack([x, -x, x.cos()], 2)}[rank]


def for_each_rank(name, call):
    return {
        name.format(rank): lambda x, rank=rank: call(
            getattr(F, name.format(rank)), of_rank(x, rank), rank
        )
        for rank in (1, 2, 3)
    }


def images(batch, length):
    return (some_special(batch, 4, length + 8, 2 * length + 9),)


LAYERS = Group(
    images,
    {
        **for_each_rank("conv{}d", lambda op, x, n: op(x, KERNELS[n], CHANNELS, 2, 1, 1, 2)),
        **for_each_rank(
            "conv_transpose{}d", lambda op, x, n: op(x, KERNELS[n], CHANNELS, 2, 1, 1, 2)
        ),
        **for_each_rank("max_pool{}d", lambda op, x, n: op(x, 3, 2, 1)),
        **for_each_rank("avg_pool{}d", lambda op, x, n: op(x, 3, 2, 1, False, n == 2)),
        **for_each_rank("adaptive_avg_pool{}d", lambda op, x, n: op(x, 3)),
        **for_each_rank("adaptive_max_pool{}d", lambda op, x, n: op(x, 3)),
        "pools that could give indices": lambda x: [
            getattr(F, f"max_pool{n}d")(of_rank(x, n), 2, return_indices=True)[0] for n in (1, 2, 3)
        ],
        "same padding": lambda x: F.conv2d(x, KERNELS[2], None, 1, "same", (2, 1), 2),
        "valid padding": lambda x: F.conv2d(x[:, :2], KERNELS[2], padding="valid"),
        "convolution": lambda x: aten.convolution(x, KERNELS[2], None, [1], [0], [2], True, [1], 1),
        "traced convolution": lambda x: aten._convolution(
            x, KERNELS[2], None, [1, 1], [0, 0], [1, 1], False, [0, 0], 2, False, False, True, True
        ),
        "no batch axis": lambda x: (F.conv2d(x[-1, :2], KERNELS[2]), F.max_pool2d(x[-1], 2)),
        "dilated pool": lambda x: F.max_pool2d(x, (2, 3), 1, 1, 2),
        "pools that round up": lambda x: (
            F.max_pool2d(x[..., :8, :9], 3, 2, ceil_mode=True),
            F.avg_pool2d(x[..., :8, :9], 3, 2, 1, ceil_mode=True),
        ),
        "batch_norm": lambda x: F.batch_norm(x, CHANNELS, VARIANCE, VARIANCE, CHANNELS, eps=0.1),
        "frozen batch_norm": lambda x: aten._native_batch_norm_legit_no_training(
            x, None, None, CHANNELS, VARIANCE, 0.1, 0.1
        )[0],
        "layer_norm": lambda x: F.layer_norm(x, x.shape[-2:], eps=0.1),
        "layer_norm with a bias alone": lambda x: F.layer_norm(
            x.movedim(1, -1), (4,), None, CHANNELS
        ),
        "native_layer_norm": lambda x: torch.native_layer_norm(x, x.shape[3:], None, None, 0.1)[0],
        "rms_norm": lambda x: F.rms_norm(x.movedim(1, -1), (4,), CHANNELS),
        "group_norm": lambda x: F.group_norm(x, 2, VARIANCE, CHANNELS, 0.1),
        "native_group_norm": lambda x: torch.native_group_norm(
            x, VARIANCE, CHANNELS, x.shape[0], 4, x.shape[2] * x.shape[3], 2, 0.1
        )[0],
        "instance_norm": lambda x: F.instance_norm(x, weight=VARIANCE, bias=CHANNELS),
        "instance_norm with statistics": lambda x: F.instance_norm(
            x, CHANNELS, VARIANCE, use_input_stats=False
        ),
        "attention with shared heads": lambda x: F.scaled_dot_product_attention(
            x[-1:], x[-1:, :2], x[-1:, 2:], is_causal=True, enable_gqa=True
        ),
    },
)

BLENDS = {1: "linear", 2: "bilinear", 3: "trilinear"}

RESAMPLING = Group(
    lambda batch, length: (torch.randn(batch, 4, length + 3, 2 * length + 3),),
    {
        **{
            f"{mode} padding": lambda x, mode=mode: F.pad(x, (1, 3, 2, 0), mode)
            for mode in ("constant", "reflect", "replicate", "circular")
        },
        "padding that crops": lambda x: aten.constant_pad_nd(x, (-1, 2, 0, 0, 1, -2), 1.5),
        **{
            f"{mode}_pad{n}d": lambda x, mode=mode, n=n: getattr(aten, f"{mode}_pad{n}d")(
                of_rank(x, n), (2, 1) * n
            )
            for mode in ("reflection", "replication")
            for n in (1, 2, 3)
        },
        **{
            f"{mode} {n}d": lambda x, mode=mode, n=n: (
                F.interpolate(of_rank(x, n), scale_factor=3, mode=mode),
                F.interpolate(of_rank(x, n), size=(7, 2, 10)[:n], mode=mode),
            )
            for n in (1, 2, 3)
            for mode in ("nearest", "nearest-exact", BLENDS[n])
        },
        **{
            f"{mode}, corners {aligned}": lambda x, mode=mode, aligned=aligned: (
                F.interpolate(x, None, (1.7, 0.6), mode, aligned),
                F.interpolate(x, (1, x.shape[2]), None, mode, aligned),
            )
            for mode in ("bilinear", "bicubic")
            for aligned in (False, True)
        },
        **{
            f"{mode} grid, {padding}": lambda x, mode=mode, padding=padding: [
                F.grid_sample(x, x[:, :2].movedim(1, -1), mode, padding, aligned)
                for aligned in (False, True)
            ]
            for mode in ("bilinear", "nearest")
            for padding in ("zeros", "border", "reflection")
        },
        "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
        "pixel_unshuffle": lambda x: F.pixel_unshuffle(x[..., :4, :4], 2),
        "channel_shuffle": lambda x: F.channel_shuffle(x.repeat(1, 3, 1, 1), 3),
        "windows": lambda x: (x.unfold(1, 2, 1), x.unfold(-1, 3, 2)),
        "patches": lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)),
    },
)


def frozen(layer):
    return randomise(layer).requires_grad_(False)


NETWORKS = {
    "lstm": frozen(nn.LSTM(6, 5, 2, bidirectional=True)),
    "gru": frozen(nn.GRU(6, 5, batch_first=True, bias=False)),
    "rnn_tanh": frozen(nn.RNN(6, 5, 2)),
    "rnn_relu": frozen(nn.RNN(6, 5, nonlinearity="relu", bidirectional=True)),
}
CELLS = {
    "lstm_cell": frozen(nn.LSTMCell(6, 5)),
    "gru_cell": frozen(nn.GRUCell(6, 5)),
    "rnn_tanh_cell": frozen(nn.RNNCell(6, 5, bias=False)),
    "rnn_relu_cell": frozen(nn.RNNCell(6, 5, nonlinearity="relu")),
}


def through_packing(x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1)
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(NETWORKS["lstm"](packed)[0])


RECURRENT = Group(
    lambda batch, length: (torch.randn(batch, length, 6),),
    {
        **NETWORKS,
        "packed": through_packing,
        **{
            name: lambda x, cell=cell: cell(x[:, 0], cell(x[:, -1])) for name, cell in CELLS.items()
        },
    },
)

GROUPS = {
    "floats": FLOATS,
    "integers": INTEGERS,
    "reductions": REDUCTIONS,
    "views": VIEWS,
    "indexing": INDEXING,
    "products": PRODUCTS,
    "layers": LAYERS,
    "resampling": RESAMPLING,
    "recurrent": RECURRENT,
}
