import sys

import pytest
import torch

import fusion_backend as fb
from fusion_backend.cli import main
from tests.cli import recipes


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in this process and in `tmp_path`. Gives its exit code, output and errors."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The path of a recipe's model, fused and saved."""
    folder = tmp_path_factory.mktemp("saved")

    def saved(name):
        if not (path := folder / f"{name}.fused").exists():
            fb.optimize(*getattr(recipes, name)()).save(path)
        return path

    return saved
