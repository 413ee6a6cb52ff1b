import json

import pytest
import torch
from torch import nn

from fusion_backend.runtime import tuner
from fusion_backend.runtime.choice_file import ChoiceFile
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.lowering.layers import panels, primitives, winograd
from tests.runtime.lowering.layers.support import check, steps

X = torch.randn(6, 16)


@pytest.fixture
def tuned(tmp_path):
    model = nn.Sequential(nn.Linear(16, 24), nn.ReLU())
    return lambda x=X, **options: check(
        model, x, **{"tune": True, "cache_dir": tmp_path, **options}
    )


@pytest.fixture
def clock(monkeypatch):
    """Lets a test say which kernel measures fastest. The plans still run."""

    class Clock:
        fastest, measurements = "own", 0

    def measure(plans, original=tuner.measure):
        assert all(seconds > 0 for seconds in original(plans).values())
        Clock.measurements += 1
        return {name: 1 if name.startswith(Clock.fastest) else 2 for name in plans}

    monkeypatch.setattr(tuner, "measure", measure)
    return Clock


@pytest.mark.parametrize(("fastest", "step"), [("own", "linear"), ("inner", "inner_product")])
def test_the_fastest_wins_and_is_remembered(tuned, clock, fastest, step):
    clock.fastest = fastest
    assert steps(tuned())[0].startswith(step)
    clock.fastest = "neither"
    assert steps(tuned(torch.randn(7, 16)))[0].startswith(step)
    assert clock.measurements == 1
    tuned(torch.randn(70, 16))
    assert clock.measurements == 2


def test_choices_belong_to_a_thread_count(library, tmp_path):
    ChoiceFile(tmp_path, library, 1).add({"a": "own"})
    ChoiceFile(tmp_path, library, 1).add({"b": "own"})
    assert ChoiceFile(tmp_path, library, 1).read() == {"a": "own", "b": "own"}
    assert ChoiceFile(tmp_path, library, 2).read() == {}


@pytest.mark.parametrize(
    "damage", [b"\xff{", b"[1]", b"[" * 100_000, "no such kernel", [7]], ids=range(5)
)
def test_a_damaged_cache_is_measured_again(tuned, clock, tmp_path, damage):
    tuned()
    (path,) = tmp_path.iterdir()
    good = json.loads(path.read_text())
    path.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(dict.fromkeys(good, damage)).encode()
    )
    tuned()
    assert clock.measurements == 2
    assert json.loads(path.read_text()) == good


def test_a_cache_that_cannot_be_written_is_a_warning(tuned, tmp_path, caplog):
    (tmp_path / "file").touch()
    tuned(cache_dir=tmp_path / "file" / "below")
    assert "cannot be kept" in caplog.text


def test_past_the_budget_the_rules_choose(tuned, clock, monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 0)
    assert steps(tuned()) == steps(tuned(tune=False))
    assert clock.measurements == 0
    assert not list(tmp_path.iterdir())


def test_a_terminal_gets_a_progress_bar(tuned, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    tuned()
    assert "Tuning kernels" in capsys.readouterr().err


def test_convolutions_keep_no_weights_of_a_loser(tmp_path, clock, monkeypatch):
    contexts = []
    monkeypatch.setattr(
        Context, "cached", lambda *args, f=Context.cached: contexts.append(args[0]) or f(*args)
    )
    clock.fastest = "direct"
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 1))
    check(model, torch.randn(1, 32, 14, 14), tune=True, cache_dir=tmp_path)
    kinds = {key[0] for key in contexts[-1]._cache if isinstance(key, tuple)}
    assert clock.measurements == 2
    assert primitives._pack in kinds
    assert not kinds & {winograd._transform, panels._pack}
