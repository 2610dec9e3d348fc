"""Compares the planner with TorchRec's. Prints Markdown, and fails if TorchRec scores a plan otherwise.

tools/bazel build //cli:shardwright
tools/torchrec-python oracle bench/planner/compare.py [--no-timing]
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean, median

from bench.planner.problems import (
    SHARDWRIGHT,
    Baseline,
    Problem,
    Run,
    read_baselines,
    real_bytes,
    run_planner,
    write_random_config,
)

TORCHREC_CAP_S = 30.0
REPEATS = 5


@dataclass(frozen=True)
class Threshold:
    measure: str
    value: float
    limit: float
    is_ceiling: bool
    style: str = "{:.2%}"

    @property
    def holds(self) -> bool:
        return self.value <= self.limit if self.is_ceiling else self.value >= self.limit

    def cells(self) -> list[str]:
        limit = ("≤ " if self.is_ceiling else "≥ ") + self.style.format(self.limit)
        return [self.measure, self.style.format(self.value), limit, "met" if self.holds else "missed"]


@dataclass(frozen=True)
class Comparison:
    baseline: Baseline
    ours: Run
    score_ms: float  # By TorchRec's estimator.
    inference_gap: float
    torchrec_s: float | None

    def cells(self) -> list[str]:
        problem = self.baseline.problem
        cells = [
            problem.config.stem,
            str(problem.world_size),
            f"{problem.memory_bytes / 1e9:.3g} GB",
            f"{self.score_ms:.5g}",
            f"{self.baseline.stock_ms / self.score_ms:.3f}x",
            f"{self.baseline.tuned_ms / self.score_ms:.3f}x",
            f"{self.ours.gap:.2%}",
            f"{self.inference_gap:.2%}",
        ]
        if self.torchrec_s is None:
            return cells
        at_least = "≥ " if self.torchrec_s >= TORCHREC_CAP_S else ""
        speed_up = self.torchrec_s / self.ours.seconds
        return [
            *cells,
            f"{self.ours.seconds * 1e3:.0f} ms",
            f"{at_least}{self.torchrec_s:.2f} s",
            f"{at_least}{speed_up:.0f}x",
        ]


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def with_spare_memory(problem: Problem, spare: float) -> Problem:
    least = math.ceil(real_bytes(problem) * (1 + spare) / problem.world_size)
    return replace(problem, memory_bytes=max(problem.memory_bytes, least))


def measure_scaling(timed: bool) -> list[Threshold]:
    runs: dict[tuple[str, int], Run] = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in (1_000, 10_000):
            config = Path(folder, f"{count}.json")
            write_random_config(config, count)
            # With a table for each rank, some ranks must hold a table far above the mean size.
            problem = with_spare_memory(Problem(config, 1024, 8, 0), 0.5 if count > 1_000 else 10)
            for cost_model in ("inference", "torchrec"):
                runs[cost_model, count] = run_planner(problem, cost_model, 3 if timed else 1)
    peak_mb = max(run.peak_bytes for run in runs.values()) / 1e6
    thresholds = [Threshold("Peak memory, 10,000 tables on 1,024 ranks", peak_mb, 500, True, "{:.0f} MB")]
    for cost_model in ("inference", "torchrec") if timed else ():
        small, large = runs[cost_model, 1_000].seconds, runs[cost_model, 10_000].seconds
        measure = f"Time for 10,000 tables ({large:.2f} s) over 1,000, `{cost_model}`"
        thresholds.append(Threshold(measure, large / small, 20, True, "{:.1f}x"))
    return thresholds


def compare(baseline: Baseline, timed: bool) -> Comparison:
    # Late, so that torch's memory is not counted as the planner's in measure_scaling().
    from bench.planner.torchrec_planner import TorchRecPlanner

    problem = baseline.problem
    print(f"{problem.config.stem} on {problem.world_size} ranks", file=sys.stderr)
    torchrec = TorchRecPlanner(problem)
    ours = run_planner(problem, "torchrec", REPEATS if timed else 1)
    score_ms = torchrec.score_ms(ours.plan)
    if not math.isclose(score_ms, ours.plan["estimate"]["score_ms"], rel_tol=1e-9):
        raise RuntimeError(f"TorchRec scores the plan {score_ms}, not {ours.plan['estimate']['score_ms']}")
    inference_gap = run_planner(with_spare_memory(problem, 0.1), "inference").gap
    return Comparison(
        baseline, ours, score_ms, inference_gap, torchrec.time_planning(TORCHREC_CAP_S) if timed else None
    )


def judge(results: list[Comparison]) -> list[Threshold]:
    over_stock = [result.baseline.stock_ms / result.score_ms for result in results]
    over_tuned = [result.baseline.tuned_ms / result.score_ms for result in results]
    gaps = [result.ours.gap for result in results]
    inference_gaps = [result.inference_gap for result in results]
    thresholds = [
        Threshold("Our score above tuned TorchRec's, at worst", 1 / min(over_tuned) - 1, 0.001, True),
        Threshold(
            "Stock TorchRec's score over ours, geometric mean", geometric_mean(over_stock), 1.29, False, "{:.3f}x"
        ),
        Threshold(
            "Tuned TorchRec's score over ours, geometric mean", geometric_mean(over_tuned), 1.055, False, "{:.3f}x"
        ),
        Threshold("Certified gap, mean", fmean(gaps), 0.02, True),
        Threshold("Certified gap, worst", max(gaps), 0.07, True),
        Threshold("Certified gap under `inference`, mean", fmean(inference_gaps), 0.04, True),
        Threshold("Certified gap under `inference`, worst", max(inference_gaps), 0.10, True),
    ]
    speed_ups = [r.torchrec_s / r.ours.seconds for r in results if r.torchrec_s is not None and r.torchrec_s > 1]
    if speed_ups:
        measure = f"Speed-up on the {len(speed_ups)} problems where TorchRec takes over 1 s"
        thresholds.append(Threshold(f"{measure}, least", min(speed_ups), 30, False, "{:.0f}x"))
        thresholds.append(
            Threshold("The same, geometric mean (at least)", geometric_mean(speed_ups), 100, False, "{:.0f}x")
        )
    return thresholds


def gaps_when_serving(baselines: list[Baseline], serving: str) -> list[str]:
    problems = [with_spare_memory(replace(baseline.problem, serving=serving), 0.1) for baseline in baselines]
    gaps = [run_planner(problem, "inference").gap for problem in problems]
    return [f"`{serving}`", *(f"{summary(gaps):.1%}" for summary in (median, fmean, max))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-timing", action="store_true", help="skip all timing, and so TorchRec's search")
    parser.add_argument("--only", metavar="WORKLOAD", help="one workload's problems; no thresholds are judged")
    parser.add_argument("--each-serving", action="store_true", help="only the gaps in each way of serving")
    arguments = parser.parse_args()
    timed = not arguments.no_timing
    baselines = [b for b in read_baselines() if arguments.only in (None, b.problem.config.stem)]
    if not baselines:
        parser.error(f"planner_baselines.csv has no workload {arguments.only!r}")
    if not SHARDWRIGHT.exists():
        parser.error("build the planner first: tools/bazel build //cli:shardwright")

    if arguments.each_serving:
        rows = [gaps_when_serving(baselines, serving) for serving in ("local", "per_rank", "front_end", "same_batch")]
        print_table(["Serving", "Median", "Mean", "Worst"], rows)
        return

    scaling = [] if arguments.only else measure_scaling(timed)
    results = [compare(baseline, timed) for baseline in baselines]
    header = ["Workload", "Ranks", "Memory", "Our score, ms", "Stock / ours", "Tuned / ours", "Gap", "Gap, `inference`"]
    print_table(header + ["Our time", "TorchRec's", "Speed-up"] * timed, (result.cells() for result in results))
    if arguments.only:
        return
    thresholds = judge(results) + scaling
    print_table(["Measure", "Result", "Threshold", ""], (threshold.cells() for threshold in thresholds))


if __name__ == "__main__":
    main()
