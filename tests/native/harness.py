"""Runs single steps on torch tensors of any strides."""

import itertools
import math

import torch

from fusion_backend import native

SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -1e-30, 1e-8, 3e38, -3e38, 1.0, -1.0]
LAYOUTS = ["contiguous", "reversed", "padded", "spaced"]
_GUARD = 0x5A


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def lay_out(tensor, layout):
    """The same values with other strides."""
    if layout == "contiguous" or tensor.dim() == 0:
        return tensor.contiguous()
    if layout == "reversed":
        axes = list(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "padded":
        inside = tuple(slice(1, size + 1) for size in tensor.shape)
        return tensor.new_zeros([size + 3 for size in tensor.shape])[inside].copy_(tensor)
    assert layout == "spaced"
    return tensor.new_zeros([*tensor.shape, 2])[..., 1].copy_(tensor)


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Slots:
    """Gives each tensor a slot. A run fails if it writes a byte outside the destinations."""

    def __init__(self):
        self._numbers = itertools.count()
        self._constants = {}
        self._destinations = []

    def __call__(self, tensor, writable=False):
        if tensor is None:
            return None
        slot = next(self._numbers)
        self._constants[slot] = _bytes_of(tensor).numpy()
        if not writable:
            self._constants[slot].flags.writeable = False
        return slot, tensor.storage_offset(), name_of(tensor.dtype), tensor.shape, tensor.stride()

    def out(self, shape, dtype=torch.float32, layout="contiguous"):
        tensor = lay_out(torch.empty(shape, dtype=dtype), layout)
        _bytes_of(tensor).fill_(_GUARD)
        self._destinations.append(tensor)
        return self(tensor, writable=True)

    def plan(self, *steps):
        return native.Plan(steps, [], [], self._constants, {}, native.Arenas())

    def run(self, *steps):
        """Returns the destination, or a list if there are several."""
        self.plan(*steps).run([], False)
        results = [tensor.clone() for tensor in self._destinations]
        for tensor in self._destinations:
            words = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
            words.fill_(int.from_bytes([_GUARD] * tensor.itemsize))
            assert (_bytes_of(tensor) == _GUARD).all(), "wrote outside its window"
        return results[0] if len(results) == 1 else results


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)
