"""How small plans are, and how little `plan --from` moves: python3 -m bench.planner.stability

It prints Markdown. Build //cli:shardwright first.
"""

import json
import random
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from bench.planner.compare import print_table, with_spare_memory
from bench.planner.problems import SHARDWRIGHT, Problem, read_baselines, real_bytes, write_random_config

SERVINGS = ("local", "per_rank")


def plan(problem: Problem, output: Path, *flags: object) -> dict[str, Any]:
    start = time.perf_counter()
    command = [SHARDWRIGHT, "plan", *problem.flags(), "-o", output, "--json", *flags]
    report: dict[str, Any] = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return report | {"seconds": time.perf_counter() - start}


def total_bytes(report: dict[str, Any]) -> int:
    return sum(rank["bytes"] for rank in report["ranks"])


def moved_share(report: dict[str, Any]) -> float:
    return float(report["moved_bytes"] / (report["moved_bytes"] + report["kept_bytes"]))


def with_more_traffic(problem: Problem, table: int, path: Path) -> Problem:
    tables = [dict(vars(each)) for each in problem.tables()]
    tables[table]["pooling_factors"] = [1.05 * factor for factor in tables[table]["pooling_factors"]]
    path.write_text(json.dumps({"tables": tables}))
    return replace(problem, config=path)


def measure_changes(serving: str, folder: Path) -> list[list[str]]:
    old, new = folder / "old.json", folder / "new.json"
    generator = random.Random(1)
    sizes, best_sizes, moved, lost, grown, grown_lost = [], [], [], [], [], []
    for baseline in read_baselines():
        problem = with_spare_memory(replace(baseline.problem, serving=serving), 0.1)
        whole_bytes, tables = real_bytes(problem), problem.tables()
        best_sizes.append(total_bytes(plan(problem, old, "--tolerance", 0)) / whole_bytes)
        sizes.append(total_bytes(plan(problem, old)) / whole_bytes)
        busiest = max(range(len(tables)), key=lambda t: sum(tables[t].pooling_factors) * tables[t].embedding_dim)
        for table in (busiest, generator.randrange(len(tables))):
            report = plan(with_more_traffic(problem, table, folder / "config.json"), new, "--from", old)
            moved.append(moved_share(report))
            lost.append(report["score_lost"])
        ranks = problem.world_size + 1
        hosts = problem.local_world_size if problem.local_world_size < problem.world_size else ranks
        report = plan(replace(problem, world_size=ranks, local_world_size=hosts), new, "--from", old)
        grown.append(moved_share(report) * ranks)
        grown_lost.append(report["score_lost"])
    rows = [
        ("Bytes over the tables', at tolerance 0", best_sizes, "{:.2f}x"),
        ("The same by default", sizes, "{:.2f}x"),
        ("5% more traffic on one table: bytes moved", moved, "{:.2%}"),
        ("The same: score lost", lost, "{:.2%}"),
        ("One rank added to n: bytes moved, over 1/(n+1)", grown, "{:.2f}x"),
        ("The same: score lost", grown_lost, "{:.2%}"),
    ]
    return [[f"`{serving}`", name, *(form.format(f(each)) for f in (median, fmean, max))] for name, each, form in rows]


def measure_time(serving: str, folder: Path) -> list[str]:
    write_random_config(folder / "large.json", 10_000)
    problem = with_spare_memory(Problem(folder / "large.json", 1024, 8, 0, serving), 0.5)
    old, new = folder / "old.json", folder / "new.json"
    cases: list[tuple[Problem, Path, list[object]]] = [
        (problem, old, []),
        (with_more_traffic(problem, 0, folder / "config.json"), new, ["--from", old]),
        (replace(problem, world_size=1032), new, ["--from", old]),
    ]
    times = [median(plan(each, path, *flags)["seconds"] for _ in range(3)) for each, path, flags in cases]
    return [f"`{serving}`", *(f"{seconds:.2f} s" for seconds in times)]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        header = ["10,000 tables on 1,024 ranks", "Fresh", "`--from`, other traffic", "`--from`, one more host"]
        print_table(header, [measure_time(serving, Path(scratch)) for serving in (*SERVINGS, "front_end")])
        rows = [row for serving in SERVINGS for row in measure_changes(serving, Path(scratch))]
        print_table(["Serving", "Measure", "Median", "Mean", "Worst"], rows)


if __name__ == "__main__":
    main()
