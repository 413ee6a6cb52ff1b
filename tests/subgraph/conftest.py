import pytest

from fusion_backend.subgraph import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers is gone after it."""
    registry.list_backends()
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
