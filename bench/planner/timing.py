"""Plans, predicts and times a model with one thread in each process, through the `shardwright` command."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.lookup.workload import WORLD_SIZE
from tools.interop.command import Shardwright
from tools.interop.torchrec_model import Json

SECONDS_PER_TURN, MIN_CALLS = 0.4, 7


@dataclass(frozen=True)
class Subject:
    name: str
    tables: list[Json]
    weights: Path | None = None  # None: random ones.

    def write_config(self, path: Path, *, replicas: bool) -> Path:
        """Given the choice, the planner would replicate tables this small, and no request would use the network."""
        split = {} if replicas else {"constraints": {"sharding_types": ["table_wise", "column_wise", "row_wise"]}}
        path.write_text(json.dumps({"tables": [table | split for table in self.tables]}))
        return path


@dataclass(frozen=True)
class Setting:
    shardwright: Shardwright
    topology: Path
    subject: Subject
    batch_size: int
    processes: bool  # Otherwise one process holds both ranks.

    def plan(self, path: Path, *, replicas: bool) -> Path:
        self._run("plan", path, "-o", path, replicas=replicas)
        return path

    def predicted_ms(self, plan: Path) -> float:
        return float(json.loads(self._run("check", plan, "--plan", plan, "--json"))["predicted_ms"])

    def measured_ms(self, plan: Path) -> float:
        """The median call, on Zipf ids that differ by call and by rank. Of two processes, the slower."""
        calls = max(round(1000 * SECONDS_PER_TURN / self.predicted_ms(plan)), MIN_CALLS)
        flags: list[object] = ["--plan", plan, "--threads", 1, "--warmup", max(calls // 3, 3), "--iterations", calls]
        flags += ["--weights", self.subject.weights] if self.subject.weights else []
        flags += ["--processes"] if self.processes else []
        report = json.loads(self._run("bench", plan, "--json", *flags))
        times_us = [rank["p50_us"] for rank in report["processes"]] if self.processes else [report["latency_us"]["p50"]]
        return float(max(times_us)) / 1000

    def _run(self, command: str, plan: Path, *flags: object, replicas: bool = True) -> str:
        config = self.subject.write_config(plan.with_suffix(".config"), replicas=replicas)
        problem = [config, "--topology", self.topology, "--world-size", WORLD_SIZE, "--batch-size", self.batch_size]
        return self.shardwright(command, *problem, "--serving", "per_rank" if self.processes else "local", *flags)


def with_range(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
