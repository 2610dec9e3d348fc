"""Times lookups on one thread, side by side with TorchRec: tools/torchrec-python rival bench/lookup/grid.py

Prints a Markdown table. Fails if outputs differ, or if Shardwright takes more memory than it promises.
"""

import argparse
import os
import platform
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file

from bench.lookup.contender import Contender
from bench.lookup.ours import Ours
from bench.lookup.report import Result, RivalTimes, markdown
from bench.lookup.torchrec_rival import TorchRec, require_fast_kernel
from bench.lookup.workload import BATCH_SIZES, MODULE_PATH, ROW_CAPS, WORLD_SIZE, Point, make_point, make_workload
from tools.interop.command import Shardwright
from tools.interop.compare import compare
from tools.interop.torchrec_model import Outputs

EVICTION_BYTES, CACHE_LINE_BYTES = 256 << 20, 64


def magnitudes(point: Point) -> Outputs:
    """The sum of |code x scale| + |bias| behind each value of the first batch's outputs."""
    weights, batch = load_file(point.workload.weights_file), load_file(point.batch_files[0])
    lengths = batch["lengths"].view(-1, point.batch_size)
    ids_by_table = batch["values"].split(lengths.sum(1).tolist())
    sums = {}
    for table, ids, own_lengths in zip(point.workload.tables, ids_by_table, lengths, strict=True):
        name = f"{MODULE_PATH}.embedding_bags.{table['name']}.weight"
        codes, scales, biases = (weights[name + part][ids].float().abs() for part in ("", "_qscale", "_qbias"))
        sums[f"{MODULE_PATH}/{table['name']}"] = torch.segment_reduce(
            codes * scales + biases, "sum", lengths=own_lengths
        )
    return sums


def largest_difference(ours: Ours, forms: Sequence[Contender]) -> float:
    """Ends the script if any of the `forms` answers the first batch otherwise than we do."""
    outputs, sums = ours.first_outputs(), magnitudes(ours.point)
    largest = 0.0
    for form in forms:
        difference = compare(outputs, form.first_outputs(), sums)
        if not difference.matches:
            sys.exit(f"error: outputs differ from those of '{form.name}' by {difference.largest:.3g}")
        largest = max(largest, difference.largest)
    return largest


def measure(ours: Ours, rivals: Mapping[str, Sequence[Contender]], rounds: int) -> Result:
    """Gives us and every form of every rival one turn a round, and keeps each rival's fastest form."""
    forms = [form for own_forms in rivals.values() for form in own_forms]
    difference = largest_difference(ours, forms)

    contenders: list[Contender] = [ours, *forms]
    times_us: dict[int, list[float]] = {id(contender): [] for contender in contenders}
    eviction = torch.zeros(EVICTION_BYTES, dtype=torch.uint8)
    for _ in range(rounds):
        for contender in contenders:
            # Forms share their tables, so the turn before has left this turn's rows in the caches.
            eviction[::CACHE_LINE_BYTES] += 1
            times_us[id(contender)].append(contender.take_turn())
        contenders.reverse()

    fastest = {
        rival: min(
            (RivalTimes(form.name, times_us[id(form)]) for form in own_forms),
            key=lambda times: statistics.median(times.rounds_us),
        )
        for rival, own_forms in rivals.items()
    }
    return Result(ours.point, times_us[id(ours)], fastest, difference, ours.peak_memory_bytes)


def describe_setting(rounds: int, kernel_slowdown: float) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    pages = "with" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "without"
    return (
        f"{processor[1] if processor else platform.machine()}, one thread, {WORLD_SIZE} ranks, INT8. "
        f"Medians and ranges of {rounds} rounds, each the median time of a call.\n"
        f"TorchRec {version('torchrec')}, table-wise, {pages} huge pages. "
        f"FBGEMM's kernel takes {kernel_slowdown:.2f}x the time of PyTorch's own.\n"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=ROW_CAPS, default=list(ROW_CAPS))
    parser.add_argument("--batch-sizes", nargs="+", type=positive, default=BATCH_SIZES)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument(
        "--scratch",
        type=Path,
        default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid",
        help="where generated tables and batches are kept, 5 GB for the whole grid (default: %(default)s)",
    )
    Shardwright.add_option(parser)
    options = parser.parse_args()

    torch.set_num_threads(1)
    kernel_slowdown = require_fast_kernel()
    shardwright = Shardwright.from_options(options)
    results = []
    for name in options.workloads:
        print(f"{name}: setting up", file=sys.stderr)
        workload = make_workload(name, options.scratch)
        torchrec = TorchRec(workload)
        for batch_size in options.batch_sizes:
            print(f"{name}: batch {batch_size}", file=sys.stderr)
            point = make_point(workload, batch_size)
            results.append(measure(Ours(shardwright, point), {torchrec.name: torchrec.forms(point)}, options.rounds))

    print(describe_setting(options.rounds, kernel_slowdown), markdown(results), sep="\n")
    if not all(result.within_memory for result in results):
        sys.exit("error: Shardwright took more memory than it promises")


if __name__ == "__main__":
    main()
