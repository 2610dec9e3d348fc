"""The server's peak memory under far more load than it can take: tools/torchrec-python rival -m bench.server.overload

It prints Markdown. Each row starts a new server with the default limits.
"""

import argparse
import collections
import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection
from torchrec.models.dlrm import DLRM

from bench.lookup.package import install_package, server_program
from bench.lookup.settings import positive
from bench.packaged_dlrm import BOTTOM, DENSE_FEATURES, TOP, make_inputs, make_tables
from bench.server.compare import as_json, perf_analyzer, write_batches
from bench.server.servers import Running
from tools.interop.server import Server, memory_of


def over_http(body: bytes, connections: int, server: Server, seconds: int) -> None:
    def send(_: int) -> None:
        while time.monotonic() < end:
            with contextlib.suppress(OSError), contextlib.closing(server.connect()) as connection:
                connection.request("POST", f"/v2/models/{server.name}/infer", body)
                connection.getresponse().read()

    end = time.monotonic() + seconds
    with ThreadPoolExecutor(connections) as pool:
        collections.deque(pool.map(send, range(connections)))


def over_grpc(data: Path, calls: int, server: Server, seconds: int) -> None:
    """perf_analyzer gives up some time after the first refusal, so it is started again."""
    load = perf_analyzer(Running(server.http, server.grpc, 0), "grpc", data, "--async", "--concurrency-range", calls)
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(load, capture_output=True, timeout=left, check=False)


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=positive, default=15)
    seconds = parser.parse_args().seconds
    os.environ["SHARDWRIGHT_LIBTORCH"] = torch.__path__[0]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, tables = Path(scratch), make_tables()
        model = DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, BOTTOM, TOP).eval()
        install_package(folder).package(model, make_inputs(tables, 32), folder / "dlrm")
        small, large = (as_json(make_inputs(tables, samples)) for samples in (512, 20_000))
        loads: dict[str, Callable[[Server, int], None]] = {
            "None": lambda *_: None,
            "HTTP, 1,500 connections, batch 512": partial(over_http, small, 1500),
            "HTTP, 200 connections, batch 20,000": partial(over_http, large, 200),
            "gRPC, 3,000 calls, batch 512": partial(over_grpc, write_batches(tables, 512, 1, folder), 3000),
            "gRPC, 400 calls, batch 20,000": partial(over_grpc, write_batches(tables, 20_000, 1, folder), 400),
        }
        print("| Load | Answered | Refused | Peak memory beyond the plan's (MiB) |\n" + "|---" * 4 + "|")
        for name, load in loads.items():
            with Server(server_program(folder), folder / "dlrm") as server:
                load(server, seconds)
                answered, refused = (server.metric("requests_total", code=code) for code in ("ok", "overloaded"))
                beyond = memory_of(server.process.pid, "VmHWM") - server.metric("table_bytes")
                print(f"| {name} | {answered:,.0f} | {refused:,.0f} | {beyond / 2**20:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
