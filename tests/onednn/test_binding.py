import ctypes.util
import gc
import os
import shutil
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fusion_backend import onednn
from fusion_backend.errors import FusionError
from fusion_backend.native import _core
from fusion_backend.onednn import Arg, Binary, Eltwise, Sum, Window, post_op_arg


@pytest.fixture
def library():
    return onednn.load(os.environ.get("FUSION_ONEDNN_LIBRARY")) or pytest.skip("no oneDNN")


def run(library, implementation, source, weights, out, others=None):
    packed = library.pack(weights.numpy(), implementation.layout(Arg.WEIGHTS), threads=2)
    arrays = {Arg.SRC: source.numpy(), Arg.WEIGHTS: packed, Arg.DST: out.numpy()}
    arrays |= {arg: tensor.numpy() for arg, tensor in (others or {}).items()}
    implementation.create().execute(arrays)
    return out


def test_the_library_is_loaded_once_and_describes_itself(library):
    assert onednn.load(library.path) is library
    assert library.version.startswith("3.")
    assert library.isa
    assert not library.isa.startswith("cpu_isa")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FusionError, match=r"cannot be loaded from .*absent\.so"):
        onednn.load(str(tmp_path / "absent.so"))


def test_another_kind_of_library_is_refused():
    with pytest.raises(FusionError, match="is not oneDNN 3"):
        onednn.load(ctypes.util.find_library("m"))


def test_an_old_cxx_library_gets_the_way_out(monkeypatch):
    def fail(path):
        raise OSError("libstdc++.so.6: version `CXXABI_1.3.15' not found")

    monkeypatch.setattr(ctypes, "CDLL", fail)
    with pytest.raises(FusionError, match=r"LD_PRELOAD=/env/lib/libstdc\+\+\.so\.6"):
        onednn.load("/env/lib/libdnnl.so.3")


def test_a_second_library_is_refused(library, tmp_path):
    with pytest.raises(FusionError, match="already uses"):
        onednn.load(shutil.copy(library.path, tmp_path))


def test_layouts_compare_by_value(library):
    layout = library.strided((3, 4))
    assert (layout.shape, layout.strides, layout.nbytes) == ((3, 4), (4, 1), 48)
    assert {layout: 1}[library.strided((3, 4), (4, 1))] == 1
    assert layout != library.strided((3, 4), (1, 3))
    assert layout != library.strided((3, 4), dtype="int32")


def test_a_handle_is_destroyed_with_its_owner(library):
    layout = library.strided((3, 4))
    handle = weakref.ref(layout.handle)
    del layout
    gc.collect()
    assert handle() is None


def test_inner_product_with_each_kind_of_post_op(library):
    x, w, b = torch.randn(5, 70), torch.randn(70, 33).T, torch.randn(33)
    old, factor = torch.randn(5, 33), torch.randn(1, 33)
    post_ops = [Sum(), Eltwise("tanh"), Binary("mul", library.strided((1, 33)))]
    layouts = library.strided((5, 70)), library.any_layout((33, 70)), library.strided((33,))
    first = next(library.inner_product(*layouts, library.strided((5, 33)), post_ops, threads=2))
    others = {Arg.BIAS: b, post_op_arg(2, Arg.SRC_1): factor}
    expected = (F.linear(x, w, b) + old).tanh() * factor
    torch.testing.assert_close(run(library, first, x, w, old, others), expected, atol=1e-4, rtol=0)


def test_every_implementation_of_a_matmul_agrees_and_the_last_is_the_reference(library):
    a, b = torch.randn(2, 5, 7), torch.randn(2, 7, 3)
    layouts = library.strided(a.shape), library.strided(b.shape), None, library.strided((2, 5, 3))
    implementations = list(library.matmul(*layouts, threads=1))
    assert not implementations[0].is_reference
    assert implementations[-1].is_reference
    for implementation in implementations:
        torch.testing.assert_close(run(library, implementation, a, b, torch.empty(2, 5, 3)), a @ b)


def test_convolution(library):
    x, w = torch.randn(2, 4, 9, 8), torch.randn(6, 4, 3, 2)
    geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    expected = F.conv2d(x, w, **geometry)
    layouts = library.strided(x.shape), library.any_layout(w.shape), None
    window = Window((2, 1), (1, 2), (1, 0), (1, 0))
    implementations = library.convolution(
        *layouts, library.strided(expected.shape), window=window, threads=2
    )
    actual = run(library, next(implementations), x, w, torch.empty(expected.shape))
    torch.testing.assert_close(actual, expected)


def test_shapes_that_do_not_fit_have_no_implementation(library):
    layouts = library.strided((2, 3)), library.strided((4, 5)), None, library.strided((2, 5))
    assert list(library.matmul(*layouts, threads=1)) == []


def test_the_thread_count_is_restored(library):
    before = _core.max_threads()
    square = library.strided((8, 8))
    next(library.matmul(square, square, None, square, threads=before + 1)).create()
    assert _core.max_threads() == before


def test_a_buffer_that_is_too_small_is_refused(library):
    square = library.strided((8, 8))
    primitive = next(library.matmul(square, square, None, square, threads=1)).create()
    whole, part = np.zeros(64, np.float32), np.zeros(63, np.float32)
    with pytest.raises(ValueError, match="256 contiguous bytes"):
        primitive.execute({Arg.SRC: whole, Arg.WEIGHTS: whole, Arg.DST: part})
