import pytest

from fusion_backend.calling.text import TASKS
from tests.text.tools import toy


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """A folder with a model for each task, named after it."""
    folder = tmp_path_factory.mktemp("toys")
    for task in TASKS:
        toy(task, hub_name=f"owner/{task}").save(folder / f"{task}.fused")
    return folder
