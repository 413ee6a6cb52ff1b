"""Whether a refusal is right, or a NaN may be missing. That is judged on the model in eager."""

import re

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.differential.calls import Call


def of_sizes(program, sizes, error):
    """Why a model that was captured at its first sizes may refuse these others, or None."""
    if not re.search(" has size |cannot run on the shapes", str(error)):
        return None
    captured, called = _Run(program, 0), _Run(program, sizes)
    if captured.path != called.path:
        return "a slice or a split cuts otherwise"
    # Export takes a free size to be at least 2, and fixes one that is not.
    if captured.small_sizes != called.small_sizes:
        return "a size is 0 or 1 in just one of the call and the example"
    return None


def of_capture(program, error):
    """Whether a variance of the example is so large that the float32 sum behind it overflows."""
    run = _Run(program, 0)
    is_huge = any(x.nan_to_num(0, 0, 0).abs().gt(1e36).any() for x in run.variances)
    return is_huge and "does not give the model's answer" in str(error)


def of_calibration(program, error):
    """Whether the example has the fault that `error` names."""
    results = _Run(program, 0).results
    if "gives NaN or inf" in str(error):
        return not all(x.isfinite().all() for x in results)
    if "too large for int8" in str(error):
        return any(x.is_floating_point() and x.abs().gt(1e37).any() for x in results)
    return "have no rows" in str(error) and not all(x.numel() for x in results)


def overflows(run):
    """Whether a product of finite matrices is not finite, as its order of adding may decide."""
    found = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
                found.append(all(x.isfinite().all() for x in args) and not result.isfinite().all())
            return result

    with Watch():
        run()
    return any(found)


class _Run(TorchDispatchMode):
    """The operators that the model calls on an example of some sizes, and their results."""

    def __init__(self, program, sizes):
        super().__init__()
        model, inputs = program.model(), Call(program, sizes, is_example=True).inputs()
        self._mutates = program.mutates
        self.path, self.results, self.variances = [], list(inputs), []
        with torch._C._AutoDispatchBelowAutograd(), self:
            model(*inputs)
        self.small_sizes = [[min(size, 2) for size in x.shape] for x in self.results]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in pytree.tree_leaves(result) if torch.is_tensor(x)]
        is_cut_short = func is torch.ops.aten.slice.Tensor and any(
            args[0].shape[args[1]] < abs(bound or 0) < 2**31 for bound in args[2:4]
        )
        # Torch's own way to write a changed piece back asks whether the last is shorter.
        is_even = self._mutates and len({x.shape for x in tensors}) == 1
        self.path.append((func, len(tensors), is_cut_short, is_even))
        self.results += [x.clone() for x in tensors]
        self.variances += tensors if func.overloadpacket is torch.ops.aten.var else []
        return result
