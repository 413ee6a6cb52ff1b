"""Folded tables and merged siblings show in the report, and leave the Symbol as it is."""

import pytest
import torch
from torch import nn

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise

FC = "sg_onednn_fully_connected"


def check(forward, modules, make, layers=1, **options):
    """The details of the kernels."""
    model, others = Lambda(forward, *modules), [make(batch) for batch in (0, 1, 300)]
    fast = check_fusion(model, make(4), expect={FC: layers}, other_inputs=others, **options)
    return " | ".join(kernel.detail for kernel in fast.report().kernels)


def columns(batch):
    return torch.cat([torch.randint(50, (batch, 3)), torch.randn(batch, 2)], 1)


def tables(*sizes, width=32):
    return [nn.Embedding(size, width) for size in sizes]


def looked_up(x, *tables):
    return [table(x[:, k].long()) for k, table in enumerate(tables)]


def mixed(x, a, b, c, fc):
    u, v, w = looked_up(x, a, b, c)
    return fc(torch.cat([u, x[:, 3:4], v, w, x[:, 4:].exp()], 1)).relu()


@pytest.mark.parametrize(
    ("budget", "folded"), [(256, "3 tables folded"), (1, "2 tables folded"), (0, None)]
)
def test_tables_fold_within_the_budget_the_smallest_first(budget, folded):
    modules = [*tables(50, 5000, 60), nn.Linear(98, 128)]
    details = check(mixed, modules, columns, fold_budget_mb=budget)
    assert folded in details if folded else "folded" not in details


def test_the_report_has_the_bytes():
    model = Lambda(mixed, *tables(50, 70, 60), nn.Linear(98, 128))
    (note,) = check_fusion(model, columns(4), expect={FC: 1}).report().notes
    assert (
        f"3 of 3 lookups that feed a layer are folded through it, in {180 * 128 * 4:,} bytes"
        in note
    )


def test_narrow_tables_are_not_worth_folding():
    assert "folded" not in check(mixed, [*tables(50, 50, 50, width=2), nn.Linear(8, 128)], columns)


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_that_reads_nothing_but_tables_vanishes(bias):
    def forward(x, a, b, fc, norm):
        return norm(fc(torch.stack(looked_up(x, a, b), 1).flatten(1))).tanh()

    modules = [*tables(50, 50), nn.Linear(64, 48, bias), randomise(nn.BatchNorm1d(48)).eval()]
    assert "2 tables folded" in check(forward, modules, columns)


def test_one_table_for_several_columns_folds_once_for_each():
    def forward(x, table, fc):
        return fc(table(x[:, :3].long() + torch.tensor([0, 50, 100])).flatten(1))

    assert "3 tables folded" in check(forward, [*tables(150), nn.Linear(96, 48, False)], columns)


def test_embeddings_with_other_readers_and_two_layers():
    def forward(x, a, b, first, second):
        rows = torch.stack(looked_up(x, a, b), 1)
        return first(rows.flatten(1)).relu(), second(rows.flatten(1)).exp(), rows.square().sum(1)

    modules = [*tables(50, 50), nn.Linear(64, 48), nn.Linear(64, 40)]
    assert "2 tables folded" in check(forward, modules, columns, layers=2)


def test_a_layer_on_each_token():
    def forward(ids, table, fc):
        return fc(table(ids))

    modules = [*tables(50), nn.Linear(32, 48)]
    assert "1 tables folded" in check(forward, modules, lambda n: torch.randint(50, (n, 3 + n % 4)))


@pytest.mark.parametrize(
    "join",
    [
        lambda u, v: torch.stack([u, v], 2).flatten(1),
        lambda u, v: torch.cat([u, v], 1).relu(),
        lambda u, v: torch.cat([u, v], 0).reshape(u.shape[0], 64),
    ],
    ids=["interleaved", "not linear", "rows mixed"],
)
def test_tables_whose_rows_do_not_reach_the_layer_whole_are_not_folded(join):
    def forward(x, a, b, fc):
        return fc(join(*looked_up(x, a, b)))

    assert "folded" not in check(forward, [*tables(50, 50), nn.Linear(64, 48)], columns)


def test_q_k_and_v_lower_to_one_layer():
    def forward(x, *layers):
        heads = [fc(x).unflatten(-1, (2, -1)).transpose(1, 2) for fc in layers]
        return nn.functional.scaled_dot_product_attention(*heads)

    layers = [nn.Linear(8, 16), nn.Linear(8, 16, bias=False), nn.Linear(8, 6)]
    details = check(forward, layers, lambda n: torch.randn(n, 5, 8), layers=3)
    assert details.count("3 sibling layers merged") == 1


def test_siblings_with_post_ops_keep_them():
    def forward(x, gate, up):
        return gate(x).sigmoid() * up(x)

    layers = [nn.Linear(8, 16), nn.Linear(8, 16)]
    assert "merged" not in check(forward, layers, lambda n: torch.randn(n, 8), layers=2)
