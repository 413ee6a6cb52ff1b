"""Running one random model on every backend, against eager."""

import contextlib
import functools
import math
import os
import random
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import fusion_backend as fb
from fusion_backend.calling.sharing import with_shared_inputs
from fusion_backend.checking.tolerance import Reference
from fusion_backend.errors import OptionError
from fusion_backend.graph.graph import every_node
from fusion_backend.runtime.rewrites import padding
from fusion_backend.runtime.tuner import Tuner
from fusion_backend.subgraph import registry
from tests.differential import refusals
from tests.differential.calls import Call
from tests.differential.programs import CALLS
from tests.differential.recorder import in_place_of_export

_INT8 = {
    "calib_mode": ["naive", "naive", "none", "entropy"],
    "quantized_dtype": ["auto", "int8", "uint8"],
    "quantize_mode": ["smart", "full", "full"],
    "quantize_granularity": ["channel-wise", "tensor-wise"],
    "quantize_embeddings": [False, True],
}

# Each way to skip work, with words that the report has where it was used.
SKIPS = {
    "padding": "skip padded positions",
    "unread rows": "compute only the rows read",
    "hidden keys": "the keys that the mask hides",
    "band mask": "the mask is a band",
    "shared values": "run once for all the rows",
    "split layer": "is split, and",
}

# What is let pass, of what, and the share that it may reach. A short run may pass that by a few.
_CAPS = (
    ("models refused", "models", 0.0005, 1),
    ("calls refused", "calls of free sizes", 0.08, 3),
    ("bad ids that no output depends on", "calls with a bad id", 0.05, 3),
    ("calibrations refused", "calibrations", 0.05, 3),
    ("calls with a NaN from padding", "calls that skip padding", 0.15, 3),
    ("calls with a NaN from an overflow", "calls", 0.0005, 3),
    ("values within noise", "values compared", 0.03, 10_000),
    ("values excused", "values compared", 0.0005, 1_000),
)


def check(program, *, exported):
    """Raises on a fault. Returns a count of what the model reached.

    An `exported` model is captured once, with free sizes. Any other is recorded at two fixed sizes.
    """
    reached, difference = Counter(), Reference.difference

    def counted(reference, answers):
        found = difference(reference, answers)
        reached.update({f"values {name}": n for name, n in reference.counts.items()})
        reference.counts.clear()
        return found

    counting = mock.patch.object(Reference, "difference", counted)
    any_size = mock.patch.object(padding, "MIN_WORK", 0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), counting, any_size:
        run = _Check(program, reached)
        reached["models"] += 1
        try:
            (run.with_free_sizes if exported else run.with_fixed_sizes)()
        except fb.CaptureError as error:
            if not refusals.of_capture(program, error):
                raise
            reached["models refused"] += 1
    return reached


def shares(reached):
    """For each kind of leniency, a line with its share of a count, and whether it is in its cap."""
    for part, whole, cap, grace in _CAPS:
        count, total = reached[part], reached[whole]
        line = f"{part}: {count:,} of {total:,} {whole}, {count / max(total, 1):.4%}"
        yield f"{line} (the cap is {cap:.2%})", count <= cap * total + grace


def unreached(reached):
    """The patterns that are absent from a count."""
    return sorted(name for name in registry.pattern_names() if not reached[f"pattern {name}"])


def unreached_skips(reached):
    return [name for name in SKIPS if not reached[f"skip {name}"]]


def patterns_of(symbol):
    """With those inside others: `folded_quantize` takes in most int8 pools and sums."""
    return {node._fusion.pattern for node in every_node(symbol._graph) if node._fusion}


