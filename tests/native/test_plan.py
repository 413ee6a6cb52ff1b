import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fusion_backend import native
from tests.native.harness import LAYOUTS, assert_equal, lay_out, name_of

DTYPES = ["float32", "float64", "float16", "bool", "uint8", "int8", "int16", "int32", "int64"]


def window(slot, shape, dtype="float32", offset=0):
    return slot, offset, dtype, shape, torch.empty(shape, device="meta").stride()


def identity(shape, dtype="float32", arenas=None, threads=1):
    """Copies its input to a temporary, and that to its output."""
    first, second, third = (window(slot, shape, dtype) for slot in range(3))
    steps = [native.copy([(first, second)], threads), native.copy([(second, third)], threads)]
    temporaries = {1: (64, 8 * int(np.prod(shape)))}
    ports = [(0, dtype, shape)], [(2, dtype, shape)]
    return native.Plan(steps, *ports, {}, temporaries, arenas or native.Arenas())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 1, 3), (2, 3, 5, 7)], ids=str)
def test_tensors_and_arrays_of_any_strides(shape, dtype):
    plan, values = identity(shape, dtype), torch.randint(3, shape).to(getattr(torch, dtype))
    for x in (lay_out(values, layout) for layout in LAYOUTS):
        for given in (x, x.numpy()):
            assert_equal(plan.run([given], True)[0], values)
            np.testing.assert_array_equal(plan.run((given,), False)[0], x.numpy(), strict=True)


def test_arrays_that_are_reversed_broadcast_or_read_only():
    x = np.arange(30, dtype=np.longlong).reshape(5, 6)
    odd = np.lib.stride_tricks.as_strided(x, (1, 6), (3, 8))
    for given in (x[::-1], x[::-2, ::-1], x.T[::-1], np.broadcast_to(x[0], (4, 6)), odd):
        np.testing.assert_array_equal(identity(given.shape, "int64").run([given], False)[0], given)


def test_bfloat16_is_raw_words_in_numpy():
    x, plan = torch.randn(4).bfloat16(), identity((4,), "bfloat16")
    [words] = plan.run([x], False)
    np.testing.assert_array_equal(words, x.view(torch.uint16).numpy(), strict=True)
    assert_equal(plan.run([words], True)[0], x)


def test_outputs_belong_to_the_caller():
    plan = identity((3,))
    for as_torch in (False, True):
        [first] = plan.run([torch.ones(3)], as_torch)
        [second] = plan.run([torch.zeros(3)], as_torch)
        first += 1
        assert (first.tolist(), second.tolist()) == ([2, 2, 2], [0, 0, 0])


def test_parameters_and_inference_tensors_are_plain():
    with torch.inference_mode():
        frozen = torch.ones(2)
    for x in (frozen, torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True) * 1):
        assert_equal(identity((2,)).run([x], True)[0], torch.ones(2))


class Subclass(torch.Tensor):
    pass


NOT_PLAIN = {
    "subclass": lambda x: x.as_subclass(Subclass),
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
    "nested": lambda x: torch.nested.nested_tensor([x]),
    "negated": torch._neg_view,
    "no memory": lambda x: torch._efficientzerotensor(2),
    "complex": lambda x: x.cfloat(),
    "swapped": lambda x: x.numpy().astype(np.dtype("f4").newbyteorder()),
    "unaligned": lambda x: np.zeros(9, np.uint8)[1:].view(np.float32),
    "masked": lambda x: np.ma.array(x.numpy()),
    "dates": lambda x: np.zeros(2, "datetime64[s]"),
    "list": lambda x: x.tolist(),
    "none": lambda x: None,
}


@pytest.mark.parametrize("kind", NOT_PLAIN)
def test_input_that_is_not_plain(kind):
    plan, cache = identity((2,)), native.PlanCache(4, 100)
    cache.add(plan, (), 0)
    with warnings.catch_warnings(action="ignore"):
        given = NOT_PLAIN[kind](torch.ones(2))
    assert cache.run([given]) is None
    with pytest.raises(TypeError, match="input 0 is not a plain"):
        plan.run([given], True)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], ValueError, "takes 1 inputs, not 0"),
        ([torch.ones(3)], ValueError, r"input 0 must have shape \[2\], not \[3\]"),
        ([torch.ones(2).long()], TypeError, "input 0 must be float32, not int64"),
    ],
)
def test_inputs_that_do_not_match(inputs, error, message):
    with pytest.raises(error, match=message):
        identity((2,)).run(inputs, True)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (window(0, (4,), offset=1), window(1, (4,)), "reads slot 0 up to byte 20 of 16"),
        (window(0, (4,)), window(1, (4,), offset=2), "writes slot 1 up to byte 24 of 16"),
        (window(1, (4,)), window(0, (4,)), "writes slot 0, which is read-only"),
        (window(0, (4,)), window(2, (4,)), "writes slot 2, which is read-only"),
        (window(0, (4,)), window(3, (4,)), "not aligned"),
        (window(9, (4,)), window(1, (4,)), "slot 9, which has no place"),
    ],
)
def test_window_that_its_slot_does_not_allow(source, target, message):
    ports = [(0, "float32", (4,))], [(1, "float32", (4,))]
    places = {2: np.frombuffer(bytes(16), np.float32)}, {3: (2, 16)}
    with pytest.raises(ValueError, match=message):
        native.Plan([native.copy([(source, target)], 1)], *ports, *places, native.Arenas())


