"""The grid: every workload at every batch size, against sharded TorchRec."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from bench.lookup.contender import Contender, race
from bench.lookup.huge_pages import TorchRecOnHugePages
from bench.lookup.native import Native, plan_flags
from bench.lookup.package import install_package
from bench.lookup.results import Row
from bench.lookup.settings import Settings
from bench.lookup.torch_contender import Model, TorchContender
from bench.lookup.torchrec_rival import require_fast_kernel, torchrec
from bench.lookup.workload import WORLD_SIZE, Workload, make_point, make_workload

ONE, TWO, ROW_WISE, PYTHON = "1 thread", "2 threads", "row-wise", "Python, 2 threads"
RIVAL, RIVAL_HUGE, RIVAL_ROW_WISE = "TorchRec", "TorchRec, huge pages", "TorchRec, row-wise"
MB = 1_000_000


def measure_grid(settings: Settings) -> Iterator[Row]:
    print(f"FBGEMM takes {require_fast_kernel():.2f}x the time of PyTorch's own kernel", file=sys.stderr)
    for name in settings.workloads:
        yield from _measure(make_workload(name, settings.scratch), settings)
        gc.collect()


def _measure(workload: Workload, settings: Settings) -> Iterator[Row]:
    points = [make_point(workload, batch_size) for batch_size in sorted(settings.batch_sizes)]
    with ExitStack() as stack:
        one = stack.enter_context(Native(workload))
        contenders: dict[str, Contender] = {
            ONE: one,
            RIVAL_HUGE: stack.enter_context(TorchRecOnHugePages(workload)),
            RIVAL: torchrec(workload, "table_wise"),
            TWO: stack.enter_context(Native(workload, "--threads", 2)),
            PYTHON: _through_python(workload, settings),
            ROW_WISE: stack.enter_context(Native(workload, *plan_flags(workload, "row_wise"))),
            RIVAL_ROW_WISE: torchrec(workload, "row_wise"),
        }
        for point in points:
            row = race(point, contenders, settings.rounds, also_busy=[ONE, TWO, RIVAL])
            allowed_bytes = 1.15 * workload.table_bytes + point.batch_bytes + point.output_bytes + 100 * MB
            row.facts.update(peak_mb=one.peak_memory_bytes() / MB, allowed_mb=allowed_bytes / MB)
            if row.facts["peak_mb"] > row.facts["allowed_mb"]:
                sys.exit(f"error: Shardwright took more memory than it promises: {row.facts}")
            yield row


def _through_python(workload: Workload, settings: Settings) -> Contender:
    model, _ = install_package(settings.scratch).shard_quant_model(
        Model(workload), WORLD_SIZE, "cpu", checkpoint=workload.weights_file, threads=2, quantization_dtype="INT8"
    )
    return TorchContender(model, {"eager": model}, [torch.int32])
