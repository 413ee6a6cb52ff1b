"""Delta files: beside a served model, and written into a saved one."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import fusion_backend as fb
from fusion_backend.cli import main
from fusion_backend.serving.deltas import Deltas
from tests.graph.test_weights import IDS
from tests.serving.tools import Server, eager, wait_until
from tests.updating.test_updates import TABLE, assert_answers, derives


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fb.optimize(derives(), IDS).save(path := tmp_path_factory.mktemp("saved") / "m.fused")
    return path.read_bytes()


class Trainer:
    """Step n changes rows of both tables, and every third step a whole weight too."""

    def __init__(self, folder, saved):
        self.path = folder / "m.fused"
        self.path.write_bytes(saved)
        with safe_open(self.path, "numpy") as file:
            self.id = file.metadata()["sha256"]

    def tensors(self, step):
        new, ids = derives(100 + step).state_dict(), torch.tensor([step % 9, 0, 5])
        rows = {f"tables.{n}.weight:rows": new[f"tables.{n}.weight"][ids] for n in (0, 1)}
        whole = {} if step % 3 else {"norm.weight": new["norm.weight"]}
        return rows | {name.replace(":rows", ":ids"): ids.clone() for name in rows} | whole

    def model(self, steps):
        weights = (model := derives()).state_dict()
        for tensors in map(self.tensors, range(1, steps + 1)):
            for name, weight in weights.items():
                weight[tensors.get(f"{name}:ids", ...)] = tensors.get(
                    f"{name}:rows", tensors.get(name, weight)
                )
        return model

    def drop(self, step, label=None, tensors=None, **metadata):
        own = {"format": "fusion-backend-delta", "model": self.id, "sequence": str(step)}
        path = self.path.with_name(f"m.{label or step}.delta")
        save_file(tensors or self.tensors(step), path.with_suffix(".tmp"), own | metadata)
        return path.with_suffix(".tmp").replace(path)


@pytest.fixture
def trainer(tmp_path, saved):
    return Trainer(tmp_path, saved)


def following(trainer):
    fast = fb.load(trainer.path)
    return fast, Deltas("m", trainer.path, fast)


def test_deltas_are_applied_by_number_and_not_by_name(trainer):
    for step in range(1, 12):
        trainer.drop(step)
    trainer.drop(12).rename(trainer.path.with_name("m.other.12.delta"))  # another model's name
    fast, deltas = following(trainer)
    deltas.catch_up()
    assert (deltas.sequence, deltas.results) == (11, {"applied": 11})
    assert_answers(fast, trainer.model(11), IDS)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


ONE_ROW = {f"{TABLE}:rows": torch.ones(1, 32)}


@pytest.mark.parametrize(
    ("drop", "result", "cause"),
    [
        (lambda t: cut_short(t.drop(2)), "unreadable", "it is truncated"),
        (lambda t: t.drop(2).write_bytes(b""), "unreadable", "it has 0 bytes"),
        (lambda t: t.drop(2, format="pt"), "unreadable", "lacks format="),
        (lambda t: t.drop(2, sequence="two"), "unreadable", "its sequence is 'two'"),
        (lambda t: t.drop(2, tensors=ONE_ROW), "unreadable", "lacks the tensor 'tables.0.weight:i"),
        (lambda t: t.drop(2, model="0" * 64), "foreign", "it is for 000"),
        (lambda t: t.drop(1, "again", t.tensors(7)), "repeated", "number 1 was applied before"),
        (lambda t: t.drop(3), "out_of_order", "it is number 3, and waits for 2"),
        (
            lambda t: t.drop(2, None, t.tensors(3) | ONE_ROW | {f"{TABLE}:ids": torch.tensor([9])}),
            "invalid",
            "id 9 is outside table",
        ),
    ],
)
def test_a_bad_delta_is_logged_and_counted_once(trainer, caplog, drop, result, cause):
    fast, deltas = following(trainer)
    trainer.drop(1)
    deltas.catch_up()
    drop(trainer)
    for _ in range(3):
        deltas.catch_up()
    assert deltas.results == {"applied": 1, result: 1}
    assert caplog.text.count(cause) == 1
    assert_answers(fast, trainer.model(1), IDS)

    trainer.drop(2)
    deltas.catch_up()
    assert deltas.sequence == (3 if result == "out_of_order" else 2)
    assert_answers(fast, trainer.model(deltas.sequence), IDS)


def test_a_delta_that_is_still_being_written_is_no_fault(trainer):
    _, deltas = following(trainer)
    cut_short(trainer.drop(1))
    deltas.catch_up()
    trainer.drop(1)
    deltas.catch_up()
    assert deltas.results == {"applied": 1}


def update(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["update", *map(str, arguments)])
    return ended.value.code


def test_a_file_with_deltas_written_into_it_takes_the_next(trainer, monkeypatch):
    files = [trainer.drop(step) for step in (3, 1, 2, 4)]
    with monkeypatch.context() as patch:
        patch.setenv("FUSION_SUBGRAPH_BACKEND", "NONE")
        assert update(trainer.path, *files[1:3]) == update(trainer.path, *files[:3]) == 0
    fast, deltas = following(trainer)
    assert not fast.report().torch_ops
    assert_answers(fast, trainer.model(3), IDS)
    deltas.catch_up()
    assert (deltas.sequence, deltas.results) == (4, {"applied": 1})
    assert_answers(fast, trainer.model(4), IDS)


def test_new_weights_make_a_model_that_old_deltas_do_not_fit(trainer, tmp_path):
    save_file(derives(2).state_dict(), weights := tmp_path / "new.safetensors")
    assert update(trainer.path, trainer.drop(1)) == update(trainer.path, weights) == 0
    fast, deltas = following(trainer)
    deltas.catch_up()
    assert deltas.results == {"foreign": 1}
    assert_answers(fast, derives(2), IDS)


def test_the_command_leaves_the_file_as_it_was_on_any_fault(trainer, saved, capsys):
    first, unknown = trainer.drop(1), trainer.drop(2, tensors={"gian": torch.ones(4, 4)})
    faults = {
        "delta 2 is missing before": [first, trainer.drop(3)],
        "are both number 1": [first, trainer.drop(1, "again")],
        "is for the model 000": [trainer.drop(1, "foreign", model="0" * 64)],
        "m.2.delta: the model has no weight 'gian'": [first, unknown],
        "No such file": ["absent.safetensors"],
        "either weights or .delta files": [first, "new.safetensors"],
    }
    for cause, files in faults.items():
        assert update(trainer.path, *files) in (1, 2)
        assert cause in capsys.readouterr().err
    assert trainer.path.read_bytes() == saved


@pytest.mark.slow
def test_two_workers_follow_in_order_and_so_do_their_successors(trainer):
    ids, seen = IDS.numpy(), []
    answers = np.stack([eager(trainer.model(steps), ids) for steps in range(6)])

    def steps_served(connection=None, _=None):
        errors = abs(answers - server.infer("m", connection, ids=ids)).reshape(6, -1).max(1)
        assert errors.min() < 1e-5
        seen.append(errors.argmin())
        return seen[-1]

    def settles_on(steps):
        wait_until(lambda: server.metric("last_delta", model="m").value == steps)
        assert {steps_served() for _ in range(20)} == {steps}

    trainer.drop(1)
    with Server(trainer.path, "--workers", 2) as server:
        with server.under_load(steps_served):
            settles_on(1)
            trainer.drop(3)
            server.wait_for("waits for 2", times=2)
            assert server.metric("deltas_total", result="out_of_order").value == 1
            settles_on(1)
            trainer.drop(2)
            settles_on(3)
        assert server.metric("model_info").labels["id"] == trainer.id
        for worker in server.workers:
            worker.kill()
        server.wait_for("Another takes its place", times=2)
        settles_on(3)

        seen.clear()
        with server.under_load(steps_served):
            assert update(trainer.path, *trainer.path.parent.glob("*.delta")) == 0
            trainer.drop(4)
            wait_until(lambda: server.metric("model_loads_total", result="ok").value == 2)
            trainer.drop(5)
            settles_on(5)
        assert min(seen) >= 3
    with Server(trainer.path) as server:
        assert steps_served() == 5
