"""Each way of docs/install.md, from the last commit, in a new environment outside the checkout."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import pytest

from tests.artifact.ranker import Ranker, columns
from tests.helpers import randomise

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git clone"),
]


def environment(**changes):
    inherited = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    return inherited | {name: str(x) for name, x in changes.items()}


def run(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    """It is built from the sdist, which lies beside it."""
    run("make", "wheel", f"PYTHON={sys.executable}", cwd=clone)
    (found,) = clone.glob("dist/*.whl")
    return found


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # torch is most of a gigabyte


def install(folder, *sources, **variables):
    if not (folder / "env").exists():
        run(sys.executable, "-m", "venv", "env", cwd=folder)
    options = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
    run("env/bin/pip", "install", *options, *sources, cwd=folder, **variables)


def check_demo(folder, **variables):
    shown = run("env/bin/fusion-backend", "demo", cwd=folder, **variables).stdout
    assert "sg_onednn_fully_connected" in shown


def test_wheel_has_every_file_of_the_packages_but_the_cpp(clone, wheel):
    tracked = run("git", "ls-files", "fusion_backend", "patterns", cwd=clone).stdout.split()
    expected = {x.removeprefix("patterns/") for x in tracked if not x.endswith((".h", ".cpp"))}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {x for x in archive.namelist() if ".dist-info" not in x}
        shipped = {x for x in shipped if not x.endswith((".so", "/"))}
    assert shipped == expected
    assert {"fusion_backend/py.typed", "fusion_patterns/py.typed"} <= shipped


def test_wheel_is_manylinux_and_bundles_no_library(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (extension,) = (name for name in archive.namelist() if ".so" in name)
        assert b"libgomp.so.1\0" in archive.read(extension)
    assert "manylinux" in wheel.name


def test_under_target_the_lack_of_onednn_is_explained_and_the_advice_works(wheel, folder):
    (server,) = wheel.parent.glob("server/*.whl")
    install(folder, server, "--target", "there")
    (folder / "x.json").write_text(json.dumps({k: x.tolist() for k, x in columns(3).items()}))
    model = ROOT / "tests/artifact/version-1.fused"
    command = ["env/bin/python", "-m", "fusion_backend", "run", model, "x.json"]
    run(*command, cwd=folder, PYTHONPATH="there")  # on our own kernels
    facts = json.loads(run(*command[:3], "info", "--json", cwd=folder, PYTHONPATH="there").stdout)
    said = facts["onednn_choice"]["why"]
    advice = re.search(r"Run `(.*)`, and set (\w+)=(\S+)", said)
    assert advice, said
    run(*f"env/bin/{advice[1]}".split(), cwd=folder)
    run(*command, cwd=folder, PYTHONPATH="there", **{advice[2]: advice[3]})


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_source_installs_and_runs_the_demo(clone, wheel, folder, source):
    (sdist,) = wheel.parent.glob("*.tar.gz")
    install(folder, sdist if source == "sdist" else f"git+file://{clone}")
    check_demo(folder)


PROGRAM = """
import torch, fusion_backend as fb
model = torch.nn.Sequential(*(torch.nn.Linear(*n) for n in [(4, 9), (9, 4), (4, 40)]))
fast = fb.optimize(model, x := torch.randn(3, 4))
torch.testing.assert_close(fast(x), model(x))
print(*sorted(fast.symbol.op_counts()))
"""


def test_wheel_needs_no_compiler_and_takes_plugins(clone, wheel, folder):
    nothing_on_the_path = {"PATH": folder / "env/bin", "CC": "false", "CXX": "false"}
    install(folder, wheel, **nothing_on_the_path)
    check_demo(folder, **nothing_on_the_path)

    broken = shutil.copytree(clone / "examples/plugin", folder / "broken")
    project = broken / "pyproject.toml"
    project.write_text(re.sub("merged.layers", "broken", project.read_text()))
    (broken / "fusion_broken.py").write_text("import a_library_that_is_absent")
    install(folder, clone / "examples/plugin", broken)
    chosen = {"FUSION_SUBGRAPH_BACKEND": "MERGE_LAYERS,ONEDNN"}
    done = run("env/bin/python", "-c", PROGRAM, cwd=folder, **chosen)
    assert done.stdout.split() == ["sg_merged_layers", "sg_onednn_fully_connected"]
    assert re.search("plugin 'broken' is left out.*a_library_that_is_absent", done.stderr)


def test_servers_wheel_serves_with_no_torch_and_writes_nothing_at_home(clone, wheel, folder):
    page = (clone / "docs/install.md").read_text(encoding="utf-8")
    installing, serving = re.findall("```sh\n(.*?)```", page, re.DOTALL)[-1].splitlines()
    (folder / "dist").symlink_to(wheel.parent)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    shutil.copy(clone / "tests/artifact/version-1.fused", folder / "minilm.fused")
    run("sh", "-ec", f"env/bin/{installing}", cwd=folder)
    assert not list(folder.glob("env/lib/*/site-packages/torch*"))

    (home := folder / "home").mkdir(mode=0o555)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    inputs = [
        {"name": f"columns.{name}", "shape": x.shape, "datatype": datatype, "data": x.tolist()}
        for (name, x), datatype in zip(columns(3).items(), ["INT64", "FP32"], strict=True)
    ]
    url, body = f"http://127.0.0.1:{port}/v2/models/minilm/infer", json.dumps({"inputs": inputs})
    command = f"env/bin/{serving}".replace("8000", str(port)).split()
    with subprocess.Popen(command, cwd=folder, env=environment(HOME=home)) as server:
        try:
            score = answer(server, url, body)["outputs"][0]["data"]
        finally:
            server.terminate()
    eagers = randomise(Ranker())(columns(3)).score.flatten().tolist()
    assert score == pytest.approx(eagers, abs=1e-5)
    assert not list(home.iterdir())


def answer(server, url, body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            with direct.open(url, body.encode()) as response:
                return json.load(response)
        except OSError as error:
            if getattr(error, "code", 503) != 503:
                raise
            time.sleep(0.2)
    pytest.fail(f"the server ended with {server.returncode}")
