"""Where the core's time and work go."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from kt_kernel import _core


class Stage(NamedTuple):
    calls: int
    seconds: float
    flops: int
    weight_bytes: int


@dataclass
class Profile:
    """Work is counted as it is issued, padding included. `scratch_bytes` is the most that a call took of one pool's."""

    stages: dict[str, Stage] = field(default_factory=dict)
    scratch_bytes: int = 0

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages.values())

    @property
    def flops(self) -> int:
        return sum(stage.flops for stage in self.stages.values())

    @property
    def weight_bytes(self) -> int:
        return sum(stage.weight_bytes for stage in self.stages.values())

    def __str__(self) -> str:
        lines = [f"{'stage':<20}{'calls':>8}{'ms':>10}{'share':>8}{'GFLOP/s':>10}{'GB/s':>8}"]
        for name, (calls, seconds, flops, weight_bytes) in self.stages.items():
            rates = f"{flops / seconds / 1e9:>10.1f}{weight_bytes / seconds / 1e9:>8.1f}"
            lines.append(f"{name:<20}{calls:>8}{seconds * 1e3:>10.2f}{seconds / self.seconds:>8.1%}{rates}")
        return "\n".join(lines)


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every layer of the process. The result is filled in when the block ends."""
    result = Profile()
    _core.start_profile()
    try:
        yield result
    finally:
        stages, result.scratch_bytes = _core.stop_profile()
        result.stages = {name: Stage(*figures) for name, figures in stages.items()}
