"""What a race records, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

OURS = ("fusion", "fusion-tuned", "fusion-compile", "fusion-bf16", "fusion-f16", "fusion-int8")
PEERS = ("inductor", "torchscript", "onnxruntime", "openvino")
INT8_PEERS = ("onnxruntime-int8", "onnxruntime-dynamic-int8", "openvino-int8", "openvino-bf16-int8")
RIVALS = {"fusion-bf16": ("inductor-bf16", "openvino-bf16"), "fusion-int8": INT8_PEERS}
"""The peers of those of our engines that do not race in float32."""


@dataclass
class Measurement:
    """One engine on one row. Times are in seconds."""

    status: Literal["ok", "wrong", "failed", "missing"] = "ok"
    detail: str = ""
    error: float | None = None
    """The largest difference from eager, as a share of eager's largest value."""
    deviation: float | None = None
    """For int8: the norm of the differences from eager, over the norm of its outputs."""
    agreement: float | None = None
    """For int8 and a classifier: the share of samples whose top class is eager's."""
    calls: int = 0
    median: float | None = None
    p99: float | None = None
    total: float | None = None
    total_again: float | None = None
    """Of a replay whose sizes never repeat: the total of the same calls, made once more."""
    calls_per_second: float | None = None
    round_medians: list[float] = field(default_factory=list)
    start: Literal["cold", "warm", "reused"] = "cold"
    """Warm: the cache had seen this row. Reused: the engine of the row before took a new shape."""
    ready: float | None = None
    """From the torch model to the end of the warm-up calls that an engine needs."""
    ready_after_export: float | None = None
    ready_peak_mb: float | None = None
    peak_mb: float | None = None
    """Peak resident memory while timed, above that of the process with the torch model alone."""
    torch_ops: int | None = None


@dataclass
class RowResult:
    name: str
    mode: str
    replay: bool
    tenth: str | None
    flops: float | None
    """Eager's arithmetic in matrix products and convolutions, for one call."""
    engines: dict[str, Measurement]

    def time(self, engine: str, statistic: str) -> float | None:
        """An engine's time, unless it did not run or gave a wrong answer."""
        measured = self.engines.get(engine)
        return getattr(measured, statistic) if measured and measured.status == "ok" else None

    def fastest(self, engines: tuple[str, ...], statistic: str) -> float | None:
        return min(filter(None, (self.time(name, statistic) for name in engines)), default=None)

    def lines(self) -> list[tuple[str, str]]:
        """The labels and statistics by which this row is judged."""
        if self.replay:
            labels = {"total": "total", "p50": "median", "p99": "p99"}
            return [(f"{self.name}, {label}", statistic) for label, statistic in labels.items()]
        return [(self.name, "median")]


@dataclass
class Results:
    machine: dict[str, Any]
    peak_gflops: dict[str, float] = field(default_factory=dict)
    """By mode, the best rate of a plain matrix product or convolution."""
    rows: list[RowResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        for row in saved["rows"]:
            row["engines"] = {name: Measurement(**m) for name, m in row["engines"].items()}
        return cls(saved["machine"], saved["peak_gflops"], [RowResult(**r) for r in saved["rows"]])
