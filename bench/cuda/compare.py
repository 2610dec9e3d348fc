"""Times the CUDA lookups beside FBGEMM's, or where that is not installed, beside PyTorch's embedding_bag.

Usage, with a Python that has PyTorch for CUDA: compare.py PATH_TO_GPU_CHECK
The workloads are those that gpu_check reports, and the rival is timed as it times itself.
"""

import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

BATCHES = 4
RUNS = 7
CALLS_PER_RUN = 100

Lookup = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Workload:
    name: str
    rows: int
    batch_size: int
    bag_length: int
    tables: list[tuple[str, int]]
    useful_bytes: int
    peak_bytes_per_second: float
    seconds: float

    @property
    def ids(self) -> int:
        return len(self.tables) * self.batch_size * self.bag_length


def fbgemm_lookup(workload: Workload, device: torch.device) -> Lookup:
    """It checks ids, as we do, but is spared turning lengths into offsets."""
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

    location = EmbeddingLocation.DEVICE if device.type == "cuda" else EmbeddingLocation.HOST
    tables = IntNBitTableBatchedEmbeddingBagsCodegen(
        [(f"t{t}", workload.rows, dim, SparseType[kind], location) for t, (kind, dim) in enumerate(workload.tables)],
        device=device,
        output_dtype=SparseType.FP32,
    )
    tables.fill_random_weights()
    offsets = torch.arange(0, workload.ids + 1, workload.bag_length, dtype=torch.int32, device=device)
    return lambda ids: tables(ids, offsets)


def embedding_bag_lookup(workload: Workload, device: torch.device) -> Lookup:
    """It has no quantized tables, so these are fp16, and so is its output."""
    tables = [torch.rand(workload.rows, dim, dtype=torch.float16, device=device) for _, dim in workload.tables]

    def look_up(ids: torch.Tensor) -> torch.Tensor:
        bags = ids.view(len(tables), workload.batch_size, workload.bag_length)
        sums = [torch.nn.functional.embedding_bag(b, table, mode="sum") for b, table in zip(bags, tables, strict=True)]
        return torch.cat(sums, dim=1)

    return look_up


def seconds_per_call(look_up: Lookup, workload: Workload, device: torch.device) -> float:
    batches = [torch.randint(workload.rows, (workload.ids,), dtype=torch.int32, device=device) for _ in range(BATCHES)]
    shape = tuple(look_up(batches[0]).shape)
    if shape != (workload.batch_size, sum(dim for _, dim in workload.tables)):
        sys.exit(f"{workload.name}: the rival's output has shape {shape}")
    synchronize = torch.get_device_module(device).synchronize
    runs = []
    for _ in range(RUNS):
        synchronize()
        start = time.perf_counter()
        for call in range(CALLS_PER_RUN):
            look_up(batches[call % BATCHES])
        synchronize()
        runs.append((time.perf_counter() - start) / CALLS_PER_RUN)
    return statistics.median(runs)


def report(workloads: list[Workload], device: torch.device) -> None:
    has_fbgemm = importlib.util.find_spec("fbgemm_gpu") is not None
    rival, make_lookup = ("FBGEMM", fbgemm_lookup) if has_fbgemm else ("embedding_bag", embedding_bag_lookup)
    print(f"| Workload | Million rows/s | Share of peak | {rival}, million rows/s | Speed-up |\n|---|---|---|---|---|")
    for workload in workloads:
        with torch.inference_mode():
            theirs = seconds_per_call(make_lookup(workload, device), workload, device)
        ours = workload.seconds
        share = workload.useful_bytes / ours / workload.peak_bytes_per_second
        print(
            f"| {workload.name} | {workload.ids / ours / 1e6:.0f} | {share:.0%} "
            f"| {workload.ids / theirs / 1e6:.0f} | {theirs / ours:.2f}x |"
        )


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ours = subprocess.run([sys.argv[1], "bench-json"], stdout=subprocess.PIPE, text=True, check=False)
    if ours.returncode != 0:
        return ours.returncode
    if not torch.cuda.is_available():
        sys.exit("this PyTorch cannot use the GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    report([Workload(**json.loads(line)) for line in ours.stdout.splitlines()], torch.device("cuda", 0))
    return 0


if __name__ == "__main__":
    sys.exit(main())
