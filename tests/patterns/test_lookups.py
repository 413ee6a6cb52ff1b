import math
import random

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, reason_for

LOOKUPS = "sg_slice_split_embedding_concat"
ROWS = 11
ONE_NODE = {LOOKUPS: 1, "embedding": 0, "concat": 0, "sg_onednn_concat": 0, "cast": 0}


def tables(*widths, rows=ROWS):
    return [nn.Embedding(rows, width) for width in widths]


def rows(*batch):
    """Three columns of ids, as floats with a fraction, and two of numbers."""
    return torch.cat([torch.rand(*batch, 3) * ROWS, torch.randn(*batch, 2)], -1)


def check_one_pass(forward, modules, make=rows, expect=ONE_NODE, **options):
    others = [make(batch) for batch in (0, 1, 3000, 7)]
    model = Lambda(forward, *modules)
    fast = check_fusion(model, make(4), expect=expect, other_inputs=others, **options)
    assert [kernel.kernel.split(":")[0] for kernel in fast.report().kernels] == ["lookups"]
    return fast


CUTS = {
    "select": lambda x: [x[:, k].long() for k in range(3)],
    "slice": lambda x: [x[:, k : k + 1].long().squeeze(1) for k in range(3)],
    "split": lambda x: [c.squeeze(1) for c in x[:, :3].long().split(1, 1)],
    "chunk": lambda x: [c.reshape(x.shape[0]).int() for c in x[:, :3].chunk(3, 1)],
    "unbind": lambda x: x[:, :3].long().unbind(1),
    "transposed": lambda x: x[:, :3].t().long().unbind(0),
    "reordered": lambda x: [x.long()[:, :3].split(1, 1)[k][:, 0] for k in (2, 0, 1)],
    "skipped and repeated": lambda x: [x[:, 0:3:2].long().unbind(1)[k] for k in (1, 1, 0)],
}


@pytest.mark.parametrize("cut", CUTS)
def test_columns_cut_in_any_way_and_tables_of_any_width(cut):
    def forward(x, *tables):
        return torch.cat([t(c) for t, c in zip(tables, CUTS[cut](x), strict=True)] + [x[:, 3:]], 1)

    check_one_pass(forward, tables(1, 19, 8))


@pytest.mark.parametrize("place", [0, 1, 2])
def test_dense_columns_first_between_or_last_and_one_table_for_two_columns(place):
    def forward(x, table):
        parts = [table(x[:, 1].long()), table(x[:, 0].long())]
        parts.insert(place, x[:, 3:])
        return torch.cat(parts, 1)

    check_one_pass(forward, tables(5))


def test_separate_inputs_of_mixed_dtypes():
    def forward(x, a, b):
        dense = torch.cat([x["age"].float().unsqueeze(1), x["count"].float().unsqueeze(1)], 1)
        sparse = torch.cat([a(x["a"].long()).unsqueeze(1), b(x["b"].long()).unsqueeze(1)], 1)
        return torch.cat([sparse.flatten(1), dense], 1)

    def make(batch):
        ids = torch.randint(ROWS, (3, batch))
        return {
            "a": ids[0].int(),
            "b": ids[1].double(),
            "age": torch.rand(batch).double(),
            "count": ids[2],
        }

    check_one_pass(forward, tables(4, 4), make)


def test_embeddings_that_feed_two_concats_and_are_an_output_too():
    def forward(x, a, b):
        u, v = a(x[:, 0].long()), b(x[:, 1].long())
        return torch.cat([u, x[:, 3:], v], 1), torch.stack([v, u], 1), torch.cat([u, v], 0), u

    check_one_pass(forward, tables(4, 4), expect={LOOKUPS: 1, "embedding": 0})


def ids(x):
    return x[:, :3].long()


