"""Times two processes side by side with TorchRec: tools/torchrec-python rival bench/processes/compare.py

Both have FP32 tables and are called from Python. Prints a Markdown table, and fails if their outputs differ.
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

from bench.lookup.package import install_package
from bench.lookup.settings import positive
from bench.lookup.workload import BATCH_SIZES, MODULE_PATH, WORLD_SIZE, Workload, make_workload
from bench.planner.timing import with_range
from bench.processes.timed_rank import OUR_FORMS, TORCHREC_FORMS
from tools.interop.command import ROOT
from tools.interop.torchrec_model import POOLED, module_config

WORKLOADS = ["criteo_kaggle", "mlperf_dlrm_v2"]
MOST_ROWS = 200_000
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


def time_forms(workload: Workload, batches: dict[int, list[str]], folder: Path) -> dict[int, dict[str, float]]:
    """Microseconds by batch size, then by form."""
    job = {"config": workload.config, "batches": batches, "warmup_calls": WARMUP_CALLS}
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "store").unlink(missing_ok=True)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(folder / "package")])
    script = Path(__file__).with_name("timed_rank.py")
    ranks = [subprocess.Popen([sys.executable, script, folder, str(r)], env=environment) for r in range(WORLD_SIZE)]
    if any([rank.wait() for rank in ranks]):
        sys.exit("error: a rank failed")
    return {int(size): us for size, us in json.loads((folder / "times.json").read_text()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid")
    options = parser.parse_args()

    print(f"TorchRec {version('torchrec')}. Medians and ranges of {options.rounds} rounds.\n")
    print(
        "| Workload | Batch on each rank | TorchRec (µs) | Shardwright | Speed-up | Over Gloo | Speed-up |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        install_package(folder)
        for name in WORKLOADS:
            whole = make_workload(name, options.scratch)
            tables = [t | {"num_embeddings": min(t["num_embeddings"], MOST_ROWS)} for t in whole.tables]
            workload = Workload(name, {"modules": [module_config(MODULE_PATH, POOLED, *tables)]}, Path())
            batches = {size: write_batches(workload, size, folder) for size in BATCH_SIZES}
            os.sync()
            rounds = [time_forms(workload, batches, folder) for _ in range(options.rounds)]
            for size in BATCH_SIZES:
                forms = {form: [times[size][form] for times in rounds] for form in rounds[0][size]}
                rival = min((forms[form] for form in TORCHREC_FORMS), key=statistics.median)
                cells = [name, str(size), f"{statistics.median(rival):,.0f}"]
                for ours in (forms[form] for form in OUR_FORMS):
                    ratios = [a / b for a, b in zip(rival, ours, strict=True)]
                    cells += [f"{statistics.median(ours):,.0f}", with_range(ratios, ".1f")]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
