"""What processes, the wheel and Python add to a call: tools/torchrec-python rival -m bench.processes.overhead

The model is 26 one-id INT8 tables of dim 64, table-wise, with one thread in each process. Prints Markdown.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from bench.lookup.package import install_package, wheel_command
from bench.lookup.settings import positive
from bench.planner.timing import with_range
from tools.interop.command import Shardwright

TABLES, ROWS, DIM = 26, 100_000, 64
KEYS = [f"t{index}" for index in range(TABLES)]
PYTHON_BATCHES, PYTHON_CALLS = 200, 20_000

Figures = dict[str, float]


def bench(command: Shardwright, config: Path, *flags: object, ranks: int = 2, gloo: bool = False) -> Figures:
    with mock.patch.dict(os.environ, SHARDWRIGHT_SHARED_MEMORY=str(int(not gloo))):
        report = json.loads(command("bench", config, "--world-size", ranks, "--threads", 1, "--json", *flags))
    if "--processes" in flags and report["ranks_in_shared_memory"] != (0 if gloo else ranks - 1):
        raise RuntimeError("the ranks did not use the transport that was asked for")
    return {**report["latency_us"], "samples a second": report["samples_per_second"]}


def python_sides(shardwright: ModuleType, command: Shardwright, folder: Path) -> list[Callable[[], Figures]]:
    """Python's `forward` and the C++ one, on the same tables and batches."""
    tables = [EmbeddingBagConfig(ROWS, DIM, key, feature_names=[key]) for key in KEYS]
    model, _ = shardwright.shard_quant_model(EmbeddingBagCollection(tables), 2, threads=1)
    shardwright.export(model, folder / "model")
    ones = torch.ones(TABLES, dtype=torch.int64)
    batches = [KeyedJaggedTensor(KEYS, torch.randint(ROWS, (TABLES,)), lengths=ones) for _ in range(PYTHON_BATCHES)]
    flags: list[object] = ["--warmup", PYTHON_BATCHES, "--iterations", PYTHON_CALLS]
    for index, batch in enumerate(batches):
        shardwright.save_batch(batch, folder / f"batch{index}")
        flags += ["--input", folder / f"batch{index}"]
    command("run", folder / "model", "--input", folder / "batch0", "-o", folder / "output")
    outputs = load_file(folder / "output")
    expected = torch.cat([outputs[f"/{key}"] for key in KEYS], dim=1)
    torch.testing.assert_close(model(batches[0]).values(), expected, rtol=0, atol=0)

    def from_python() -> Figures:
        times_ns = []
        for batch in batches * (PYTHON_CALLS // PYTHON_BATCHES):
            start = time.perf_counter_ns()
            model(batch)
            times_ns.append(time.perf_counter_ns() - start)
        return {"p50": statistics.median(times_ns) / 1000}

    return [from_python, partial(bench, command, folder / "model", *flags)]


def print_rows(rounds: int, title: str, figures: list[str], *sides: Callable[[], Figures]) -> None:
    results = [[side() for side in sides] for _ in range(rounds)]
    for figure in figures:
        pairs = [(first[figure], second[figure]) for first, second in results]
        medians = " | ".join(f"{statistics.median(side):,.1f}" for side in zip(*pairs, strict=True))
        print(f"| {title} | {figure} | {medians} | {with_range([a / b for a, b in pairs], '.2f')} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=5)
    row = partial(print_rows, parser.parse_args().rounds)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shardwright, command, config = install_package(folder), Shardwright.built(), folder / "config.json"
        table = {"num_embeddings": ROWS, "embedding_dim": DIM, "constraints": {"sharding_types": ["table_wise"]}}
        config.write_text(json.dumps({"tables": [{"name": key, **table} for key in KEYS]}))
        print("| First, over second | Figure | First | Second | Ratio (range) |\n" + "|---" * 5 + "|")
        row("Python over C++, batch 1", ["p50"], *python_sides(shardwright, command, folder))
        for size in (1, 512):
            alone = partial(bench, command, config, "--batch-size", size)
            group = partial(alone, "--processes")
            row(f"Two processes over one, batch {size}", ["p50"], group, alone)
            for serving in ("per_rank", "front_end") if size > 1 else ("front_end",):
                one = partial(group, "--serving", serving)
                title = f"Four callers over one, `{serving}`, batch {size}"
                row(title, ["samples a second", "p99"], partial(one, "--callers", 4), one)
        over_gloo = partial(bench, command, config, "--batch-size", 512, "--processes", gloo=True)
        title = "Four callers over one, `per_rank`, batch 512, over Gloo"
        row(title, ["samples a second", "p99"], partial(over_gloo, "--callers", 4), over_gloo)
        small = ("--batch-size", 1, "--processes")
        checkout, wheel = (partial(bench, each, config, *small) for each in (command, wheel_command(folder)))
        row("The wheel over the checkout, batch 1", ["p99"], wheel, checkout)
        row("The same over Gloo", ["p50", "p99"], partial(wheel, gloo=True), partial(checkout, gloo=True))
        for ranks in (2, 8):
            group = partial(checkout, ranks=ranks)
            row(f"Gloo over shared memory, {ranks} ranks, batch 1", ["p50", "p99"], partial(group, gloo=True), group)


if __name__ == "__main__":
    main()
