"""PyTorch's own samples of each operator. Each matches eager, or is declined for a true reason."""

import functools
import itertools
import re
import warnings
from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fusion_backend as fb
from fusion_backend.checking.tolerance import Reference
from fusion_backend.importers.torch.aten import CONVERTERS
from fusion_backend.importers.torch.patches import StableSorts
from fusion_backend.ops import OPS, QUANTIZERS
from tests.differential.recorder import in_place_of_export
from tests.helpers import needs_onednn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), needs_onednn]

# Their results are whatever the memory held.
UNDEFINED = ("empty", "new_empty", "resize")
# The first so many of an operator's samples. The other dtypes share most of float32's code.
SAMPLES = {"float32": None, "int64": 12, "bool": 6, "uint8": 4, "bfloat16": 4, "float64": 2}
# The least share of them that runs natively.
NATIVE = {"float32": 0.67, "int64": 0.7, "bool": 0.87, "uint8": 0.73, "bfloat16": 0.8}
NATIVE["float64"] = 0.36
# Each reason to refuse or to decline, and what must then be among `Sample.facts`.
REASONS = {
    "is in training mode": "dropout|batch_norm|instance_norm|attention",
    "its indices or statistics are used": "several results",
    "it reduces a scalar|it names an axis of a scalar": "a scalar",
    r"we have no ((?!float32)\w+) kernel for it": r"torch\.\1",
    r"(?:it sums|we do not interpolate) in ((?!float32)\w+)": r"torch\.\1",
    "we have no matrix norm": "norm",
    "we have no kernel for it": r"batch_norm.*torch\.float64",
    "it takes differences of differences": "diff",
    "torch's own kernels differ on a factor that is not whole": "upsample",
    "it has a divisor of its own": "avg_pool",
    "it crops, or by a free amount": "pad",
    "all its parts are empty": "an empty tensor",
    "it writes with a step": "slice_scatter",
    "its index has another rank": "gather|scatter",
    "it mixes a mask with other indices": "index_put",
    "its mask is a scalar": "a scalar",
    # The recorder gives a count as a plain number.
    "the model ties the count of its mask": r"nonzero|argwhere|torch\.(bool|uint8)",
    r"it takes a mean of (u?int\d+|bool)": r"scatter_reduce.*torch\.\1",
    "its answer is undefined if values repeat": "isin",
    "we have no distance of order": "cdist",
    "it samples a volume, or by a cubic": "grid_sampler",
    "it rolls the flattened tensor": "roll",
    "it indexes by a mask": r"torch\.(bool|uint8)",
    "it indexes the flattened tensor": "take_along_dim",
    "it reduces no axis": r"aten\.(any|all)",
    "it takes its statistics from the batch|no axis of channels": "batch_norm",
    "it takes a diagonal": "einsum",
    "its integer divisor may be 0": "div|remainder|fmod",
    "it has no NaN to replace": "nan_to_num",
    "it takes the sign of a bool": r"torch\.bool",
    "its epsilon is torch's choice": "rms_norm",
}


@functools.cache
def operators():
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze torch's flags
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if not info.name.startswith(UNDEFINED)]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.tensors = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.add(func)
        result = func(*args, **(kwargs or {}))
        self.tensors += filter(torch.is_tensor, pytree.tree_leaves((args, result)))
        return result


