"""Times this checkout beside another: tools/torchrec-python rival -m bench.revisions OTHER_CHECKOUT

It runs the workloads of bench/lookup and bench/processes, under the same plans on both sides, and prints Markdown.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.lookup.contender import race
from bench.lookup.native import Native, plan_flags
from bench.lookup.settings import positive
from bench.lookup.workload import BATCH_SIZES, ROW_CAPS, WORLD_SIZE, Workload, make_point, make_workload
from bench.processes.compare import TIMED_CALLS, WARMUP_CALLS, WORKLOADS, write_batches
from tools.interop.command import ROOT, Shardwright

# For one batch size: the microseconds of each round, on this checkout and on the other.
Times = tuple[list[float], list[float]]


def in_one_process(workload: Workload, plan: list[object], other: Path, rounds: int) -> Iterator[Times]:
    with Native(workload, *plan) as ours, Native(workload, *plan, checkout=other) as theirs:
        for size in BATCH_SIZES:
            row = race(make_point(workload, size), {"ours": ours, "theirs": theirs}, rounds)
            first, second = ([*map(statistics.median, timing.rounds_us)] for timing in row.timings.values())
            yield first, second


def time_ours(shardwright: Shardwright, workload: Workload, problem: list[object], batches: list[str]) -> float:
    """`problem` is the config and any further flags."""
    report = shardwright(
        *("bench", *problem, "--weights", workload.weights_file),
        *("--processes", "--world-size", WORLD_SIZE, "--threads", 1, "--json"),
        *("--warmup", WARMUP_CALLS, "--iterations", TIMED_CALLS),
        *(word for batch in batches for word in ("--input", batch)),
    )
    return float(json.loads(report)["latency_us"]["p50"])


def in_two_processes(workload: Workload, plan: list[object], other: Path, rounds: int) -> Iterator[Times]:
    commands = [Shardwright.built(ROOT), Shardwright.built(other)]
    for size in BATCH_SIZES:
        times: Times = ([], [])
        with tempfile.TemporaryDirectory() as scratch:
            batches = write_batches(workload, size, Path(scratch))
            problem = [workload.config_file, *plan, "--batch-size", size]
            for index in range(rounds):
                for side in (index % 2, 1 - index % 2):
                    times[side].append(time_ours(commands[side], workload, problem, batches))
        yield times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="another checkout of Shardwright")
    parser.add_argument("--processes", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    parser.add_argument("--workloads", nargs="+", choices=ROW_CAPS, default=list(ROW_CAPS))
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--scratch", type=Path, default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)

    print("Our time over the other's: the median and range of the rounds.\n")
    print("| Processes | Workload | Plan |", " | ".join(f"Batch {size}" for size in BATCH_SIZES), "|")
    print("|---" * (3 + len(BATCH_SIZES)) + "|")
    for processes in options.processes:
        measure, medians = in_one_process if processes == 1 else in_two_processes, []
        for name in options.workloads if processes == 1 else [w for w in WORKLOADS if w in options.workloads]:
            workload = make_workload(name, options.scratch)
            for plan in ("table_wise", "row_wise"):
                cells = []
                for ours, theirs in measure(workload, plan_flags(workload, plan), options.other, options.rounds):
                    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
                    medians.append(statistics.median(ratios))
                    cells.append(f"{medians[-1]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
                print(f"| {processes} | {name} | {plan} |", " | ".join(cells), "|", flush=True)
        print(f"| {processes} | Geometric mean of all | | **{statistics.geometric_mean(medians):.2f}** | | |")


if __name__ == "__main__":
    main()
