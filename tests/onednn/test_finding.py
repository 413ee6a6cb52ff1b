"""Which library is chosen, among small stand-ins that the real loader opens."""

import json
import os
import subprocess
import sys

import pytest

from fusion_backend.errors import FusionError
from fusion_backend.onednn import api, finding

SHARED_OPENMP = "int omp_get_max_threads(void); int threads(void) { return omp_get_max_threads(); }"
OWN_OPENMP = "int omp_get_max_threads(void) { return 1; }"


def stand_in(prefix, minor=9, runtime=api.OPENMP_RUNTIME, openmp=SHARED_OPENMP):
    version = (
        f"struct {{ int v[3]; char* hash; int runtime; }} v = {{3, {minor}, 0, 0, {runtime}}};"
    )
    others = "".join(f"void dnnl_{x}(void) {{}}" for x in api._SIGNATURES if x != "version")
    source = f"static {version} void* dnnl_version(void) {{ return &v; }} {others} {openmp}"
    (path := prefix / "lib/libdnnl.so.3").parent.mkdir(parents=True)
    command = ["cc", "-shared", "-fPIC", "-fopenmp", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """With `tmp_path` as the conda environment, and no library of the system's."""
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(finding, "_on_the_loaders_path", lambda: None)

    def choose(wheel=__file__):
        monkeypatch.setattr(finding, "_wheel_library", lambda: wheel)
        return finding.choose.__wrapped__()

    return choose


def test_a_newer_library_of_the_conda_environment_beats_the_wheels(choose, tmp_path):
    assert choose().path == __file__
    assert choose(wheel=None).path is None
    path = stand_in(tmp_path)
    assert choose() == (path, "it is the conda environment's, and is newer than the wheel's", ())


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        ({"minor": 2}, "is no newer than the wheel's"),
        ({"minor": 1}, "3.2 or a later 3.x is needed"),
        ({"runtime": 4}, "was not built for OpenMP"),
        ({"openmp": OWN_OPENMP}, "runs on the OpenMP of"),
    ],
)
def test_others_are_passed_over_with_a_reason(choose, tmp_path, build, reason):
    stand_in(tmp_path, **build)
    path, _, (passed_over,) = choose()
    assert path == __file__
    assert reason in passed_over


def test_without_the_wheel_one_of_its_version_serves(choose, tmp_path):
    path = stand_in(tmp_path, minor=2)
    assert choose(wheel=None).path == path


def test_a_named_library_on_another_openmp_is_refused(tmp_path):
    with pytest.raises(FusionError, match=r"runs on the OpenMP of .*libdnnl.*process on .*omp"):
        finding.open_library(stand_in(tmp_path, openmp=OWN_OPENMP))


def test_the_systems_is_found_behind_a_broken_one_of_conda(tmp_path):
    path = stand_in(tmp_path / "system")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libdnnl.so.3").write_text("damaged")
    env = os.environ | {"LD_LIBRARY_PATH": os.path.dirname(path), "CONDA_PREFIX": str(tmp_path)}
    script = (
        "import json, sys; from fusion_backend import onednn; "
        "sys.prefix = ''; print(json.dumps(onednn.choose()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=env)
    chosen, why, (passed_over,) = json.loads(printed)
    assert chosen == os.path.realpath(path)
    assert why.startswith("it is the system's")
    assert "cannot be loaded" in passed_over