def test_slot_with_two_places():
    with pytest.raises(ValueError, match="two places"):
        native.Plan([], [(0, "bool", ())], [], {}, {0: (0, 1)}, native.Arenas())


def test_running_out_of_memory_is_an_error():
    huge = [(0, "uint8", (2**55,))]
    for outputs, temporaries in [(huge, {}), ([], {0: (0, 2**55)})]:
        plan = native.Plan([], [], outputs, {}, temporaries, native.Arenas())
        with pytest.raises(MemoryError):
            plan.run([], True)
    with pytest.raises(MemoryError):
        native.allocate(2**55)


@pytest.mark.parametrize("size", [0, 100, 5_000_001])
def test_allocate(size):
    memory = native.allocate(size)
    memory[:] = 7
    assert (memory.dtype, memory.sum(), memory.ctypes.data % 64) == (np.uint8, 7 * size, 0)


def test_id_error_names_its_plan_and_step():
    ids, out = window(0, (2,), "int64"), window(1, (2,), "int64")
    take = native.take((0, 0, "int64", (2,), (0,)), [(ids, 2, 1)], False, out, 1)
    ports = [(0, "int64", (2,))], [(1, "int64", (2,))]
    plan = native.Plan([native.copy([], 1), take], *ports, {}, {}, native.Arenas())
    with pytest.raises(IndexError, match="id 5 is out of range") as caught:
        plan.run([torch.tensor([1, 5])], True)
    assert (caught.value.plan, caught.value.step) == (plan, 1)
    assert plan.run([torch.tensor([1, 0])], True)[0].tolist() == [0, 1]


def test_profile_has_a_time_for_each_step():
    [result], seconds = identity((2,)).profile([torch.ones(2)], True)
    assert (result.tolist(), len(seconds)) == ([1, 1], 2)


def test_plans_share_an_arena_that_fits_the_largest():
    arenas = native.Arenas()
    for size in (100, 1000, 100):
        identity((size,), arenas=arenas).run([torch.ones(size)], True)
    assert arenas.nbytes == 64 + 8 * 1000


def test_threads_that_run_and_evict_at_once():
    arenas, cache = native.Arenas(), native.PlanCache(2, 100)

    def work(index):
        x = torch.randn(20_000 + index % 3, 2)[:, 0]
        while (results := cache.run([x])) is None:
            cache.add(identity(x.shape, name_of(x.dtype), arenas, 1 + index % 2), (), 1)
        return torch.equal(results[0], x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(300)))


def test_cache_tells_dtypes_shapes_and_keys_apart():
    cache, x = native.PlanCache(9, 100), torch.ones(2, 3)
    plain, keyed = identity((2, 3)), identity((2, 3))
    assert cache.last is None
    cache.add(plain, (), 0)
    cache.add(keyed, (1, -2), 0)
    assert cache.find([x], (1, -2)) is keyed
    assert cache.find([x.numpy()], ()) is plain is cache.last
    for tensors, key in [([x.T], ()), ([x.double()], ()), ([x, x], ()), ([x], (1,))]:
        assert cache.find(tensors, key) is None
    assert type(cache.run([x])[0]) is type(cache.run([x.numpy()], (), True)[0]) is torch.Tensor
    assert type(cache.run([x.numpy()])[0]) is type(cache.run([x], as_torch=False)[0]) is np.ndarray


def test_cache_evicts_the_plan_that_was_used_longest_ago():
    cache = native.PlanCache(2, 100)

    def held():
        return [size for size in range(5) if cache.find([torch.ones(size)], ())]

    for size in (0, 1, 0, 0, 2):
        cache.add(identity((size,)), (), 40)
    assert held() == [0, 2]
    cache.find([torch.ones(0)], ())
    cache.add(identity((3,)), (), 40)
    assert held() == [0, 3]
    cache.add(identity((4,)), (), 1000)
    assert (held(), len(cache)) == ([4], 1)


def test_cycle_through_notes_and_cache_is_collected():
    plan, cache = identity((2,)), native.PlanCache(2, 100)
    plan.notes = (plan, cache)
    cache.add(plan, (), 0)
    alive = weakref.ref(plan)
    constant = np.ones(1)
    cache.add(native.Plan([], [], [], {0: constant}, {}, native.Arenas()), (), 0)
    held = weakref.ref(constant)
    del plan, cache, constant
    gc.collect()
    assert (alive(), held()) == (None, None)
