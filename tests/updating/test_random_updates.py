"""After any update, the answers are those of a model that is optimized afresh."""

import contextlib
import dataclasses
import random
import re
import threading
from collections import Counter

import pytest
import torch

import fusion_backend as fb
from fusion_backend.graph import remaking
from tests.differential.blocks import write_program
from tests.differential.calls import Call
from tests.differential.recorder import in_place_of_export

pytestmark = pytest.mark.filterwarnings("ignore")


def optimized(model, call, precision):
    with in_place_of_export():
        symbol = fb.capture(model, call.inputs(), dynamic_shapes={}).get_backend_symbol()
    if precision == "int8":  # with no calibration, which an update would not repeat
        symbol = fb.quantization.quantize_symbol(
            symbol, calib_mode="none", quantize_embeddings=True
        )
    elif precision != "float32":
        symbol = fb.amp.convert_symbol(symbol, precision).get_backend_symbol("ONEDNN_AMP")
    return symbol.bind(threads=1)


@contextlib.contextmanager
def calls_beside(fast, call):
    """The list gets the answers of two threads that keep calling."""
    answers, is_over = [], threading.Event()

    def keep_calling():
        while not is_over.wait(1e-4):
            try:
                answers.append(call.through(fast))
            except Exception as error:
                answers.append(error)

    threads = [threading.Thread(target=keep_calling) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def are_equal(answers, others):
    pairs = zip(answers, others, strict=True)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


def new_weights(fast, present, others, choices):
    names = choices.sample(list(others), choices.choice([len(others), 1, len(others) // 2]))
    update = {name: others[name] for name in names}
    while True:
        try:
            fast.update_weights(update)
            return update
        except fb.InputError as error:
            if not (absent := re.search(r"made of '(.*)', so give all", str(error))):
                raise
            update[absent[1]] = present[absent[1]]


def new_rows(fast, present, others, choices):
    if not (tables := [name for name, x in others.items() if x.dim() and len(x)]):
        return {}
    name = choices.choice([name for name in tables if others[name].dim() == 2] or tables)
    ids = choices.choices(range(len(others[name])), k=choices.choice([1, 3, 20]))
    fast.update_rows(name, ids, others[name][ids])
    return {name: present[name].index_put((torch.tensor(ids),), others[name][ids])}


def check(seed, path):
    """Returns a count of the updates that were taken, and of those refused for a good reason."""
    program, choices, counts = write_program(random.Random(seed)), random.Random(seed), Counter()
    model, call = program.model(), Call(program, 0, is_example=True)
    if program.mutates or not model.state_dict():
        return counts
    precision = choices.choice(["float32", "float32", "bfloat16", "int8"])
    fast = optimized(model, call, precision)
    if choices.random() < 0.5:
        fast.save(path)
        fast = fb.load(path, threads=1)

    for step, update in enumerate(choices.sample([new_weights, new_rows, new_rows], 3), 1):
        others = dataclasses.replace(program, seed=program.seed + step).model().state_dict()
        before = call.through(fast)
        with calls_beside(fast, call) as meanwhile:
            try:
                model.load_state_dict(update(fast, model.state_dict(), others, choices), False)
                counts["taken"] += 1
            except fb.InputError as error:
                assert re.search("cannot change|give all of that", str(error))  # noqa: PT017
                counts["refused"] += 1
        after, where = call.through(fast), f"seed {seed}, {precision}, {update.__name__}{program}"
        expected = call.through(optimized(model, call, precision))
        # A constant that capture folded in torch is now folded by our kernels.
        near = 1e-4 if precision == "float32" else 2e-2
        torch.testing.assert_close(after, expected, rtol=near, atol=near, equal_nan=True, msg=where)
        for answers in meanwhile:
            assert are_equal(answers, before) or are_equal(answers, after), where
        counts["changed"] += not are_equal(before, after)
        counts["calls beside"] += len(meanwhile)
    return counts


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_updates_give_the_answers_of_a_model_optimized_afresh(seeds, tmp_path):
    counts = sum((check(seed, tmp_path / "model.fused") for seed in seeds), Counter())
    print(counts)
    assert counts["changed"] >= len(seeds)
    assert counts["refused"] <= 0.2 * counts["taken"]
    assert counts["calls beside"] >= counts["taken"]


def test_a_constant_that_does_not_follow_its_weights_is_caught(tmp_path, monkeypatch):
    changes = remaking.Remaker.changes

    def of_named_weights_alone(remaker, node):
        return frozenset() if node._recipe else changes(remaker, node)

    monkeypatch.setattr(remaking.Remaker, "changes", of_named_weights_alone)
    with pytest.raises(AssertionError, match=r"seed \d+"):
        sum((check(seed, tmp_path / "model.fused") for seed in range(30)), Counter())
