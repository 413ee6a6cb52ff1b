"""Matrix products and other contractions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Size, dtypes
from fusion_backend.graph.build import apply, permute, reshape, transpose
from fusion_backend.importers.torch.aten.elementwise import scaled
from fusion_backend.importers.torch.aten.table import Type, axis_of, converts, operand
from fusion_backend.ops.dims import product


@converts("linear")
def _linear(out: Type, x: Node, weight: Node, bias: Node | None) -> Node:
    if len(weight.shape) == 1:
        layer = _matmul(out, x, weight)
    elif bias is None or (bias.is_constant and bias.shape == weight.shape[:1]):
        return out.emit("linear", x, weight, bias)
    else:
        layer = out.emit("linear", x, weight)
    return layer if bias is None else out.emit("add", layer, operand(bias, out.dtype))


@converts("matmul mm bmm mv dot vdot linalg_matmul")
def _matmul(out: Type, x: Node, y: Node) -> Node:
    require(not out.dtype.startswith("complex"), "we have no complex arithmetic")
    if len(y.shape) == 1:
        column = _matmul(Type(out.dtype, (*out.shape, 1)), x, reshape(y, (*y.shape, 1)))
        return reshape(column, out.shape)
    if len(x.shape) == 1 and len(y.shape) == 2:
        return out.emit("linear", x, transpose(y))
    if len(x.shape) == 1:
        row = Type(out.dtype, (*out.shape[:-1], 1, out.shape[-1]))
        return reshape(_matmul(row, reshape(x, (1, *x.shape)), y), out.shape)
    return out.emit("matmul", x, y)


@converts("addmm addmv baddbmm")
def _addmm(out: Type, addend: Node, x: Node, y: Node, beta: Any, alpha: Any) -> Node:
    require(alpha != 0, "it ignores its product")
    result = scaled(_matmul(out, x, y), alpha, out.dtype)
    if beta == 0:  # which torch takes to mean that a NaN in the addend is ignored
        return result
    return out.emit("add", result, scaled(addend, beta, out.dtype))


@converts("outer ger")
def _outer(out: Type, x: Node, y: Node) -> Node:
    return out.emit("mul", reshape(operand(x, out.dtype), (*x.shape, 1)), operand(y, out.dtype))


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    node: Node
    labels: Sequence[str]

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.node.shape, strict=True))

    def grouped(self, *groups: Sequence[str]) -> Node:
        """With an axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        shape = [
            self.sizes[group[0]] if len(group) == 1 else product(self.sizes[x] for x in group)
            for group in groups
        ]
        return reshape(permute(self.node, order), shape)

    def summed_to(self, needed: set[str]) -> "_Term":
        kept = [label for label in self.labels if label in needed]
        if not (axes := tuple(a for a, label in enumerate(self.labels) if label not in needed)):
            return self
        dtype, shape = self.node.dtype, [self.sizes[label] for label in kept]
        require(dtype in dtypes.FLOATS | {"int64"}, f"it sums in {dtype}")
        return _Term(apply("sum", self.node, shape=shape, axes=axes, keepdim=False), kept)


def _each(labels: Sequence[str]) -> list[list[str]]:
    return [[label] for label in labels]


def _contract(x: _Term, y: _Term, needed: set[str]) -> _Term:
    """A contraction of two tensors is a batched product of their permutations."""
    x, y = x.summed_to(needed | set(y.labels)), y.summed_to(needed | set(x.labels))
    if x.node.is_constant:  # weights on the right make a layer
        x, y = y, x
    batch = [label for label in x.labels if label in y.labels and label in needed]
    inner = [label for label in x.labels if label not in needed]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]

    left = x.grouped(*_each(batch), *([rows] if batch or not rows else _each(rows)), inner)
    right = y.grouped(*_each(batch), inner, columns)
    out = Type(left.dtype, (*left.shape[:-1], right.shape[-1]))
    joined = _matmul(out, left, right) if inner else out.emit("mul", left, right)
    labels, sizes = batch + rows + columns, x.sizes | y.sizes
    return _Term(reshape(joined, [sizes[label] for label in labels]), labels)


def _contract_all(out: Type, terms: Sequence[_Term], result: Sequence[str]) -> Node:
    terms = [_Term(operand(node, out.dtype), labels) for node, labels in terms]
    require(all(len(x.sizes) == len(x.labels) for x in terms), "it takes a diagonal")
    # An axis that is broadcast is one that its tensor might as well not have.
    wide = {label for x in terms for label, size in x.sizes.items() if size != 1}
    kept = [{k: n for k, n in x.sizes.items() if n != 1 or k not in wide} for x in terms]
    total, *rest = (
        _Term(reshape(x.node, list(sizes.values())), list(sizes))
        for x, sizes in zip(terms, kept, strict=True)
    )
    while rest:
        term = rest.pop(0)
        total = _contract(total, term, set(result).union(*(x.labels for x in rest)))
    return total.summed_to(set(result)).grouped(*_each(result))


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    head, _, tail = text.partition("...")
    return [*head, *map(str, range(len(head + tail) - rank, 0)), *tail]


@converts("einsum")
def _einsum(out: Type, equation: str, operands: Sequence[Node], **_: Any) -> Node:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    texts = zip(operands, given.split(","), strict=True)
    terms = [_Term(x, _labels(text, len(x.shape))) for x, text in texts]
    return _contract_all(out, terms, _labels(result, len(out.shape)))


@converts("tensordot")
def _tensordot(out: Type, x: Node, y: Node, x_dims: Sequence[int], y_dims: Sequence[int]) -> Node:
    left, right = ([f"{k}{a}" for a in range(len(n.shape))] for k, n in (("x", x), ("y", y)))
    for first, second in zip(x_dims, y_dims, strict=True):
        right[axis_of(y, second)] = left[axis_of(x, first)]
    result = [label for label in left + right if (label in left) != (label in right)]
    return _contract_all(out, [_Term(x, left), _Term(y, right)], result)


@converts("bilinear")
def _bilinear(out: Type, x: Node, y: Node, weight: Node, bias: Node | None) -> Node:
    result = _einsum(out, "...i,oij,...j->...o", [x, weight, y])
    return result if bias is None else out.emit("add", result, bias)


_FEW_ROWS = 25  # torch takes the distances of more by a product


@converts("cdist _cdist_forward")
def _cdist(out: Type, x: Node, y: Node, order: float, mode: int | None) -> Node:
    require(order in (1, 2), f"we have no distance of order {order}")
    is_large = any(
        isinstance(side.shape[-2], int) and side.shape[-2] > _FEW_ROWS for side in (x, y)
    )
    if order == 1 or mode == 2 or not (mode == 1 or is_large):
        return out.emit("cdist", x, y, order=int(order))

    def extended(rows: Node, factor: int, flip: int) -> Node:
        squares = apply("sum", apply("square", rows), axes=(len(rows.shape) - 1,), keepdim=True)
        ones = apply("full", dtype=rows.dtype, shape=squares.shape, value=1)
        parts = scaled(rows, factor, rows.dtype), *(squares, ones)[::flip]
        return apply("concat", *parts, axis=len(rows.shape) - 1)

    # |x - y|^2 = [-2x, |x|^2, 1] . [y, 1, |y|^2]
    squares = _matmul(out, extended(x, -2, 1), transpose(extended(y, 1, -1)))
    return out.emit("sqrt", apply("clamp", squares, min=0, max=None))
