import pytest
import torch

import fusion_backend as fb
from tests.artifact.ranker import Ranker, columns
from tests.helpers import randomise


@pytest.fixture(scope="session")
def ranker():
    return randomise(Ranker())


@pytest.fixture(scope="session")
def captured(ranker):
    torch.manual_seed(0)
    return fb.capture(ranker, columns(3))


@pytest.fixture(scope="session")
def saved(captured, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "ranker.fused"
    captured.bind(backend="ONEDNN").save(path)
    return path
