"""Where the time of a call goes."""

from dataclasses import asdict, dataclass
from typing import Any

from fusion_backend.text import columns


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
