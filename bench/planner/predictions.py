"""Predicted against measured time after `calibrate`: tools/torchrec-python rival bench/planner/predictions.py

Prints Markdown.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from bench.lookup.settings import positive
from bench.lookup.workload import ROW_CAPS, make_workload
from bench.planner.timing import Setting, Subject, with_range
from tools.interop.command import ROOT, Shardwright

# A config, its row cap and its type. They get random weights, which are slow to make.
OTHERS = [
    ("criteo_1tb_torchrec", 200_000, "INT8"),
    ("nvidia_de_small", 200_000, "INT8"),
    ("hugectr_180table", 15_000, "INT8"),
    ("ranking_request", 100_000, "INT8"),
    ("mlperf_dlrm_v2", 200_000, "INT4"),
    ("mlperf_dlrm_v2", 100_000, "FP16"),
]
# By batch size, and whether each rank is a process.
COLUMNS = [(1, False), (32, False), (512, False), (1, True), (512, True)]


def list_subjects(scratch: Path) -> list[Subject]:
    workloads = [make_workload(name, scratch) for name in ROW_CAPS]
    subjects = [Subject(workload.name, workload.tables, workload.weights_file) for workload in workloads]
    for name, cap, data_type in OTHERS:
        tables = json.loads((ROOT / "configs" / f"{name}.json").read_text())["tables"]
        capped = [t | {"num_embeddings": min(t["num_embeddings"], cap), "data_type": data_type} for t in tables]
        subjects.append(Subject(f"{name}, {data_type}, {cap:,} rows", capped))
    return subjects


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=3, help="each calibrates anew, and times every point")
    parser.add_argument("--topology", type=Path, help="use these constants, and do not calibrate")
    parser.add_argument("--scratch", type=Path, default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    shardwright = Shardwright.from_options(options)
    subjects = list_subjects(options.scratch)

    # By subject and column, an entry for each round.
    measured: dict[tuple[str, tuple[int, bool]], list[float]] = defaultdict(list)
    ratios: dict[tuple[str, tuple[int, bool]], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        topology = options.topology or Path(scratch) / "topology.json"
        for _ in range(options.rounds):
            if not options.topology:
                start = time.monotonic()
                shardwright("calibrate", "-o", topology)
                print(f"Calibrated in {time.monotonic() - start:.0f} s: {topology.read_text()}", file=sys.stderr)
            for subject in subjects:
                for column in COLUMNS:
                    setting = Setting(shardwright, topology, subject, *column)
                    plan = setting.plan(Path(scratch) / "plan.json", replicas=False)
                    ms = setting.measured_ms(plan)
                    measured[subject.name, column].append(ms)
                    ratios[subject.name, column].append(setting.predicted_ms(plan) / ms)

    titles = [f"Batch {size}{', two processes' if processes else ''}" for size, processes in COLUMNS]
    print(f"Measured µs, and predicted over measured. Medians of {options.rounds} rounds.\n")
    print("| Workload |", " | ".join(titles), "|\n|" + "---|" * (len(COLUMNS) + 1))
    for subject in subjects:
        keys = [(subject.name, column) for column in COLUMNS]
        cells = [f"{1000 * statistics.median(measured[k]):,.1f}, {statistics.median(ratios[k]):.2f}x" for k in keys]
        print(f"| {subject.name} |", " | ".join(cells), "|")

    errors = {key: abs(statistics.median(point) - 1) for key, point in ratios.items()}
    medians = [statistics.median(errors[subject.name, column] for subject in subjects) for column in COLUMNS]
    print("| Median error |", " | ".join(f"{median:.0%}" for median in medians), "|\n")
    by_round = [[abs(point[r] - 1) for point in ratios.values()] for r in range(options.rounds)]
    for name, decile in (("in the median", 4), ("at the 90th percentile", 8)):
        overall, *alone = (statistics.quantiles(each, n=10)[decile] for each in (errors.values(), *by_round))
        print(f"Error {name} of {len(errors)} points: **{overall:.1%}**. One round alone: {with_range(alone, '.0%')}.")


if __name__ == "__main__":
    main()
