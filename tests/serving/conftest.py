import pytest

from tests.serving.tools import save_census


@pytest.fixture(scope="session")
def census_files(tmp_path_factory):
    """The bytes of the census model with the weights of seed 0, and of seed 1."""
    folder = tmp_path_factory.mktemp("census")
    for seed in (0, 1):
        save_census(folder / f"{seed}.fused", seed)
    return [(folder / f"{seed}.fused").read_bytes() for seed in (0, 1)]
