"""What was measured, as plain values that can be saved and reported again."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Timing:
    rounds_us: list[list[float]]  # Every timed call, by round.
    form: str = ""

    @property
    def medians_us(self) -> list[float]:
        return [statistics.median(calls) for calls in self.rounds_us]

    @property
    def median_us(self) -> float:
        return statistics.median(self.medians_us)

    @property
    def p99_us(self) -> float:
        calls = sorted(time for one_round in self.rounds_us for time in one_round)
        return calls[math.ceil(0.99 * len(calls)) - 1]


@dataclass(frozen=True)
class Row:
    """Contenders that took turns on the same work."""

    workload: str
    batch_size: int
    timings: dict[str, Timing]
    facts: dict[str, float] = field(default_factory=dict)

    def ratios(self, above: str, below: str) -> list[float]:
        """One's time over another's, by round, since the machine's speed drifts less within one."""
        return [a / b for a, b in zip(self.timings[above].medians_us, self.timings[below].medians_us, strict=True)]

    def ratio(self, above: str, below: str) -> float:
        return statistics.median(self.ratios(above, below))


def save_rows(rows: list[Row], file: Path) -> None:
    file.write_text(json.dumps([asdict(row) for row in rows]))


def load_rows(file: Path) -> list[Row]:
    return [
        Row(**row | {"timings": {name: Timing(**timing) for name, timing in row["timings"].items()}})
        for row in json.loads(file.read_text())
    ]
