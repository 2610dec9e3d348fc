"""The benchmark's results as Markdown."""

import statistics
from dataclasses import dataclass

from bench.lookup.workload import Point

MB = 1_000_000


@dataclass(frozen=True)
class RivalTimes:
    form: str  # The rival's fastest.
    rounds_us: list[float]


@dataclass(frozen=True)
class Result:
    point: Point
    ours_us: list[float]  # By round.
    rivals: dict[str, RivalTimes]
    largest_difference: float
    peak_memory_bytes: int

    def speedups(self, rival: str) -> list[float]:
        """By round, since the machine's speed drifts less within one."""
        return [theirs / ours for theirs, ours in zip(self.rivals[rival].rounds_us, self.ours_us, strict=True)]

    @property
    def allowed_memory_bytes(self) -> float:
        return 1.15 * self.point.workload.table_bytes + self.point.batch_bytes + self.point.output_bytes + 100 * MB

    @property
    def within_memory(self) -> bool:
        return self.peak_memory_bytes <= self.allowed_memory_bytes


def markdown(results: list[Result]) -> str:
    rivals = list(results[0].rivals)
    header = ["Workload", "Batch", "Shardwright (µs)"]
    header += [title for rival in rivals for title in (f"{rival} (µs)", "Its fastest form", "Speed-up (range)")]
    header += ["Largest difference", "Peak memory / allowed (MB)"]
    rows = [header, ["---"] * len(header), *map(_row, results)]
    lines = [f"| {' | '.join(row)} |" for row in rows] + [""]

    for rival in rivals:
        speedups = [result.speedups(rival) for result in results]
        mean = statistics.geometric_mean(map(statistics.median, speedups))
        by_round = [statistics.geometric_mean(one_round) for one_round in zip(*speedups, strict=True)]
        lines.append(
            f"Speed-up over {rival}, geometric mean of {len(results)} points: **{mean:.2f}x** {_range(by_round)}."
        )
    within = sum(result.within_memory for result in results)
    lines.append(
        f"Peak memory is within tables x 1.15 + batches + output + 100 MB at {within} of {len(results)} points."
    )
    return "\n".join(lines)


def _row(result: Result) -> list[str]:
    row = [result.point.workload.name, str(result.point.batch_size), _microseconds(result.ours_us)]
    for rival, times in result.rivals.items():
        speedups = result.speedups(rival)
        row += [_microseconds(times.rounds_us), times.form, f"{statistics.median(speedups):.2f}x {_range(speedups)}"]
    memory = f"{result.peak_memory_bytes / MB:,.0f} / {result.allowed_memory_bytes / MB:,.0f}"
    return [*row, f"{result.largest_difference:.1g}", memory if result.within_memory else f"**{memory}, over**"]


def _microseconds(rounds_us: list[float]) -> str:
    median = statistics.median(rounds_us)
    return f"{median:,.{1 if median < 100 else 0}f}"


def _range(ratios: list[float]) -> str:
    return f"({min(ratios):.2f} to {max(ratios):.2f})"
