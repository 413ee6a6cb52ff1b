"""What was fused, what was not and why, and which kernels run."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fusion_backend._util.text import columns
from fusion_backend.graph import Graph


@dataclass(frozen=True)
class Fused:
    node: str
    pattern: str
    replaced: tuple[str, ...]

    def __str__(self) -> str:
        replaced = ", ".join(self.replaced)
        if len(self.replaced) > 8:
            stems = Counter(name.rpartition("_")[0] for name in self.replaced)
            replaced = ", ".join(f"{count} {stem}" for stem, count in stems.items())
        return f"{self.node} ({self.pattern}): {replaced}"


@dataclass(frozen=True)
class Declined:
    node: str
    pattern: str
    reason: str

    def __str__(self) -> str:
        return f"{self.node} ({self.pattern}): {self.reason}"


@dataclass(frozen=True)
class TorchOp:
    node: str
    op: str
    reason: str

    def __str__(self) -> str:
        return f"{self.node} ({self.op}): {self.reason}"


@dataclass(frozen=True)
class Kernel:
    """A step of a plan. `kernel` is oneDNN's implementation or our own, `detail` its choices."""

    node: str
    module_path: str
    kernel: str
    detail: str
    library: str = "ours"  # or "oneDNN", "torch" or "python"
    seconds: float = field(default=0.0, compare=False)  # in a recent call

    def __str__(self) -> str:
        return f"{self.node}: {self.kernel}" + (f" ({self.detail})" if self.detail else "")


@dataclass(frozen=True)
class Trial:
    """A mix of int8 and float32 that `tune_accuracy` scored. `loss` is relative to float32."""

    float32_nodes: tuple[str, ...]  # those that it took back from int8
    int8_share: float  # of the layers' multiplications
    score: float
    loss: float
    chosen: bool

    def __str__(self) -> str:
        text = f"{self.int8_share:4.0%} in int8: score {self.score:.5g}, loss {self.loss:.2%}"
        if self.chosen:
            return f"{text}, chosen; back in float32: {', '.join(self.float32_nodes) or 'nothing'}"
        return f"{text}, with {len(self.float32_nodes)} back in float32"


@dataclass(frozen=True)
class Deviation:
    """What `optimize` measured: the norm of the difference from float32, over float32's norm."""

    precision: str
    error: float
    data: str  # the example or calib_data, whichever is worse
    is_large: bool
    worst_layer: str | None  # looked for only where the error is large

    def __str__(self) -> str:
        size = f"an error of {self.error:.2%}" if self.error < math.inf else "NaN or inf"
        text = f"{self.precision} gives {size} on {self.data}, against float32"
        layer = f", and {self.worst_layer!r} adds the most" if self.worst_layer else ""
        return f"{text}. That is far off{layer}" if self.is_large else text


@dataclass(frozen=True)
class Report:
    backends: list[str]
    fused: list[Fused]
    declined: list[Declined]
    torch_ops: list[TorchOp]
    kernels: list[Kernel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    safe_accumulation: bool = False
    trade_off: list[Trial] = field(default_factory=list)
    deviation: Deviation | None = None

    @property
    def time_shares(self) -> dict[str, float]:
        """Each library's share of a recent call. It is empty before the first."""
        seconds: dict[str, float] = {}
        for kernel in self.kernels:
            seconds[kernel.library] = seconds.get(kernel.library, 0) + kernel.seconds
        total = sum(seconds.values())
        return {name: each / total for name, each in seconds.items()} if total else {}

    def to_dict(self) -> dict[str, Any]:
        """The report in types that JSON has."""
        fused = [{**asdict(entry), "replaced": list(entry.replaced)} for entry in self.fused]
        trials = [{**asdict(x), "float32_nodes": list(x.float32_nodes)} for x in self.trade_off]
        found = {**asdict(self), "fused": fused, "trade_off": trials}
        if self.deviation and self.deviation.error == math.inf:
            found["deviation"]["error"] = None
        return found

    def __str__(self) -> str:
        lines = [f"Backend: {', '.join(self.backends) or 'none yet'}"]
        if self.safe_accumulation:
            lines.append("Safe accumulation: on")
        if self.deviation:
            lines.append(f"Precision: {self.deviation}")
        if shares := self.time_shares:
            lines.append(f"Time: {', '.join(f'{x} {share:.0%}' for x, share in shares.items())}")
        sections: dict[str, Sequence[object]] = {
            "Fused": self.fused,
            "Declined": self.declined,
            "In torch": self.torch_ops,
            "Kernels": self.kernels,
            "Accuracy trade-off": self.trade_off,
            "Notes": self.notes,
        }
        for title, entries in sections.items():
            if entries:
                lines += [f"{title} ({len(entries)}):", *(f"  {entry}" for entry in entries)]
            elif title in ("Fused", "In torch"):
                lines.append(f"{title}: nothing")
        return "\n".join(lines)


def fused_nodes(graph: Graph) -> list[Fused]:
    return [
        Fused(node.name, fusion.pattern, tuple(inner.name for inner in fusion.subgraph.nodes))
        for node in graph.nodes
        if (fusion := node._fusion)
    ]


@dataclass(frozen=True)
class TimedStep:
    node: str
    module_path: str
    kernel: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The median time of each step of a call, in the order in which they run."""

    steps: list[TimedStep]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, **asdict(self)}

    def __str__(self) -> str:
        total = self.seconds or 1.0
        rows = [("us", "share", "node", "module", "kernel")] + [
            (f"{s.seconds * 1e6:.1f}", f"{s.seconds / total:.1%}", s.node, s.module_path, s.kernel)
            for s in self.steps
        ]
        rows.append((f"{self.seconds * 1e6:.1f}", "", "total", "", ""))
        return columns(rows, ">><<<")
