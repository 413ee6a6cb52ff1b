from tests.subgraph.conftest import own_registry  # noqa: F401 (a fixture that every test uses)
