"""What `capacity` predicts against what one server takes: tools/torchrec-python rival -m bench.server.capacity

The server has one core. perf_analyzer has another, and sends gRPC requests at random times, whether or not earlier
ones have been answered. It prints Markdown.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection
from torchrec.models.dlrm import DLRM

from bench.lookup.package import install_package, server_program, wheel_command
from bench.lookup.settings import positive
from bench.packaged_dlrm import DENSE_FEATURES, make_inputs, make_tables
from bench.server.compare import DENSE_LAYERS, perf_analyzer, write_batches
from bench.server.servers import Running, shardwright_server

# The dense layers, the batch, and the target for the 99th percentile in ms.
CASES = [("Small", 32, 5), ("Small", 512, 15), ("Reference", 32, 10), ("Reference", 256, 50)]
BISECTIONS = 5


@dataclass(frozen=True)
class Load:
    server: Running
    data: Path
    core: int
    seconds: int

    def run(self, qps: float) -> tuple[float, float]:
        """The 99th percentile, and the server's CPU time for a request, in ms."""
        report, requests = self.data.with_suffix(".csv"), max(round(qps * self.seconds), 200)
        flags = ["--async", "--request-rate-range", qps, "--request-distribution", "poisson", "--max-threads", 1]
        command = perf_analyzer(self.server, "grpc", self.data, *flags, "--request-count", requests, "-f", report)
        before = self.server.cpu_seconds()
        if subprocess.run(["taskset", "-c", str(self.core), *command], capture_output=True, check=False).returncode:
            return float("inf"), 0  # The server refused requests.
        cpu_ms = 1000 * (self.server.cpu_seconds() - before) / requests
        with report.open() as file:
            return float(next(csv.DictReader(file))["p99 latency"]) / 1000, cpu_ms

    def most_qps(self, target_ms: float, too_many: float) -> tuple[float, float]:
        """The load at which the target is first missed, and the CPU time for a request just below it."""
        low, high, cpu_ms = 0.0, too_many, 0.0
        for _ in range(BISECTIONS):
            p99_ms, took_ms = self.run(qps := (low + high) / 2)
            low, high, cpu_ms = (qps, high, took_ms) if p99_ms <= target_ms else (low, qps, cpu_ms)
        return (low + high) / 2, cpu_ms


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=positive, default=5, help="at each load")
    parser.add_argument("--topology", type=Path, help="from `calibrate`; by default the built-in costs")
    options = parser.parse_args()
    cores = os.sched_getaffinity(0)
    server_core, client_core, *_ = cores
    torch.manual_seed(0)
    header = ["Dense layers", "Batch", "p99 target (ms)", "CPU ms a query", "Measured"]
    header += ["p99 at a fifth of the load", "Most queries a second", "Measured", "Predicted / measured"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder, tables = Path(scratch), make_tables()
        shardwright, command = install_package(folder), wheel_command(folder)
        os.environ["SHARDWRIGHT_LIBTORCH"] = torch.__path__[0]
        for name, layers in DENSE_LAYERS.items():
            model = DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, *layers).eval()
            shardwright.package(model, make_inputs(tables, 32), folder / name / "dlrm")
        os.sync()
        os.sched_setaffinity(0, {server_core})
        for name, samples, target_ms in CASES:
            package = folder / name / "dlrm"
            question = ["--qps", 1, "--p99-ms", target_ms, "--memory", "8GiB", "--cores", 1, "--spare-replicas", 0]
            question += ["--topology", options.topology] if options.topology else []
            answer = json.loads(command("capacity", package, *question, "--batch-size", samples, "--json"))
            work_ms = answer["lookup_ms"] + answer["dense_ms"] + answer["messages_ms"]
            data = write_batches(tables, samples, 4000 // samples + 10, folder)
            with shardwright_server(server_program(folder), package) as server:
                load = Load(server, data, client_core, options.seconds)
                load.run(500 / work_ms)
                light_ms, _ = load.run(answer["max_qps"] / 5)
                qps, cpu_ms = load.most_qps(target_ms, too_many=1500 / work_ms)
            cells = f"{work_ms:.2f} | {cpu_ms:.2f} | {light_ms:.1f} | {answer['max_qps']:,.0f} | {qps:,.0f}"
            print(f"| {name} | {samples} | {target_ms} | {cells} | {answer['max_qps'] / qps:.2f} |", flush=True)


if __name__ == "__main__":
    main()
