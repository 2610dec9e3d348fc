"""Quantizing and loading, through the Python package."""

import copy
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torchrec.inference.modules import quantize_inference_model

from bench.lookup.package import install_package
from bench.lookup.results import Row, Timing
from bench.lookup.settings import Settings
from bench.lookup.torch_contender import Model
from bench.lookup.workload import MODULE_PATH, WORLD_SIZE, Workload, make_workload
from tools.interop.command import Shardwright
from tools.interop.torchrec_model import POOLED, module_config

OURS, RIVAL = "Shardwright", "TorchRec"
TWO_THREADS, COPY = "2 threads", "copy"
QUANTIZED_ROW_CAP = 100_000  # TorchRec needs several times the float tables' memory.


def measure_quantizing(settings: Settings) -> Iterator[Row]:
    """From a float model in memory to an INT8 one that is ready for lookups."""
    for name in settings.workloads:
        yield _quantize(make_workload(name, settings.scratch), settings)


def measure_loading(settings: Settings) -> Iterator[Row]:
    """A checkpoint as `quantize` writes it, checksums and all, into a model sharded over two ranks."""
    for name in settings.workloads:
        yield _load(make_workload(name, settings.scratch), settings)


def _quantize(workload: Workload, settings: Settings) -> Row:
    tables = [t | {"num_embeddings": min(t["num_embeddings"], QUANTIZED_ROW_CAP)} for t in workload.tables]
    model = Model(Workload(workload.name, {"modules": [module_config(MODULE_PATH, POOLED, *tables)]}, Path()), "cpu")
    shardwright = install_package(settings.scratch)
    runs = {
        OURS: lambda twin: shardwright.shard_quant_model(twin, 1, "cpu", threads=1, quantization_dtype="INT8")[0],
        RIVAL: quantize_inference_model,
    }

    def make_twin() -> Model:  # Both change the model in place, but not its tensors.
        gc.collect()
        return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})

    ours, theirs = (run(make_twin()).state_dict() for run in runs.values())
    for table in tables:
        key, width = f"{MODULE_PATH}.embedding_bags.{table['name']}.weight", table["embedding_dim"] + 4
        if not torch.equal(ours[key][:, :width], theirs[key][:, :width]):
            sys.exit(f"error: {key} is not quantized to TorchRec's bytes")
    del ours, theirs
    gigabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e9
    return Row(workload.name, 0, _take_turns(runs, make_twin, settings.rounds), {"gb": gigabytes})


def _load(workload: Workload, settings: Settings) -> Row:
    shardwright = install_package(settings.scratch)
    with tempfile.TemporaryDirectory(dir=settings.scratch) as folder:
        file = Path(folder) / "quantized.safetensors"
        Shardwright.built()("quantize", workload.config_file, "--weights", workload.weights_file, "-o", file)
        source = np.fromfile(file, np.uint8)

        def load(model: Model, threads: int) -> object:
            return shardwright.shard_quant_model(model, WORLD_SIZE, "cpu", checkpoint=file, threads=threads)

        runs: dict[str, Callable[[Model], object]] = {
            OURS: lambda model: load(model, 1),
            TWO_THREADS: lambda model: load(model, 2),
            COPY: lambda _: source.copy(),
        }

        def prepare() -> Model:
            """A virtual machine hands pages that stay free back to its host, and they then cost several times as
            much to touch. So each side starts just after enough of them have been used."""
            model = Model(workload)
            gc.collect()
            np.ones(2 * source.nbytes, np.uint8)
            return model

        timings = _take_turns(runs, prepare, settings.rounds)
    return Row(workload.name, 0, timings, {"gb": source.nbytes / 1e9})


def _take_turns(
    runs: Mapping[str, Callable[[Model], object]], prepare: Callable[[], Model], rounds: int
) -> dict[str, Timing]:
    timings = {name: Timing([]) for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            argument = prepare()
            start = time.perf_counter_ns()
            result = run(argument)
            timings[name].rounds_us.append([(time.perf_counter_ns() - start) / 1000])
            del result, argument
    return timings
