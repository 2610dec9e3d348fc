"""Our engine and FBGEMM's kernels, each as a bare call from Python: ids and lengths in, a new fp32 matrix out.

Both check the ids, and neither waits for the GPU. In a rehearsal the device is the CPU: our GPU is then an emulated
one, and FBGEMM runs its CPU kernels.
"""

import importlib.util
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack

from bench.cuda.workloads import Batch, Workload
from shardwright import _native
from shardwright._torch.gpus import forward_on_gpu
from shardwright._torch.weights import Weights

Lookup = Callable[[Batch], torch.Tensor]

# In the order in which they load. They work without the rest of FBGEMM's wheel, which is 465 MB.
FBGEMM_LIBRARIES = Path(__file__).with_name("fbgemm_libraries.txt").read_text().split()
LARGEST_SMALL_BATCH = 32
TURNS = 5


@dataclass(frozen=True)
class _RepeatedRows:
    distinct: torch.Tensor
    shape: Sequence[int]
    dtype: torch.dtype = torch.uint8

    def read(self, begin: int, count: int) -> torch.Tensor:
        return self.distinct[torch.arange(begin, begin + count, device=self.distinct.device) % len(self.distinct)]


def our_lookup(workload: Workload, device: torch.device) -> Lookup:
    keys = [f"t{index}" for index in range(len(workload.tables))]
    tables, rows = [], {}
    for seed, (name, table) in enumerate(zip(keys, workload.tables, strict=True)):
        sizes = {"num_embeddings": table.rows, "embedding_dim": table.dim, "pooling_factors": [table.pooling_factor]}
        tables.append({"name": name, "data_type": table.data_type} | sizes)
        shape = (table.rows, table.stride_bytes)
        rows[f"ebc.embedding_bags.{name}.weight"] = _RepeatedRows(table.distinct_rows(seed), shape)
    engine = _native.Engine.from_weights(
        json.dumps({"tables": tables, "topology": {"compute_device": "cuda"}}),
        json.dumps({"plan": {"ebc": dict.fromkeys(keys, {"sharding_type": "table_wise", "ranks": [0]})}}),
        Weights(rows, workload.name),
        _native.Runtime(json.dumps({"threads": 0, "bad_ids": "error", "defer_errors": True}), None),
    )

    def look_up(batch: Batch) -> torch.Tensor:
        native = _native.Batch(keys, to_dlpack(batch.ids), to_dlpack(batch.lengths), None, None, (), None)
        if device.type == "cuda":
            return forward_on_gpu(engine, native, device)[0][0]
        return torch.from_dlpack(engine.forward(native)[0][0])

    return look_up


def load_fbgemm(folder: Path | None, device: torch.device) -> str | None:
    """From the folder, or else the installed package. Returns why it cannot be used, if it cannot."""
    if folder is None:
        if (spec := importlib.util.find_spec("fbgemm_gpu")) is None or spec.origin is None:
            return "FBGEMM is not installed"
        folder = Path(spec.origin).parent
    for name in FBGEMM_LIBRARIES:
        torch.ops.load_library(folder / name)
    lookup = "fbgemm::int_nbit_split_embedding_codegen_lookup_function"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(lookup, device.type.upper()):
        return "this is FBGEMM's CPU build"
    return None


def fbgemm_lookup(workload: Workload, device: torch.device) -> Lookup:
    """The three operators that TorchRec's quantized module calls, with the arguments that FBGEMM's own module gives."""
    tables = workload.tables
    # Each table starts at a cache line.
    starts = [0, *itertools.accumulate(-(-table.rows * table.stride_bytes // 128) * 128 for table in tables)]
    weights = torch.empty(starts[-1], dtype=torch.uint8, device=device)
    for seed, table in enumerate(tables):
        rows = _RepeatedRows(table.distinct_rows(seed).to(device), (table.rows, table.stride_bytes))
        weights[starts[seed] :][: table.rows * table.stride_bytes] = rows.read(0, table.rows).flatten()

    def tensor(values: list[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    location, sum_pooling, fp32, warn_of_bad_ids, row_alignment = 0 if device.type == "cuda" else 3, 0, 0, 1, 16
    layout = (
        weights,
        tensor([], torch.uint8),
        tensor([location] * len(tables), torch.int32),
        tensor(starts[:-1], torch.int64),
        tensor([{"FP16": 1, "INT8": 2, "INT4": 3}[table.data_type] for table in tables], torch.uint8),
        tensor([0, *itertools.accumulate(table.dim for table in tables)], torch.int32),
        sum(table.dim for table in tables),
        *(
            max((table.dim for table in tables if table.data_type == kind), default=0)
            for kind in ("INT2", "INT4", "INT8", "FP16", "FP32")
        ),
    )
    rows_per_table, warnings = tensor([table.rows for table in tables], torch.int64), tensor([0], torch.int64)
    scan = torch.ops.fbgemm.asynchronous_complete_cumsum.default
    check = torch.ops.fbgemm.bounds_check_indices.default
    pool = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default

    def look_up(batch: Batch) -> torch.Tensor:
        offsets = scan(batch.lengths)
        check(rows_per_table, batch.ids, offsets, warn_of_bad_ids, warnings)
        return pool(*layout, batch.ids, offsets, sum_pooling, None, fp32, None, None, row_alignment)

    return look_up


def seconds_per_call(lookups: Sequence[Lookup], batches: list[Batch], batch_size: int, seconds: float) -> list[float]:
    """Each one's median over turns of about `seconds`, which they take in rotation.

    A small batch is waited for, so its time is a latency. Larger ones are queued, so theirs is a throughput's.
    """
    device = batches[0].ids.device
    wait = torch.get_device_module(device).synchronize
    rotation = itertools.cycle(batches)

    def turn(look_up: Lookup, calls: int) -> float:
        wait(device)
        start = time.perf_counter()
        for batch in itertools.islice(rotation, calls):
            look_up(batch)
            if batch_size <= LARGEST_SMALL_BATCH:
                wait(device)
        wait(device)
        return (time.perf_counter() - start) / calls

    calls = [max(int(seconds / min(turn(look_up, 1), turn(look_up, 2))), 1) for look_up in lookups]
    turns = [[turn(*each) for each in zip(lookups, calls, strict=True)] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def choose_device(is_rehearsal: bool) -> torch.device:
    if _native.gpu_count() == 0 or not (is_rehearsal or torch.cuda.is_available()):
        raise SystemExit("error: this needs a GPU, PyTorch for CUDA, and a wheel built with -C cuda=true")
    return torch.device("cpu") if is_rehearsal else torch.device("cuda", 0)
