"""Times two processes over Gloo, side by side with TorchRec: tools/torchrec-python rival bench/processes/compare.py

Prints a Markdown table.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bench.lookup.settings import positive
from bench.lookup.workload import BATCH_SIZES, WORLD_SIZE, Workload, make_workload
from tools.interop.command import Shardwright

WORKLOADS = ["criteo_kaggle", "mlperf_dlrm_v2"]
WARMUP_CALLS, TIMED_CALLS = 20, 100


def write_batches(workload: Workload, batch_size: int, folder: Path) -> list[str]:
    """Uniform ids, different on each rank and in each call. The names have {rank} in them."""
    rng = np.random.default_rng(batch_size)
    keys = {"keys": json.dumps([table["name"] for table in workload.tables])}
    names = [str(folder / f"{batch_size}-{call}-{{rank}}") for call in range(WARMUP_CALLS + TIMED_CALLS)]
    for name in names:
        for rank in range(WORLD_SIZE):
            values, lengths = [], []
            for table in workload.tables:
                lengths.append((table["pooling_factors"][0] + rng.random(batch_size)).astype(np.int32))
                values.append(rng.integers(table["num_embeddings"], size=lengths[-1].sum()))
            batch = {"values": np.concatenate(values), "lengths": np.concatenate(lengths)}
            save_file(batch, name.replace("{rank}", str(rank)), metadata=keys)
    return names


def write_config(workload: Workload, folder: Path) -> Path:
    """Given the choice, our planner would replicate tables this small, and then no request would use the network."""
    split = {"sharding_types": ["table_wise", "column_wise", "row_wise"]}
    config = {"tables": [{**table, "constraints": split} for table in workload.tables]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def time_ours(shardwright: Shardwright, workload: Workload, problem: list[object], batches: list[str]) -> float:
    """`problem` is the config and any further flags."""
    report = shardwright(
        *("bench", *problem, "--weights", workload.weights_file),
        *("--processes", "--world-size", WORLD_SIZE, "--threads", 1, "--json"),
        *("--warmup", WARMUP_CALLS, "--iterations", TIMED_CALLS),
        *(word for batch in batches for word in ("--input", batch)),
    )
    return float(json.loads(report)["latency_us"]["p50"])


def time_torchrec(workload: Workload, batches: dict[int, list[str]], folder: Path) -> dict[int, dict[str, float]]:
    """Microseconds by batch size, then by form."""
    job = {"config": workload.config, "batches": batches, "warmup_calls": WARMUP_CALLS}
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "store").unlink(missing_ok=True)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("torchrec_rank.py")
    ranks = [subprocess.Popen([sys.executable, script, folder, str(r)], env=environment) for r in range(WORLD_SIZE)]
    if any([rank.wait() for rank in ranks]):
        sys.exit("error: TorchRec failed")
    return {int(size): us for size, us in json.loads((folder / "times.json").read_text()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    shardwright = Shardwright.from_options(options)

    rows, speedups = [], []
    for name in WORKLOADS:
        workload = make_workload(name, options.scratch)
        ours: dict[int, list[float]] = {size: [] for size in BATCH_SIZES}
        theirs = []
        with tempfile.TemporaryDirectory() as scratch:
            batches = {size: write_batches(workload, size, Path(scratch)) for size in BATCH_SIZES}
            config = write_config(workload, Path(scratch))
            os.sync()
            for _ in range(options.rounds):
                theirs.append(time_torchrec(workload, batches, Path(scratch)))
                for size in BATCH_SIZES:
                    ours[size].append(time_ours(shardwright, workload, [config, "--batch-size", size], batches[size]))
        for size in BATCH_SIZES:
            forms = {form: [times[size][form] for times in theirs] for form in theirs[0][size]}
            form, rival = min(forms.items(), key=lambda entry: statistics.median(entry[1]))
            ratios = [a / b for a, b in zip(rival, ours[size], strict=True)]
            speedups.append(statistics.median(ratios))
            rows.append(
                f"| {name} | {size} | {statistics.median(ours[size]):,.0f} | {statistics.median(rival):,.0f} "
                f"| {form} | {speedups[-1]:.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) |"
            )

    print(f"TorchRec {version('torchrec')}. Medians and ranges of {options.rounds} rounds.\n")
    print("| Workload | Batch on each rank | Shardwright (µs) | TorchRec (µs) | Its faster form | Speed-up (range) |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")
    print(f"\nGeometric mean: **{statistics.geometric_mean(speedups):.1f}x**.")


if __name__ == "__main__":
    main()
