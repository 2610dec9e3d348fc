"""Times `forward` on a GPU beside FBGEMM's kernels: python -m bench.cuda.compare

It prints a Markdown table, a line as each point is measured.
"""

import argparse
import sys
from pathlib import Path

import torch

from bench.cuda import contenders
from bench.cuda.workloads import Batch, Workload, workloads
from shardwright import _native

EXIT_SKIPPED = 77


def target(workload: Workload, batch_size: int) -> float:
    """The speed-up that we aim for on an H100."""
    if batch_size <= contenders.LARGEST_SMALL_BATCH:
        return 2
    return 1 if all(table.dim >= 64 for table in workload.tables) else 1.5


def require_same_sums(workload: Workload, ours: torch.Tensor, theirs: torch.Tensor, batch: Batch) -> None:
    """On a GPU FBGEMM decodes in fp16, which moves a value by at most 2^-11. Twice that covers the sums."""
    bound = int(batch.lengths.max()) * 2**-10
    if ours.shape != theirs.shape or not (ours - theirs).abs().max() <= bound:
        sys.exit(f"error: {workload.name}: FBGEMM's outputs are not ours")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fbgemm", type=Path, help="a folder with its libraries; by default the installed package")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for an emulated GPU")
    arguments = parser.parse_args()
    device = contenders.choose_device(arguments.rehearse)
    missing = contenders.load_fbgemm(arguments.fbgemm, device)
    makers = [contenders.our_lookup] if missing else [contenders.our_lookup, contenders.fbgemm_lookup]
    peak = _native.gpu_peak_bytes_per_second(0)

    print("| Workload | Batch | Ours, µs | Share of peak | FBGEMM, µs | Speed-up | Target |\n" + "|---" * 7 + "|")
    for workload in workloads(arguments.rehearse):
        lookups = [make(workload, device) for make in makers]
        for size in workload.batch_sizes:
            batches = workload.batches(size, device)
            if not missing:
                require_same_sums(workload, lookups[0](batches[0]), lookups[1](batches[0]), batches[0])
            ours, *rival = contenders.seconds_per_call(lookups, batches, size, 0 if arguments.rehearse else 0.05)
            cells = [workload.name, str(size), f"{ours * 1e6:.1f}", f"{workload.useful_bytes(size) / ours / peak:.0%}"]
            for theirs in rival:
                aim = target(workload, size)
                verdict = "met" if theirs / ours >= aim else "missed"
                cells += [f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}x", f"{aim:g}x, {verdict}"]
            print("| " + " | ".join(cells) + " |", flush=True)
    if missing:
        print(f"skipped: there was no rival, because {missing}")
    return EXIT_SKIPPED if missing else 0


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