WIDE = {
    "offsets": lambda x, a, b, big: big(ids(x) + torch.arange(3) * ROWS).sum(1),
    "offsets first": lambda x, a, b, big: big(torch.arange(3)[None] * ROWS + ids(x)).sum(1, True),
    "one offset": lambda x, a, b, big: big(ids(x)[:, 1] + ROWS) + a(ids(x)[:, 0]),
    "no offsets": lambda x, a, b, big: a(ids(x)).sum(1),
    "mean": lambda x, a, b, big: a(ids(x)).mean(1),
    "python sum": lambda x, *tables: sum(
        t(c) for t, c in zip(tables, ids(x).unbind(1), strict=True)
    ),
    "stack": lambda x, a, b, big: torch.stack([a(ids(x)[:, 0]), b(ids(x)[:, 2])], 0).sum(0),
    "concat": lambda x, a, b, big: torch.cat([a(ids(x)), b(ids(x)[:, :1])], 1).sum(1),
    "sum of sums": lambda x, a, b, big: a(ids(x)).sum(1) + b(ids(x)).sum(1),
    "broadcast": lambda x, a, b, big: a(ids(x)) + b(ids(x)[:, :1]),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("spelling", WIDE)
def test_the_wide_side(spelling, width):
    modules = [*tables(width, width), nn.Embedding(3 * ROWS, width)]
    check_one_pass(WIDE[spelling], modules, expect=ONE_NODE | {"sum": 0, "add": 0})


def test_weights_of_width_one_summed_after_a_squeeze_or_across_a_concat():
    def forward(x, a, b):
        across = torch.cat([a(ids(x)[:, 0]), b(ids(x)[:, 1])], 1).sum(1)
        return a(ids(x)).squeeze(-1).sum(1), across, b(ids(x)).sum((1, 2))

    check_one_pass(forward, tables(1, 1), expect={LOOKUPS: 1, "sum": 0})


def test_rows_with_two_free_axes():
    def forward(x, a, b):
        return torch.cat([a(x[..., 0].long()), x[..., 3:], b(x[..., 1:3].long()).flatten(2)], -1)

    check_one_pass(forward, tables(4, 3), lambda batch: rows(batch, 2 + batch % 5))


def test_lookups_in_the_middle_of_a_graph_with_a_computed_part():
    def forward(x, table, fc):
        buckets = (x[:, :2].sigmoid() * ROWS).clamp(max=ROWS - 1).long()
        first = torch.cat([table(buckets[:, 0]), x[:, 3:]], 1)
        return torch.cat([fc(first), table(buckets[:, 1]), first], 1)

    model = Lambda(forward, *tables(4), nn.Linear(6, 3))
    check_fusion(model, torch.randn(5, 5), expect={"embedding": 0, "concat": 0})


def test_a_concat_with_no_embedding_is_not_taken():
    model = Lambda(lambda x: torch.cat(x.split(1, 1)[::-1], 1))
    check_fusion(model, rows(4), expect={LOOKUPS: 0, "sg_onednn_concat": 1})


def test_a_lookup_alone_is_not_fused_and_runs_natively():
    model = Lambda(lambda ids, table: table(ids).exp(), *tables(4))
    fast = check_fusion(model, torch.randint(ROWS, (3, 2)), expect={LOOKUPS: 0, "embedding": 1})
    assert "no slice, cast, sum or concat" in reason_for(fast, "embedding")


def test_a_float64_table_stays_in_torch_and_still_checks_its_ids():
    model = Lambda(lambda x, table: table(ids(x)).flatten(1), *tables(4)).double()
    fast = check_fusion(model, rows(4), expect={LOOKUPS: 0}, torch_ops=["embedding"])
    assert "float64" in reason_for(fast, "embedding")
    with pytest.raises(fb.IdOutOfRangeError):
        fast(torch.full((1, 5), 99.0))


def test_a_cast_that_wraps_is_not_skipped():
    model = Lambda(lambda x, table: table(x.int()).sum(1), *tables(4))
    check_fusion(model, torch.randint(ROWS, (3, 2)) + 2**32, expect={LOOKUPS: 1})


@pytest.fixture(scope="module", params=[0, 256], ids=["plain", "folded"])
def ranked(request):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.deep = nn.ModuleList(nn.Embedding(size, 32) for size in (ROWS, 1000, ROWS))
            self.fc = nn.Linear(98, 64)

        def forward(self, x):
            parts = [table(x[:, k].long()) for k, table in enumerate(self.deep)]
            return self.fc(torch.cat([*parts, x[:, 3:]], 1))

    model = Model()
    fast = check_fusion(model, rows(4), expect={LOOKUPS: 1}, fold_budget_mb=request.param)
    assert ("3 tables folded" in str(fast.report())) == bool(request.param)
    return model, fast


@pytest.mark.parametrize("bad", [-2, -1, ROWS, 999, 3e9, 1e30, -1e30, math.nan, math.inf])
@pytest.mark.parametrize("batch", [18, 3000])
def test_a_bad_id_raises_where_eager_does_and_names_its_place(ranked, bad, batch):
    model, fast = ranked
    x = rows(batch)
    good = fast(x)
    broken = x.clone()
    broken[17, 2] = bad
    with pytest.raises(IndexError):
        model(broken)
    message = rf"input 'x', row 17, column 2: id \S+ is outside table 'deep.2' \({ROWS} rows\)"
    with pytest.raises(fb.IdOutOfRangeError, match=message):
        fast(broken)
    assert torch.equal(fast(x), good)


@pytest.mark.parametrize(("column", "bad"), [(0, ROWS), (1, 1000), (1, -2)])
def test_an_id_does_not_stray_into_a_neighbouring_table(ranked, column, bad):
    model, fast = ranked
    x = rows(3)
    x[1, column] = bad
    with pytest.raises(IndexError):
        model(x)
    with pytest.raises(fb.IdOutOfRangeError, match=f"id {bad} is outside table 'deep.{column}'"):
        fast(x)


def test_a_fraction_above_minus_one_is_row_zero_as_in_eager(ranked):
    model, fast = ranked
    x = torch.full((2, 5), -0.9)
    torch.testing.assert_close(fast(x), model(x))


def test_an_offset_id_is_checked_against_the_whole_table_as_in_eager():
    model = Lambda(WIDE["offsets"], *tables(2, 2), nn.Embedding(3 * ROWS, 2))
    strays = torch.tensor([[ROWS + 1.0, -2, 0, 0, 0]])
    fast = check_fusion(model, rows(4), expect={LOOKUPS: 1}, other_inputs=[strays])
    with pytest.raises(IndexError, match=f"row 0, column 2: id {3 * ROWS} is outside"):
        fast(torch.tensor([[0.0, 0, ROWS, 0, 0]]))


def test_int32_ids_keep_their_place_in_the_error():
    model = Lambda(lambda ids, table: table(ids).sum(1), *tables(4))
    fast = fb.optimize(model, torch.zeros(3, 2, dtype=torch.long))
    with pytest.raises(IndexError, match="row 1, column 0: id 50"):
        fast(torch.tensor([[1, 2], [50, 3]], dtype=torch.int32))


def random_program(seed):
    """Lookups, and random sums, views and joins of them, of which the pattern takes some."""

    def forward(x, *tables):
        generator = random.Random(seed)
        all_ids = x[:, :3].long()
        cuts = [
            all_ids,
            all_ids[:, :1],
            all_ids[:, 1:],
            all_ids[:, 2],
            all_ids.t(),
            all_ids[:, None],
        ]
        values = [generator.choice(tables)(generator.choice(cuts)) for _ in range(4)] + [x[:, 3:]]
        for _ in range(14):
            a = generator.choice(values)
            axis = generator.randrange(a.dim())
            fixed = [isinstance(n, int) and n != 7 and n for n in a.shape]
            alike = [
                v for v in values if [isinstance(n, int) and n != 7 and n for n in v.shape] == fixed
            ]
            b = generator.choice(alike)
            ops = [
                lambda: a + b,  # noqa: B023
                lambda: a.sum(axis, keepdim=True) if fixed[axis] else a,  # noqa: B023
                lambda: a.mean(axis) if fixed[axis] and a.dim() > 1 else a,  # noqa: B023
                lambda: a.sum(axis) if fixed[axis] and a.dim() > 1 else a,  # noqa: B023
                lambda: torch.cat([a, b], axis) if fixed[axis] else a,  # noqa: B023
                lambda: torch.stack([b, a], axis + generator.randrange(2)),  # noqa: B023
                lambda: a.flatten(-2) if a.dim() > 1 and all(fixed[-2:]) else a.unsqueeze(axis),  # noqa: B023
            ]
            values.append(generator.choice(ops)() if a.dim() < 6 else a)
        return values[-1], values[-2], generator.choice(values)

    return forward


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(25))
def test_random_arrangements_of_lookups(seed):
    model = Lambda(random_program(seed), *tables(1, 1, 3, 3))
    check_fusion(model, rows(7), expect={}, dynamic_shapes=({0: torch.export.Dim.AUTO},))


def test_one_lookup_that_reaches_the_concat_twice_does_not_part_the_others():
    def model(ids, layer, *tables):
        found = [table(ids[:, column]) for column, table in enumerate(tables)]
        return torch.cat([*found, layer(found[3])], 1)

    def inputs(batch):
        return torch.randint(9, (batch, 6))

    parts = nn.Linear(4, 4), *(nn.Embedding(9, 4) for _ in range(6))
    expect = {"sg_slice_split_embedding_concat": 2}
    fast = check_fusion(Lambda(model, *parts), inputs(3), other_inputs=[inputs(17)], expect=expect)
    assert sorted(x.attrs["lookups"] for x in fast.symbol.nodes if "lookups" in x.attrs) == [1, 5]
