"""The benchmark's problems, and running `shardwright plan` on them."""

import csv
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SHARDWRIGHT = ROOT / "bazel-bin/cli/shardwright"
BATCH_SIZE = 512


@dataclass(frozen=True)
class Table:
    name: str
    num_embeddings: int
    embedding_dim: int
    pooling_factors: list[float]


@dataclass(frozen=True)
class Problem:
    config: Path
    world_size: int
    local_world_size: int
    memory_bytes: int
    serving: str = "local"

    def tables(self) -> list[Table]:
        tables = []
        for entry in json.loads(self.config.read_text())["tables"]:
            names = [f"{entry['name']}_{i}" for i in range(entry["count"])] if "count" in entry else [entry["name"]]
            factors = entry.get("pooling_factors", [1.0])
            tables += [Table(name, entry["num_embeddings"], entry["embedding_dim"], factors) for name in names]
        return tables

    def flags(self) -> list[str]:
        return [
            *(str(self.config), "--device", "cuda", "--batch-size", str(BATCH_SIZE)),
            *("--world-size", str(self.world_size), "--local-world-size", str(self.local_world_size)),
            *("--memory", str(self.memory_bytes), "--serving", self.serving),
        ]


@dataclass(frozen=True)
class Baseline:
    """TorchRec's scores under its own cost model: as it comes, and with the best of six settings."""

    problem: Problem
    stock_ms: float
    tuned_ms: float


def read_baselines() -> list[Baseline]:
    with Path(__file__).with_name("planner_baselines.csv").open() as file:
        return [
            Baseline(
                Problem(
                    ROOT / "configs" / f"{row['workload']}.json",
                    int(row["world_size"]),
                    int(row["local_world_size"]),
                    int(row["memory_bytes"]),
                ),
                float(row["torchrec_stock_ms"]),
                float(row["torchrec_tuned_ms"]),
            )
            for row in csv.DictReader(file)
        ]


def write_random_config(path: Path, count: int) -> None:
    """Tables that all differ, so that the planner cannot treat any two as one kind."""
    generator = random.Random(1)
    tables = [
        {
            "name": f"t{i}",
            "num_embeddings": round(10 ** generator.uniform(2, 7.5)),
            "embedding_dim": generator.choice([16, 32, 64, 128, 256]),
            "pooling_factors": [round(10 ** generator.uniform(0, 2), 2)],
        }
        for i in range(count)
    ]
    path.write_text(json.dumps({"tables": tables}))


@dataclass(frozen=True)
class Run:
    plan_text: bytes
    seconds: float  # Of the whole process: starting, reading, planning, validating and writing.
    peak_bytes: int  # Linux counts this script's own peak in it, so it holds only before torch is imported.

    @property
    def plan(self) -> Any:
        return json.loads(self.plan_text)

    @property
    def gap(self) -> float:
        return float(self.plan["estimate"]["score_ms"] / self.plan["estimate"]["lower_bound_ms"] - 1)


def run_planner(problem: Problem, cost_model: str, repeats: int = 1) -> Run:
    """At tolerance 0. Takes the median time, and checks that every run gives the same bytes."""
    times, texts, peak_bytes = [], set(), 0
    for _ in range(repeats):
        with tempfile.TemporaryFile() as plan, tempfile.TemporaryFile() as log:
            command = [str(SHARDWRIGHT), "plan", *problem.flags(), "--cost-model", cost_model, "--tolerance", "0"]
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=plan, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != 0:
                log.seek(0)
                raise RuntimeError(f"{' '.join(command)} failed: {log.read().decode()}")
            plan.seek(0)
            texts.add(plan.read())
            peak_bytes = max(peak_bytes, usage.ru_maxrss * 1024)
    if len(texts) > 1:
        raise RuntimeError(f"{problem} gave different plans on different runs")
    return Run(texts.pop(), statistics.median(times), peak_bytes)


def real_bytes(problem: Problem) -> int:
    """What the tables take when each lies whole, with padding and buffers, by `shardwright check`."""
    whole = {table.name: {"sharding_type": "table_wise", "ranks": [0]} for table in problem.tables()}
    report = subprocess.run(
        [SHARDWRIGHT, "check", *problem.flags(), "--memory", str(2**60), "--plan", "/dev/stdin", "--json"],
        input=json.dumps({"plan": {"ebc": whole}}).encode(),
        capture_output=True,
        check=True,
    )
    return int(json.loads(report.stdout)["ranks"][0]["bytes"])
