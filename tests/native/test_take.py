import pytest
import torch

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_equal, lay_out, name_of


def gather(x, axis, index, wrap=False, threads=1, layout="contiguous"):
    slots = Slots()
    source = slots(x.narrow(axis, 0, 1).expand(index.shape))
    indices = [(slots(index), x.shape[axis], x.stride(axis))]
    out = slots.out(index.shape, x.dtype, layout)
    return slots.run(native.take(source, indices, wrap, out, threads))


@pytest.mark.parametrize("dtype", [torch.bool, torch.half, torch.float, torch.long], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gather_and_index_select(threads, layout, dtype):
    x = lay_out(torch.randint(4, (3, 5, 6)).to(dtype), layout)
    for axis in range(3):
        shape = [601 if other == axis else size for other, size in enumerate(x.shape)]
        line = [601 if other == axis else 1 for other in range(3)]
        for given in (shape, line):
            index = torch.randint(x.shape[axis], given).expand(shape)
            assert_equal(gather(x, axis, index, False, threads, layout), x.gather(axis, index))


def test_two_indices_that_wrap(threads):
    x, i, j = torch.randn(9, 6, 7), torch.randint(-6, 6, (30,)), torch.randint(-7, 7, (30,)).int()
    slots = Slots()
    indices = [(slots(i.expand(9, 30)), 6, 7), (slots(j.expand(9, 30)), 7, 1)]
    step = native.take(slots(x[:, 0, :1].expand(9, 30)), indices, True, slots.out((9, 30)), threads)
    assert_equal(slots.run(step), x[:, i, j])


@pytest.mark.parametrize(("bad", "wrap"), [(4, True), (-5, True), (-1, False), (-(2**63), True)])
def test_first_bad_index_is_reported(threads, bad, wrap):
    index = torch.zeros(50, 3, dtype=torch.int64)
    index[40, 0] = index[2, 1] = bad
    with pytest.raises(native.IdError) as caught:
        gather(torch.randn(4, 3), 0, index, wrap, threads, "reversed")
    assert (caught.value.element, caught.value.value) == (7, bad)


def test_nothing_can_be_taken_from_an_empty_axis():
    slots = Slots()
    source = (slots(torch.empty(0))[0], 0, "float32", (2,), (0,))
    step = native.take(source, [(slots(torch.zeros(2).long()), 0, 1)], True, slots.out((2,)), 1)
    with pytest.raises(native.IdError):
        slots.run(step)


def test_plan_checks_all_that_an_index_could_reach():
    slots = Slots()
    source = slots(torch.randn(4)[:1].expand(2))
    step = native.take(source, [(slots(torch.zeros(2).long()), 5, 1)], True, slots.out((2,)), 1)
    with pytest.raises(ValueError, match="up to byte 20 of 16"):
        slots.plan(step)
