"""Torch's private names are used in one module, and a missing one is a clear error."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusion_backend as fb
from fusion_backend._util import torch_internals

ROOT = Path(__file__).parents[1]
TESTED = "tested with: torch 2.13 or 2.14"
PRIVATE_PATH = re.compile(r"torch(\.\w+)*\.(_[^_]|experimental\b)")
SYMBOLIC_ATTRIBUTE = re.compile(r".*\.node\.(expr|hint|pytype|shape_env)")
OBJECTS = (torch.empty(0), torch.UntypedStorage(), torch.nn.Module(), torch.ops.aten.relu.default)
PRIVATE_ATTRIBUTES = {name for x in OBJECTS for name in dir(x) if re.match("_[^_]", name)}


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def private_uses(tree, ours):
    """Imports, dotted names and strings that are private paths, and torch's own attributes."""
    for node in ast.walk(tree):
        paths = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths = [node.value]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            is_torchs = node.attr in PRIVATE_ATTRIBUTES and node.attr not in ours
            if is_torchs or SYMBOLIC_ATTRIBUTE.fullmatch(paths[0]):
                yield paths.pop()
        yield from filter(PRIVATE_PATH.match, paths)


def test_no_other_module_uses_a_private_name():
    files = [*ROOT.glob("fusion_backend/**/*.py"), *ROOT.glob("patterns/fusion_patterns/*.py")]
    trees = {x: ast.parse(x.read_bytes()) for x in files if x.name != "torch_internals.py"}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    assert [(x.name, use) for x, tree in trees.items() for use in private_uses(tree, ours)] == []


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch.fx.experimental.symbolic_shapes import ShapeEnv",
        "torch._C.TensorBase",
        "mock.patch('torch._refs.view', other)",
        "operator._schema",
        "size.node.hint",
    ],
)
def test_the_search_finds_a_planted_use(line):
    assert list(private_uses(ast.parse(line), ours=set()))


def test_this_torch_has_every_name():
    assert all(getattr(torch_internals, name) is not None for name in torch_internals._PATHS)


def test_docs_name_the_tested_versions():
    versions = " and ".join(torch_internals.TESTED_VERSIONS)
    assert f"tested with torch {versions}." in (ROOT / "docs/limits.md").read_text("utf-8")


@pytest.mark.parametrize(
    "path",
    [
        "torch._refs._reshape_view_helper_core_alg",
        "torch._meta_registrations.pooling_output_shape_pad_lr",
    ],
)
def test_capture_names_a_missing_function_and_the_tested_versions(monkeypatch, path):
    monkeypatch.delattr(path)
    with pytest.raises(fb.FusionError, match=f"has no {path}, .*{TESTED}"):
        fb.capture(torch.relu, torch.randn(2, 3))


def test_missing_module_or_attribute_is_the_same_error(monkeypatch):
    monkeypatch.setitem(torch_internals._PATHS, "compile_lock", "torch._moved.compile_lock")
    with pytest.raises(fb.FusionError, match=f"has no torch._moved.compile_lock, .*{TESTED}"):
        from fusion_backend._util.torch_internals import compile_lock  # noqa: F401
    with pytest.raises(fb.FusionError, match=f"has no Tensor._schema, .*{TESTED}"):
        torch_internals.schema_of(torch.empty(0))


def test_running_a_node_in_torch_does_not_import_dynamo(tmp_path):
    fast = fb.optimize(lambda x: x.erfinv(), torch.rand(2, 3))
    assert fast.report().torch_ops
    fast.save(path := tmp_path / "model.fused")
    program = f"""
import sys, numpy, fusion_backend as fb
fb.load({str(path)!r})(numpy.zeros((2, 3), "float32"))
assert "torch" in sys.modules and not {{"torch._dynamo", "sympy"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
