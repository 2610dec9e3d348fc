"""Times `shardwright serve` beside Triton with TorchRec: tools/torchrec-python rival -m bench.server.compare

perf_analyzer sends the requests. It prints Markdown, and fails unless the two servers' logits agree.
"""

import argparse
import csv
import http.client
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM

from bench.lookup.package import install_package, server_program
from bench.lookup.settings import positive
from bench.lookup.torchrec_rival import require_fast_kernel
from bench.packaged_dlrm import BOTTOM, DENSE_FEATURES, TOP, Inputs, make_inputs, make_tables
from bench.server.servers import CORES, TOOL, Running, shardwright_server, triton
from tools.interop.server import call, json_request, wait_for

DENSE_LAYERS = {"Small": ([64, 16], [64, 1]), "Reference": (BOTTOM, TOP)}
BATCHES = {1: 2000, 32: 300, 512: 30}  # By batch size: how many different ones are sent in turn.
WINDOW_SECONDS = 2


def tensors_of(inputs: Inputs) -> dict[str, torch.Tensor]:
    dense, features = inputs
    return {"dense_features": dense, "values": features.values().long(), "lengths": features.lengths().long()}


def ask(server: Running, path: str, body: object = None) -> Any:
    status, answer = call(http.client.HTTPConnection(server.http), f"/v2/models/dlrm/{path}", body)
    if status != 200:
        raise RuntimeError(answer)
    return answer


def as_json(inputs: Inputs) -> bytes:
    return json.dumps(json_request(tensors_of(inputs))).encode()


def logits_of(server: Running, inputs: Inputs) -> torch.Tensor:
    return torch.tensor(ask(server, "infer", as_json(inputs))["outputs"][0]["data"])


def write_batches(tables: list[EmbeddingBagConfig], samples: int, count: int, folder: Path) -> Path:
    """For perf_analyzer."""
    batches = (tensors_of(make_inputs(tables, samples)) for _ in range(count))
    data = [{name: {"content": t.flatten().tolist(), "shape": t.shape} for name, t in each.items()} for each in batches]
    (path := folder / f"{samples}.json").write_text(json.dumps({"data": data}))
    return path


def perf_analyzer(server: Running, protocol: str, data: Path, *flags: object) -> list[str]:
    address = ["-i", protocol, "-u", getattr(server, protocol)]
    return list(map(str, [TOOL, "perf_analyzer", "-m", "dlrm", *address, "--input-data", data, *flags]))


def requests_per_cpu_second(server: Running, protocol: str, data: Path) -> float:
    def answered() -> int:
        return int(ask(server, "stats")["model_stats"][0]["inference_stats"]["success"]["count"])

    warm = answered() + 500
    load = perf_analyzer(server, protocol, data, "--concurrency-range", 2 * CORES, "--measurement-interval", 600_000)
    with subprocess.Popen(load, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: answered() > warm, "perf_analyzer")
            requests, seconds = answered(), server.cpu_seconds()
            time.sleep(WINDOW_SECONDS)
            return (answered() - requests) / (server.cpu_seconds() - seconds)
        finally:
            process.kill()


def median_us(server: Running, protocol: str, data: Path) -> float:
    report = data.with_suffix(".csv")
    flags = ["--warmup-request-count", 30, "--request-count", 200, "-f", report]
    subprocess.run(perf_analyzer(server, protocol, data, *flags), stdout=subprocess.DEVNULL, check=True)
    with report.open() as file:
        return float(next(csv.DictReader(file))["p50 latency"])


def compare(
    measure: Callable[[Running, str, Path], float],
    servers: tuple[Running, Running],
    protocol: str,
    data: Path,
    rounds: int,
) -> str:
    pairs = [[measure(server, protocol, data) for server in servers] for _ in range(rounds)]
    ratios = [theirs / ours if measure is median_us else ours / theirs for ours, theirs in pairs]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return f"{ours:,.0f} | {theirs:,.0f} | {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--dense", choices=DENSE_LAYERS, action="append", help="default: both")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    require_fast_kernel()
    print("| Dense layers | Measure | Protocol | Shardwright | Triton | Lead (range) |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder, tables = Path(scratch), make_tables()
        shardwright = install_package(folder)
        os.environ["SHARDWRIGHT_LIBTORCH"] = torch.__path__[0]
        data = {samples: write_batches(tables, samples, count, folder) for samples, count in BATCHES.items()}
        for name in options.dense or DENSE_LAYERS:
            model, example = (
                DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, *DENSE_LAYERS[name]).eval(),
                make_inputs(tables, 32),
            )
            shardwright.package(model, example, folder / name / "dlrm")
            with (
                shardwright_server(server_program(folder), folder / name / "dlrm") as ours,
                triton(model, *example, folder / name / "triton") as theirs,
            ):
                torch.testing.assert_close(logits_of(ours, example), logits_of(theirs, example), rtol=0, atol=1e-5)
                for samples in BATCHES:
                    measure, label = (
                        (median_us, "Median µs")
                        if samples == max(BATCHES)
                        else (requests_per_cpu_second, "Requests a CPU second")
                    )
                    for protocol, shown in (("http", "HTTP"), ("grpc", "gRPC")):
                        figures = compare(measure, (ours, theirs), protocol, data[samples], options.rounds)
                        print(f"| {name} | {label}, batch {samples} | {shown} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
