"""What only a process of its own can show."""

import os
import subprocess
import sys

import pytest

from fusion_backend import native

PRELUDE = """
import os, sys
import numpy as np
from fusion_backend import native

def window(slot):
    return slot, 0, "float32", (999,), (1,)

negate = native.Formula(["float32"], [("neg", "float32", (0,), ())])
step = native.elementwise(negate, [window(0)], window(1), 3)
ports = [(0, "float32", (999,))], [(1, "float32", (999,))]
plan = native.Plan([step], *ports, {}, {}, native.Arenas())
x = np.arange(999, dtype=np.float32)

def works():
    return (plan.run([x], False)[0] == -x).all()
"""


def output_of(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_runs_without_importing_torch():
    assert output_of("print(works(), 'torch' in sys.modules)") == "True False"


def test_runs_on_fewer_threads_than_it_asked_for():
    assert output_of("print(works())", OMP_THREAD_LIMIT="2") == "True"


def test_both_sides_of_a_fork_work():
    script = """
import signal, warnings
warnings.simplefilter("ignore")
works()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if works() else 1)
print(os.wait()[1], works())
"""
    assert output_of(script) == "0 True"


def test_exit_while_a_daemon_thread_is_in_a_call():
    script = """
import threading
started = threading.Event()
def spin():
    while works():
        started.set()
threading.Thread(target=spin, daemon=True).start()
print(started.wait())
"""
    assert output_of(script) == "True"


@pytest.mark.slow
def test_torch_without_the_exchange_api_shares_one_openmp():
    script = """
import torch
torch.Tensor.__dlpack_c_exchange_api__ = None
given = torch.nn.Parameter(torch.randn(999, 2))[:, 0]
with open("/proc/self/maps") as maps:
    libraries = {line.split()[-1] for line in maps if "libgomp.so" in line}
print(torch.equal(plan.run([given], True)[0], -given), len(libraries))
"""
    assert output_of(script) == "True 1"


@pytest.mark.parametrize(("limit", "count"), [("SSE41", 1), ("avx2", 2)])
def test_onednn_limit_caps_the_instruction_set(limit, count):
    expected = native.available_isas()[:count]
    found = output_of("print(*native.available_isas(), native.isa())", ONEDNN_MAX_CPU_ISA=limit)
    assert found.split()[: len(expected)] == expected
    assert len(found.split()) <= count + 1


def test_unknown_instruction_set():
    with pytest.raises(ValueError, match="'neon' is not available"):
        native.set_isa("neon")