class _Check:
    def __init__(self, program, reached):
        self.program, self.model = program, program.model()
        self.random, self.reached = random.Random(program.seed), reached
        self.symbol = None  # as it was last captured
        self.eager = {}  # for each call
        self.refused = set()  # the calls whose sizes the capture does not take

    def with_fixed_sizes(self):
        # A change in place mostly needs export after all, which is too slow to do twice.
        for sizes in [0] if self.program.mutates else [0, self.random.randrange(1, CALLS)]:
            example = Call(self.program, sizes, is_example=True)
            with in_place_of_export():
                symbol = self.capture(example, {})
            self.expect(example, Call(self.program, sizes))
            if sizes:
                self.compare("ONEDNN", symbol.bind(threads=1))
            else:
                self.on_every_backend(symbol)

    def with_free_sizes(self):
        example = Call(self.program, 0, is_example=True)
        axes = [
            {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if len(set(size)) > 1}
            for x in self.program.inputs.values()
        ]
        named = {"inputs": axes} if axes and self.random.random() < 0.7 else None
        symbol = self.capture(example, named)
        self.expect(example, *(Call(self.program, sizes) for sizes in range(CALLS)))
        self.justify_refusals(symbol.bind(threads=1))
        self.on_every_backend(symbol)

    def capture(self, example, dynamic_shapes):
        """An input that repeats one row is shared, where the model allows that."""
        symbol = fb.capture(self.model, example.inputs(), dynamic_shapes=dynamic_shapes)
        inputs = zip(symbol._interface.limits.inputs, self.program.inputs.values(), strict=True)
        shared = []
        for name in [spec.name for spec, x in inputs if x.is_one_row]:
            with contextlib.suppress(OptionError):
                interface = with_shared_inputs(symbol._interface, [*shared, name])
                symbol, shared = replace(symbol, _interface=interface), [*shared, name]
        self.symbol = symbol
        return symbol

    def expect(self, *calls):
        self.eager = {call: self.reference(call) for call in calls}
        self.reached["calls"] += len(calls)
        self.reached["calls with a bad id"] += list(self.eager.values()).count(None)

    def justify_refusals(self, fast):
        """Every backend and precision may then refuse these calls, and no others."""
        for call in [call for call in self.eager if call.sizes]:
            self.reached["calls of free sizes"] += 1
            try:
                call.through(fast)
            except fb.IdOutOfRangeError:
                continue
            except fb.InputError as error:
                reason = refusals.of_sizes(self.program, call.sizes, error)
                if not reason:
                    raise AssertionError(f"{call}: refused for no reason: {error}") from error
                self.refused.add(call)
                self.reached.update(["calls refused", f"calls refused: {reason}"])

    def outcome(self, name, fast, call):
        """Its answers, or the kind of error where it was right to raise one."""
        try:
            return call.through(fast)
        except fb.IdOutOfRangeError:
            if self.eager[call]:  # which never reads a shared row that it repeats 0 times
                is_unread = call.has_bad_id and any(x.shape[:1] == (0,) for x in call.inputs())
                assert is_unread, f"{name}, {call}: a good id was refused"
                self.reached["bad ids that no output depends on"] += name == "ONEDNN"
            return "a bad id"
        except fb.InputError as error:
            if call not in self.refused:
                raise AssertionError(f"{name}, {call}: refused for no reason: {error}") from error
            return "refused"

    def reference(self, call, precision=torch.float64):
        try:
            return Reference(lambda: call.through(self.model), precision)
        except (IndexError, RuntimeError):
            if not call.has_bad_id:
                raise
            return None

    def on_every_backend(self, symbol):
        fused = symbol.get_backend_symbol("ONEDNN")
        fast = fused.bind(threads=1)
        self.compare("ONEDNN", fast)
        self.compare_saved(fast)
        self.compare("NONE", symbol.bind(backend="NONE"))
        # Where this finds nothing, it runs every node on its own.
        self.compare("unfused", symbol.bind(backend="WIDE_AND_DEEP_INPUT_FUSE", threads=1))
        others = [self.other_kernels, self.other_options, self.verified, self.low_precision]
        self.random.choice([*others, self.int8])(fused)

    def other_kernels(self, fused):
        """Any candidate on any number of threads, as a tuner might choose them."""

        def choose(tuner, key, options, rehearse):
            return self.random.choice(options)

        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Tuner, "choose", choose):
            self.compare("other kernels", fused.bind(tune=True, cache_dir=folder, threads=2))

    def other_options(self, fused):
        names = [entry.pattern for entry in fused.report().fused]
        options = self.random.choice(
            [{"safe_accumulation": True}, {"disable_patterns": names[:1], "fold_budget_mb": 0}]
        )
        self.compare(str(options), fused.bind(threads=1, **options))

    def verified(self, fused):
        self.compare("verified", verifying(fused))

    def low_precision(self, fused):
        """Each node is held to its subgraph. bfloat16 cannot overflow, and is held to eager too."""
        dtype = self.random.choice(["bfloat16", "float16"])
        low = fb.amp.convert_symbol(fused, dtype, cast_params_offline=self.random.random() < 0.3)
        fast = verifying(low.get_backend_symbol("ONEDNN_AMP"))
        for call, reference in self.eager.items():
            if dtype == "bfloat16" and not call.is_extreme:
                self.compare_call(dtype, fast, call, self.reference(call, torch.bfloat16))
            elif reference:
                self.outcome(dtype, fast, call)
        self.count(fast)
        self.compare_saved(fast)

    def int8(self, fused):
        """Each node, and then the whole, is held to the same roundings in torch."""
        settings = {name: self.random.choice(options) for name, options in _INT8.items()}
        batches = [call.inputs() for call in self.eager if call.is_example]
        self.reached["calibrations"] += 1
        try:
            symbol = fb.quantization.quantize_symbol(fused, batches, **settings)
        except fb.InputError as error:
            if not refusals.of_calibration(self.program, error):
                raise
            self.reached["calibrations refused"] += 1
            return
        fast = verifying(symbol.get_backend_symbol("ONEDNN_QUANTIZE"))
        for call, reference in self.eager.items():
            if reference:
                self.outcome("int8", fast, call)
        self.count(fast)
        self.compare_saved(fast)

    def compare(self, name, fast):
        for call, reference in self.eager.items():
            self.compare_call(name, fast, call, reference)
        self.count(fast)

    def count(self, fast):
        reached = [f"pattern {name}" for name in patterns_of(fast.symbol)]
        reached += [f"kernel {x.kernel}" for x in fast.report().kernels if "torch:" not in x.kernel]
        notes = "\n".join(fast.report().notes)
        reached += [f"skip {name}" for name, words in SKIPS.items() if words in notes]
        self.reached.update(set(reached) - self.reached.keys())

    def compare_call(self, name, fast, call, reference):
        where, answers = f"{name}, {call}", self.outcome(name, fast, call)
        if isinstance(answers, str):
            return
        if not reference:
            assert self.is_dead(call, answers), f"{where}: a bad id was let through"
            self.reached["bad ids that no output depends on"] += name == "ONEDNN"
            return
        found = reference.difference(answers)
        if fast._program.skips_padding and name == "ONEDNN":
            self.reached["calls that skip padding"] += 1
        if found and (cause := self.cause_of_nan(fast, call, reference)):
            # All other values must still be right.
            pairs = zip(answers, reference.values, strict=True)
            found = reference.difference([x.where(~eager.isnan(), eager) for x, eager in pairs])
            self.reached[f"calls with a NaN from {cause}"] += name == "ONEDNN"
        has_nonfinite = found and not all(x.isfinite().all() for x in call.inputs())
        if has_nonfinite and fast._program.skips_padding:
            # An op such as `sign` may have made a number of a NaN from the padding.
            clean = Reference(lambda: call.without_nonfinite().through(self.model))
            triples = zip(answers, reference.values, clean.values, strict=True)
            found = clean.difference([x.where(~_is_close(x, y), z) for x, y, z in triples])
            self.reached["calls with a NaN from padding"] += name == "ONEDNN"
        if found:
            label = [*self.program.outputs, *self.program.inputs][found[0]]
            raise AssertionError(f"{where}: {label} {found[1]}\n{fast.report()}")
        self.reached["calls compared"] += 1
        # The inputs are compared too, but would only water down the shares of the outputs.
        self.reached["values compared"] -= sum(x.numel() for x in call.inputs())

    def cause_of_nan(self, fast, call, reference):
        """One for which docs/limits.md says that eager's NaN need not be ours."""
        if not any(x.isnan().any() for x in reference.values):
            return None
        if refusals.overflows(lambda: call.through(self.model)):
            return "an overflow"
        return "padding" if fast._program.skips_padding else None

    def is_dead(self, call, answers):
        """Whether capture dropped the lookup of a bad id, and a NaN from it would do no harm."""
        if isinstance(self.outcome("NONE", self.symbol.bind(backend="NONE"), call), str):
            return False
        lookups = {
            "embedding": functools.partial(_nan_for_bad_ids, F.embedding),
            "embedding_bag": functools.partial(_nan_for_any_bad_id, F.embedding_bag),
        }
        with mock.patch.multiple(F, **lookups):
            reference = self.reference(call)
            return reference and not reference.difference(answers)

    def compare_saved(self, fast):
        with tempfile.TemporaryDirectory() as folder:
            fast.save(Path(folder) / "model.fused")
            loaded = fb.load(Path(folder) / "model.fused", threads=1)
            call = list(self.eager)[-1]
            before, after = self.outcome("saved", fast, call), self.outcome("loaded", loaded, call)
        if isinstance(before, str) or isinstance(after, str):
            assert before == after, f"{before} became {after}"
        else:
            torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
        self.reached["files saved and loaded"] += 1


def _is_close(x, y):
    return x.isclose(y, rtol=1e-4, atol=1e-5, equal_nan=True)


def _nan_for_bad_ids(embedding, ids, table, *options, **named):
    is_bad = (ids < 0) | (ids >= len(table))
    rows = embedding(ids.masked_fill(is_bad, 0), table, *options, **named)
    return rows.masked_fill(is_bad[..., None], math.nan)


def _nan_for_any_bad_id(embedding_bag, ids, table, *options, **named):
    is_bad = (ids < 0) | (ids >= len(table))
    bags = embedding_bag(ids.masked_fill(is_bad, 0), table, *options, **named)
    return bags.masked_fill(is_bad.any(), math.nan)


def verifying(symbol):
    with mock.patch.dict(os.environ, FUSION_VERIFY="1"):
        return symbol.bind(threads=1)
