"""Times a table on disk beside mmap and RocksDB: tools/torchrec-python rival -m bench.spill.compare

It prints Markdown, and fails unless all sides give the same bits. It must be allowed to make control groups.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.lookup.settings import positive
from bench.spill.workers import WORKER, Table, Turn, Worker, capped, drop_from_page_cache, start
from tools.interop.command import ROOT, Shardwright

MIB = 2**20
ALLOWANCE_BYTES = 100 * MIB  # Beyond the budget, for every side.
# Each side's name, its worker, and the threads from which that calls RocksDB.
SIDES = [
    ("Shardwright", "io_uring", 1),
    ("Shardwright, with `pread` threads", "pread", 1),
    ("`mmap` with `MADV_WILLNEED`", "willneed", 1),
    ("Plain `mmap`", "mmap", 1),
    ("RocksDB's `MultiGet`", "rocksdb", 1),
    ("RocksDB's `MultiGet`, from 16 threads", "rocksdb", 16),
]
# The batches that fill a worker's cache. Those that use the page cache would share it, so they start anew each round.
WITH_OWN_CACHE = {"io_uring": 3000, "pread": 3000, "rocksdb": 800}
WITH_PAGE_CACHE = {"willneed": 60, "mmap": 40}


def make_table(folder: Path, rows: int, dim: int) -> Table:
    table = Table(folder / f"{rows}x{dim}.safetensors", rows, dim)
    if not table.path.exists():
        subprocess.run([WORKER, "write", table.path, str(rows), str(dim)], check=True)
    return table


def install_rocksdb(table: Table) -> None:
    script = (
        'source "$0" && prefix=$SHARDWRIGHT_CACHE/rocksdb-$(sha256sum <"$1" | cut -c1-12) && '
        'shardwright_install "$prefix" rocksdb-packages.txt RocksDB && printf %s "$prefix/lib/librocksdb.so"'
    )
    arguments = [ROOT / "tools/env.sh", ROOT / "tools/rocksdb-packages.txt"]
    os.environ["ROCKSDB_LIBRARY"] = subprocess.check_output(["bash", "-c", script, *arguments], text=True)
    if not Path(f"{table.path}.rocksdb").exists():
        subprocess.run([WORKER, "write-rocksdb", table.path, str(table.budget_bytes)], check=True)


def ratios(times: Sequence[float], base: Sequence[float]) -> str:
    each = [a / b for a, b in zip(times, base, strict=True)]
    return f"{statistics.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})"


def times_of(turns: Sequence[Turn]) -> list[float]:
    return [turn.median_us for turn in turns]


def require_equal_outputs(turns: Mapping[str, Sequence[Turn]]) -> None:
    if len({tuple(turn.digest for turn in own) for own in turns.values()}) != 1:
        sys.exit(f"error: the outputs of {', '.join(turns)} differ")


def against_rivals(table: Table, options: argparse.Namespace) -> None:
    install_rocksdb(table)
    limit = table.budget_bytes + ALLOWANCE_BYTES
    turns: dict[str, list[Turn]] = {name: [] for name, _, _ in SIDES}
    with contextlib.ExitStack() as stack:

        def warm(kind: str, batches: int, owner: contextlib.ExitStack) -> Worker:
            drop_from_page_cache(table.path)
            worker = owner.enter_context(start(kind, table, limit))
            worker.turn(0, batches, threads=16)
            return worker

        lasting = {kind: warm(kind, batches, stack) for kind, batches in WITH_OWN_CACHE.items()}
        for seed in range(1, 2 * options.rounds, 2):
            for name, kind, threads in SIDES:
                with contextlib.ExitStack() as turn:
                    worker = lasting.get(kind) or warm(kind, WITH_PAGE_CACHE[kind], turn)
                    # RocksDB's second turn of a round needs other batches than its first.
                    turns[name].append(worker.turn(seed + (threads > 1), 30, threads=threads))
    require_equal_outputs({name: turns[name] for name, _, threads in SIDES if threads == 1})
    print(f"{table.bytes / 1e9:.2f} GB, with a budget of {table.budget_bytes / MIB:.0f} MiB\n")
    print("| | Median (ms) | Over ours (range) | Hits | Peak resident (MiB) |\n" + "|---" * 5 + "|")
    for name, own in turns.items():
        time_ms, last = statistics.median(times_of(own)) / 1000, own[-1]
        lead = ratios(times_of(own), times_of(turns["Shardwright"]))
        hits = f"{last.hit_rate:.1%}" if last.hit_rate else ""
        print(f"| {name} | {time_ms:.1f} | {lead} | {hits} | {last.peak_bytes / MIB:.0f} |")


def hit_rates(table: Table, command: Shardwright) -> None:
    print(f"| Exponent | Hits on {table.rows:,} rows of dim {table.dim} | `explain` expects |\n|---|---|---|")
    for exponent in (1.05, 0.8):
        with start("io_uring", table) as worker:
            worker.turn(0, 400, exponent)
            measured = worker.turn(1, 400, exponent).hit_rate
        costs = table.path.with_name("costs.json")
        costs.write_text(json.dumps({"costs": {"zipf_exponent": exponent}}))
        flags = ["--spill", "disk", "--memory", table.budget_bytes, "--topology", costs, "--json"]
        (expected,) = json.loads(command("explain", table.path, *flags))["tables"]
        print(f"| {exponent} | {measured:.1%} | {expected['hit_rate']:.1%} |")


def all_hits(tables: Sequence[Table], options: argparse.Namespace) -> None:
    print("| Table | In memory (µs) | All hits, over that | Hits | `--mmap`, over that |\n" + "|---" * 5 + "|")
    for table in tables:
        hot_ids = table.rows // 100
        with contextlib.ExitStack() as stack:
            workers = {name: stack.enter_context(start(name, table)) for name in ("memory", "io_uring", "mapped")}
            for worker in workers.values():
                worker.turn(0, hot_ids // 500 + 100, 0, hot_ids)
            turns: dict[str, list[Turn]] = {name: [] for name in workers}
            for seed in range(1, options.rounds + 1):
                for name, worker in workers.items():
                    turns[name].append(worker.turn(seed, 300, 1.05, hot_ids))
        require_equal_outputs(turns)
        base = times_of(turns["memory"])
        cells = [ratios(times_of(turns["io_uring"]), base), f"{turns['io_uring'][-1].hit_rate:.2%}"]
        cells.append(ratios(times_of(turns["mapped"]), base))
        print(f"| {table.rows:,} x {table.dim} | {statistics.median(base):.0f} |", " | ".join(cells), "|")


def first_answer(table: Table, command: Shardwright, options: argparse.Namespace) -> None:
    batch, draws = table.path.with_name("batch.json"), random.Random(1)
    ids = [(int(table.rows ** draws.random()) * 7919) % table.rows for _ in range(512 * 20)]
    batch.write_text(json.dumps({"t": [ids[first : first + 20] for first in range(0, len(ids), 20)]}))
    print("| The file is | Loading (s) | `--mmap` (s) | Sooner (range) |\n" + "|---" * 4 + "|")
    for state in ("on disk", "in the page cache"):
        seconds: dict[tuple[str, ...], list[float]] = {(): [], ("--mmap",): []}
        for _ in range(options.rounds):
            outputs = set()
            for flags, own in seconds.items():
                if state == "on disk":
                    drop_from_page_cache(table.path)
                else:
                    command("verify", table.path, "--mmap", "--batch-size", 1)
                begin = time.perf_counter()
                command("run", table.path, "--input", batch, "-o", output := batch.with_name("output"), *flags)
                own.append(time.perf_counter() - begin)
                outputs.add(output.read_bytes())
            if len(outputs) != 1:
                sys.exit("error: --mmap changes the output")
        loading, mapping = seconds.values()
        medians = f"{statistics.median(loading):.2f} | {statistics.median(mapping):.3f}"
        print(f"| {state} | {medians} | {ratios(loading, mapping)} |")


def through_the_command(table: Table, command: Shardwright) -> None:
    spill = ["--spill", "disk", "--memory", str(table.budget_bytes)]
    runs: dict[str, list[str | Path]] = {
        "bench": [*spill, "--threads", "1", "--warmup", "3000", "--iterations", "150", "--json"],
        "verify": [*spill],
        "quantize": ["-o", table.path.with_name("copy")],
    }
    for name, flags in runs.items():
        drop_from_page_cache(table.path)
        with capped(table.budget_bytes + ALLOWANCE_BYTES, name) as prefix:
            printed = subprocess.check_output([*prefix, command.binary, name, table.path, *flags], text=True)
        figures = ""
        if name == "bench":
            report = json.loads(printed)
            figures = f": {report['latency_us']['p50'] / 1000:.1f} ms, {report['hit_rate']:.1%} hits"
            figures += f", a peak of {report['peak_memory_bytes'] / MIB:.0f} MiB"
        print(f"`{name}` ran under the cap{figures}.")
    table.path.with_name("copy").unlink()


def main() -> None:
    parts = ["rivals", "hit-rates", "all-hits", "first-answer", "command"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--scratch", type=Path, default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "spill")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    command = Shardwright.from_options(options)
    subprocess.run([ROOT / "tools/bazel", "build", "//bench/spill:worker"], check=True)
    options.scratch.mkdir(parents=True, exist_ok=True)
    large, small = make_table(options.scratch, 32_000_000, 128), make_table(options.scratch, 2_000_000, 64)
    measure = {
        "rivals": lambda: against_rivals(large, options),
        "hit-rates": lambda: hit_rates(small, command),
        "all-hits": lambda: all_hits([large, small], options),
        "first-answer": lambda: first_answer(large, command, options),
        "command": lambda: through_the_command(large, command),
    }
    for part in options.parts:
        measure[part]()
        print(flush=True)


if __name__ == "__main__":
    main()
