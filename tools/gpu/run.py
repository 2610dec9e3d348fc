"""Checks and measures this machine's GPU. tools/gpu-run starts it, from within a kit."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.gpu.checks import Check, run_check
from tools.gpu.results import Results
from tools.gpu.stages import STAGES, Host, Stage

KIT = Path(__file__).parents[3]
EMULATED_GPUS = 4


def parse_stages(text: str) -> list[Stage]:
    names = {name.strip() for name in text.split(",")}
    if unknown := names - {stage.name for stage in STAGES}:
        raise argparse.ArgumentTypeError(f"there is no stage {min(unknown)!r}")
    return [stage for stage in STAGES if stage.name in names]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-run FOLDER", description="Checks and measures this machine's GPU.")
    parser.add_argument("--rehearse", action="store_true", help="use emulated GPUs and tiny sizes")
    names = ",".join(stage.name for stage in STAGES)
    parser.add_argument("--stages", type=parse_stages, default=STAGES, metavar="NAME,...", help=f"some of {names}")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="by default FOLDER/results")
    parser.add_argument("--seconds", type=int, default=560, metavar="N", help="for the whole run; by default 560")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    return parser.parse_args()


def list_gpus() -> list[str]:
    """Those that CUDA_VISIBLE_DEVICES leaves."""
    if shutil.which("nvidia-smi") is None:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    chosen = [] if visible is None else [f"--id={visible}"]
    result = subprocess.run([*query, *chosen], capture_output=True, text=True, timeout=30, check=False)
    return [line.replace(", ", ", driver ") for line in result.stdout.splitlines()] if result.returncode == 0 else []


def run_stage(stage: Stage, host: Host, results: Results, deadline: float) -> None:
    def run(check: Check) -> None:
        results.add(*run_check(stage.name, check, KIT / "source", deadline))

    checks = stage.checks(host)
    with ThreadPoolExecutor(len(checks) if stage.is_parallel else 1) as pool:
        list(pool.map(run, checks))


def main() -> int:
    arguments = parse_arguments()
    kit = json.loads((KIT / "kit.json").read_text())
    gpus = ["emulated GPU"] * EMULATED_GPUS if arguments.rehearse else list_gpus()
    if not gpus:
        sys.exit("error: nvidia-smi shows no GPU; to try the kit without one, add --rehearse")
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None or sys.version_info < (3, 12):
        sys.exit(f"error: {sys.executable} is not Python 3.12 or later with PyTorch; name another in $PYTHON")
    version = importlib.metadata.version("torch")
    problem = "" if version.partition("+")[0] == kit["torch"] else f"the kit is for PyTorch {kit['torch']}"
    host = Host(
        KIT, arguments.results.absolute(), arguments.rehearse, len(gpus), Path(torch.origin).with_name("lib"), problem
    )
    machine = f"{len(gpus)} x {gpus[0]}, {os.cpu_count()} CPUs, PyTorch {version}, Shardwright {kit['commit']}."
    print(machine, flush=True)
    results = Results(host.results, machine, host.is_rehearsal)

    # A stage must end by its place in the whole run, so it also gets what earlier ones have left over.
    deadline = arguments.started
    for stage in arguments.stages:
        deadline += arguments.seconds * stage.seconds / sum(each.seconds for each in arguments.stages)
        run_stage(stage, host, results, deadline)

    print(f"\n{results.report()}\nThat took {time.time() - arguments.started:.0f} s. The files are in {host.results}")
    print(", ".join(f"{results.count(status)} {status}" for status in ("passed", "failed", "skipped")))
    return 1 if results.count("failed") or not results.count("passed") else 0


if __name__ == "__main__":
    sys.exit(main())
