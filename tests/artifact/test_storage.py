"""Writing a file, and what a loaded model's memory has to do with it."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend import api, artifact
from tests.artifact.ranker import columns


def test_failed_write_leaves_the_old_file_and_nothing_else(saved, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model.fused").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.fused"):
        fb.load(saved).save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_replacing_keeps_the_link_and_the_mode_and_spares_a_reader(saved, tmp_path):
    (path := tmp_path / "v1.fused").write_bytes(b"old")
    path.chmod(0o640)
    (link := tmp_path / "latest.fused").symlink_to(path)
    with path.open("rb") as reader:
        fb.load(saved).save(link)
        assert reader.read() == b"old"
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (0o640, saved.read_bytes())


def test_only_a_file_is_replaced(saved, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(fb.ArtifactError, match="other than a file"):
        fb.load(saved).save(pipe)
    assert pipe.is_fifo()
    with pytest.raises(FileNotFoundError, match=r"absent/model\.fused"):
        fb.load(saved).save(tmp_path / "absent" / "model.fused")


def load_shared(path):
    with open(artifact.seal(path), "rb") as sealed:
        with pytest.raises(PermissionError):
            os.ftruncate(sealed.fileno(), 0)
        return api.load_file(path, {}, sealed.fileno())


@pytest.mark.parametrize("load", [fb.load, load_shared])
def test_model_outlives_what_is_done_to_its_file(ranker, saved, tmp_path, load):
    path = shutil.copy(saved, tmp_path)
    loaded = load(path)
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path)))
        file.flush()
        torch.testing.assert_close(loaded(columns(2)).score, ranker(columns(2)).score)
        file.truncate(0)
        torch.testing.assert_close(loaded(columns(5)).score, ranker(columns(5)).score)
    assert artifact.summary(loaded.symbol).checksum.encode() in saved.read_bytes()[:128]


def test_only_a_sealed_copy_is_mapped(saved):
    with saved.open("rb") as file, pytest.raises(fb.ArtifactError, match="not a sealed copy"):
        api.load_file(saved, {}, file.fileno())


WORKER = """
import sys, numpy as np
from fusion_backend import api, artifact
model = api.load_file("tables", {"threads": 1}, int(sys.argv[1]))
for ids in np.arange(0, int(sys.argv[2]), 4).reshape(-1, 1024):  # several on every page
    total = model(ids).sum()
print(total, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_four_workers_share_a_gigabyte_of_tables(tmp_path):
    rows, width = 1 << 22, 64
    table = nn.Embedding.from_pretrained(torch.ones(1, 1).expand(rows, width))
    fb.optimize(table, torch.arange(3)).save(path := tmp_path / "tables.fused")
    with contextlib.ExitStack() as stack:
        sealed = stack.enter_context(open(artifact.seal(path), "rb")).fileno()
        path.unlink()
        command = [sys.executable, "-c", WORKER, str(sealed), str(rows)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [sealed]}
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        assert [float(worker.stdout.readline()) for worker in workers] == [1024 * width] * 4
        held = sum(psutil.Process(worker.pid).memory_full_info().pss for worker in workers)
    print(f"{held / (4 * rows * width):.2f} times the tables")
    assert 4 * rows * width <= held <= 1.3 * 4 * rows * width
