"""The NEON kernels, cross-compiled and run under qemu-user, where there is no oneDNN.

The environment and the objects are kept in build/aarch64, so a second run only tests.
"""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import fusion_backend as fb
from tests.helpers import Lambda, randomise
from tests.models import recommenders
from tests.models.tools import text

ROOT = Path(__file__).parents[2]
HOME = ROOT / "build/aarch64"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# Torch is only the kernels' oracle here, and its later wheels for Arm need CUDA's libraries. The
# list is whole, since pip would choose dependencies for this machine.
PACKAGES = (
    "torch==2.9.1 typing-extensions sympy mpmath numpy ml-dtypes!=0.7.0 nanobind setuptools "
    "pytest pytest-timeout pluggy iniconfig packaging pygments"
)
WITHOUT_TORCH = """
import pickle, platform, sys
sys.modules["torch"] = None
import numpy as np
import fusion_backend as fb

fast = fb.load(sys.argv[1], strict=True)
for inputs, expected in pickle.load(open(sys.argv[2], "rb")):
    np.testing.assert_allclose(fast(*inputs), expected, rtol=0, atol=1e-4)
print(platform.machine(), *(step.kernel for step in fast.report().kernels))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(
        not all(map(shutil.which, (COMPILER, EMULATOR, "micromamba"))),
        reason="it needs g++-aarch64-linux-gnu, qemu-user and micromamba",
    ),
]


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python():
    """Runs an aarch64 Python in a copy of the project that is built for it."""
    prefix, site, tree = HOME / "python", HOME / "site", HOME / "tree"
    if not (prefix / "bin/python").exists():
        channel = "--platform", "linux-aarch64", "--channel", "conda-forge"
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, "python=3.11")
    if not site.exists():
        platforms = (f"--platform=manylinux{x}_aarch64" for x in ("2014", "_2_27", "_2_28"))
        options = "--no-deps", "--only-binary=:all:", "--python-version=3.11", *platforms
        run(sys.executable, "-m", "pip", "install", "--target", site, *options, *PACKAGES.split())
    for folder in ("fusion_backend", "patterns", "tests"):
        shutil.rmtree(tree / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy2(ROOT / name, tree)

    inherited = {name: x for name, x in os.environ.items() if not name.startswith("FUSION_")}
    env = inherited | {"CXX": COMPILER, "PYTHONPATH": f"{tree}:{tree / 'patterns'}:{site}"}

    def python(*arguments):
        emulator = EMULATOR, "-L", "/usr/aarch64-linux-gnu"
        return run(*emulator, prefix / "bin/python", *arguments, cwd=tree, env=env)

    python("setup.py", "egg_info", "build_ext", "--inplace")
    return python


def test_kernels(python):
    """Three kinds are left out. The emulator would not run a process that a test starts. A cast of
    float64 that overflows int16 is undefined, and differs from this older torch's. So does
    `grid_sample` at coordinates that are not finite.
    """
    chosen = "not (test_process or (test_casts and float64) or far_outside_and_at_nan)"
    assert " passed" in python("-m", "pytest", "-q", "tests/native", "-k", chosen)


def encoder():
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 80}
    bert = hf.BertModel(hf.BertConfig(vocab_size=100, num_hidden_layers=2, **sizes))
    model = Lambda(lambda ids, mask, bert: bert(ids, mask).pooler_output, bert)
    return model, lambda *size: tuple(text(*size).values())


@pytest.mark.parametrize("build", [recommenders.dlrm, encoder])
@torch.no_grad()
def test_a_saved_model_needs_neither_onednn_nor_torch(python, tmp_path, build):
    model, draw = build()
    fb.optimize(randomise(model), draw(3, 9)).save(tmp_path / "model.fused")
    calls = [draw(*size) for size in ((1, 5), (70, 21))]
    answers = [([x.numpy() for x in inputs], model(*inputs).numpy()) for inputs in calls]
    (tmp_path / "answers").write_bytes(pickle.dumps(answers))
    printed = python("-c", WITHOUT_TORCH, tmp_path / "model.fused", tmp_path / "answers")
    assert printed.startswith("aarch64")
    assert "fully_connected:portable" in printed
