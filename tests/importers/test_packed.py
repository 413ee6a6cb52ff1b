"""Packed sequences, and branches that skip an empty selection."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.nn.utils.rnn import pad_packed_sequence

import fusion_backend as fb
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise


def batch(*lengths, padded=7):
    return torch.randn(len(lengths), padded, 4), torch.tensor(lengths)


def check(function, layer, others=None, **expect):
    others = others or [batch(2), batch(1, 9, 3, 9, 5, padded=9), batch(*[1, 4, 2] * 15)]
    model = Lambda(function, randomise(layer))
    return check_fusion(model, batch(3, 7, 5), expect=expect, other_inputs=others)


def last_state(x, lengths, layer):
    return layer(pack(x, lengths, batch_first=True, enforce_sorted=False))[1][-1]


def test_tagger_is_batched_and_never_sorts():
    def tagger(x, lengths, layer):
        out, (_, cell) = layer(pack(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(out, True, -1.0, x.shape[1]), cell.transpose(0, 1)

    fast = check(tagger, nn.LSTM(4, 5, 2, bidirectional=True), lstm=4, sort=0, nonzero=0)
    assert why_rows_interact(fast.symbol._graph) is None
    assert pack.__module__ == rnn.pack_padded_sequence.__module__ == rnn.__name__


def test_unpacking_ends_at_the_longest():
    def tagger(x, lengths, layer):
        state = x[None, :, 0].contiguous()
        out, last = layer(rnn.pack_padded_sequence(x.transpose(0, 1), lengths), state)
        return rnn.pad_packed_sequence(out), last

    model = Lambda(tagger, randomise(nn.GRU(4, 4)))
    check_fusion(model, batch(7, 5, 2), expect={"gru": 1}, other_inputs=[batch(3), batch(4, 4, 1)])


@pytest.mark.slow
def test_model_that_works_on_the_packed_data():
    def model(x, lengths, layer):
        packed = pack(x, lengths, batch_first=True, enforce_sorted=False)
        packed.data.mul_(2)
        out, last = layer(rnn.PackedSequence(packed.data.tanh(), *packed[1:]))
        return out.data, out.batch_sizes, out.sorted_indices, last

    check(model, nn.RNN(4, 3, bidirectional=True), [batch(2), batch(1, 6, 3, 4)], rnn=2)


def test_length_outside_the_sequence():
    fast = check(last_state, nn.GRU(4, 3))
    for length in (0, 8):
        with pytest.raises(IndexError, match=f"row 1: the length {length} is not from 1 to"):
            fast(*batch(3, length))


def chosen_rows(x, ids, layer):
    out, is_chosen = torch.zeros_like(x), ids > 0
    if is_chosen.any():
        rows = layer(x[is_chosen])
        out[is_chosen] = rows.relu()
    return out


def also_clamps(x, ids, layer):
    out, is_chosen = x.clone(), ids > 0
    if is_chosen.any():
        out[is_chosen] = 0
        x = x.clamp(max=100)
    return layer(x) + out


def writes_elsewhere(x, ids, layer):
    out, is_chosen = layer(x), ids > 0
    if is_chosen.any():
        out[out > 100] = 0
    return out


def changes_in_a_call(x, ids, layer):
    out, is_chosen = layer(x), ids > 0
    if is_chosen.any():
        out[is_chosen] = nn.functional.relu(out, inplace=True)[is_chosen]
    return out


def mean_or_zero(x, ids, layer):
    rows = x[ids > 0]
    return x.new_zeros(4) if len(rows) == 0 else layer(rows).mean(0)


def rows(*ids):
    return torch.randn(len(ids), 4), torch.tensor(ids)


def test_branch_that_only_skips_an_empty_selection():
    model, others = Lambda(chosen_rows, randomise(nn.Linear(4, 4))), [rows(0, 0), rows(5)]
    fast = check_fusion(model, rows(1, 0, 2), expect={"scatter": 1}, other_inputs=others)
    assert why_rows_interact(fast.symbol._graph) is None


@pytest.mark.parametrize("model", [also_clamps, writes_elsewhere, changes_in_a_call, mean_or_zero])
def test_branch_that_does_more_is_refused(model):
    with pytest.raises(fb.CaptureError, match=r"test_packed\.py, line"):
        fb.capture(Lambda(model, randomise(nn.Linear(4, 4))), rows(1, 0, 2), dynamic_shapes={})


@pytest.mark.parametrize(
    "model",
    [
        lambda x, ids: x[ids > 0],
        lambda x, ids: x + x[ids > 0].sum(0),
        lambda x, ids: x.index_put((ids > 0,), x[ids > 0].cumsum(0)),
        lambda x, ids: x.index_put((ids > 0,), x[ids < 1]),
        lambda x, ids: x.index_put((ids > 0,), x[torch.arange(x[ids > 0].shape[0])]),
        lambda x, ids: x.index_put((ids.clamp(0, 1),), x),
    ],
)
def test_selections_that_mix_rows(model):
    graph = fb.capture(model, rows(1, 0, 2, 0))._graph
    assert why_rows_interact(graph)