class Sample:
    """A function of a sample's first `count` tensors. Any others are its constants."""

    def __init__(self, function, sample, count=None):
        self._function = function
        self._leaves, self._tree = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size)
        )
        self._places = [n for n, x in enumerate(self._leaves) if torch.is_tensor(x)][:count]
        self.inputs = tuple(self._leaves[n] for n in self._places)

    def __call__(self, *inputs):
        given = dict(zip(self._places, inputs, strict=True))
        leaves = [given.get(n, x) for n, x in enumerate(self._leaves)]
        first, args, kwargs = pytree.tree_unflatten(leaves, self._tree)
        results = pytree.tree_leaves(self._function(first, *args, **kwargs))
        return [x for x in results if torch.is_tensor(x)]

    def through(self, model):
        return model(*(x.clone() if x.is_contiguous() else x for x in self.inputs))

    def is_ours(self):
        """Whether it calls operators of our table alone, on dense tensors."""
        try:
            with torch._C._AutoDispatchBelowAutograd(), Calls() as calls:
                results = self(*self.inputs)
        except (RuntimeError, TypeError, AssertionError):  # some are for a GPU
            return False
        is_dense = all(x.layout == torch.strided for x in (*self.inputs, *results))
        return is_dense and results and {str(x) for x in calls.operators} <= CONVERTERS.keys()

    def facts(self):
        """What eager shows of it: the operators that it calls, their dtypes, and a few more."""
        with torch._C._AutoDispatchBelowAutograd(), Calls() as calls:
            results = self(*self.inputs)
        found = [*calls.operators, *(x.dtype for x in calls.tensors)]
        found += ["several results"] * (len(results) > 1)
        found += ["a scalar"] * any(x.dim() == 0 for x in calls.tensors)
        found += ["an empty tensor"] * any(x.numel() == 0 for x in calls.tensors)
        return ", ".join(sorted(set(map(str, found))))

    def justified(self, reason):
        """The words in `reason` that are known, and true of this sample."""
        facts = self.facts()
        for words, fact in REASONS.items():
            match = re.search(words, reason)
            if match and re.search(fact.replace(r"\1", match[match.lastindex or 0]), facts):
                return match[0]
        raise AssertionError(f"{reason!r} is no known reason for a sample with {facts}")


def samples(info, dtype):
    torch.manual_seed(0)
    found = info.sample_inputs("cpu", getattr(torch, dtype), set_seed=False)
    spellings = itertools.cycle([info.op, *(alias.op for alias in info.aliases)])
    is_ours = False
    for number, sample in enumerate(itertools.islice(found, SAMPLES[dtype])):
        function, name = next(spellings), f"{info.full_name} {number}: {sample.summary()}"
        if (whole := Sample(function, sample)).is_ours():
            is_ours = True
            yield name, whole
            if len(whole.inputs) > 1 and dtype == "float32":
                yield f"{name}, with constants", Sample(function, sample, count=1)
        elif number == 3 and not is_ours:
            return


def outcome(sample, reached):
    try:
        with in_place_of_export():
            symbol = fb.capture(sample.__call__, sample.inputs, dynamic_shapes={})
    except fb.CaptureError as error:
        return f"refused: {sample.justified(str(error))}"
    reached.update(symbol.op_counts())
    fast = symbol.bind(threads=1)
    with StableSorts():  # as ours are. Torch promises no order of equals
        difference = Reference(lambda: sample.through(sample)).difference(sample.through(fast))
    assert not difference, f"result {difference[0]} {difference[1]}"
    reasons = [sample.justified(entry.reason) for entry in fast.report().torch_ops]
    return f"declined: {reasons[0]}" if reasons else "native"


@pytest.mark.parametrize("dtype", SAMPLES)
def test_each_sample_matches_eager_or_is_declined(dtype):
    outcomes, reached, faults = Counter(), set(), []
    infos = (x for x in operators() if x.supports_dtype(getattr(torch, dtype), "cpu"))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for name, sample in itertools.chain.from_iterable(samples(x, dtype) for x in infos):
            try:
                outcomes[outcome(sample, reached)] += 1
            except Exception as error:
                faults.append(f"{name}\n    {error!r}")
    print(dtype, *(f"{count:6} {name}" for name, count in outcomes.most_common()), sep="\n")
    assert not faults, "\n".join(faults)
    assert outcomes["native"] > max(100, NATIVE[dtype] * outcomes.total())
    if dtype == "float32":
        # At fixed sizes, the first two are folded into constants.
        unsampled = {"rnn", "gru", "lstm", "sliced_ragged_embedding_bag"}
        unsampled |= {"capped_attention", "nonzero"}  # which a pattern makes, and export counts
        assert OPS.keys() - reached == {"full", "arange", "amp_cast", *QUANTIZERS, *unsampled}
