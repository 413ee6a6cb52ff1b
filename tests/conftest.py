import gc
import os
from collections import Counter

import pytest

# Threads that spin while they wait take minutes from a suite that shares its cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sampled(n)`, all but every nth case are slow."""
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            if seen[item.function] % marker.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_collection_finish():
    """Else each full collection of garbage walks the million objects of torch and its like."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def self_checks():
    """A rewrite that breaks a graph, or a step that writes beside its buffers, fails any test."""
    from fusion_backend.runtime import memory, rewrites

    rewrites.VERIFY = True
    memory.GUARD_BYTES = memory.ALIGNMENT


@pytest.fixture(autouse=True)
def same_start(monkeypatch):
    """The same random numbers, and none of the caller's options but the choice of library."""
    import torch

    from fusion_backend.config import SETTINGS

    torch.manual_seed(0)
    for setting in SETTINGS:
        for variable in setting.variables if setting.name != "onednn_library" else ():
            monkeypatch.delenv(variable, raising=False)


@pytest.fixture(autouse=True)
def same_rules(monkeypatch):
    """On any processor the rules choose the kernels, and not a measurement."""
    from fusion_backend.runtime import processor

    monkeypatch.setattr(
        processor, "features", lambda found=processor.features: found() | {"measured"}
    )


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers is gone after it."""
    from fusion_backend.subgraph import registry

    registry.list_backends()
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
