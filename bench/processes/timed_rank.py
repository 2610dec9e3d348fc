"""One rank of TorchRec's DistributedModelParallel and then of Shardwright, for compare.py: timed_rank.py FOLDER RANK"""

import contextlib
import copy
import gc
import importlib
import json
import logging
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from bench.lookup.workload import WORLD_SIZE
from tools.interop.torchrec_model import Json, build_collection

# What its planner may choose from. With one sharding type a call needs fewer collectives.
TORCHREC_FORMS = {"default plan": None, "table-wise": ["table_wise"]}
OUR_FORMS = {"shared memory": "1", "Gloo": "0"}  # The value of SHARDWRIGHT_SHARED_MEMORY.

Forward = Callable[[KeyedJaggedTensor], KeyedTensor]


@contextlib.contextmanager
def torchrec_form(module: Json, whole: torch.nn.Module, sharding_types: list[str] | None) -> Iterator[Forward]:
    collection = build_collection(module, device="meta")
    constraints = {table["name"]: ParameterConstraints(sharding_types=sharding_types) for table in module["tables"]}
    planner = EmbeddingShardingPlanner(Topology(WORLD_SIZE, "cpu"), constraints=constraints if sharding_types else None)
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.collective_plan(collection, sharders, dist.group.WORLD)
    # Nothing is trained, so replicas need no gradient hooks.
    model = DistributedModelParallel(
        collection, device=torch.device("cpu"), plan=plan, sharders=sharders, init_data_parallel=False
    ).eval()
    weights = whole.state_dict()
    for name, held in model.state_dict().items():
        if not hasattr(held, "local_shards"):
            held.copy_(weights[name])
            continue
        for shard in held.local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(weights[name][row : row + rows, column : column + columns])
    yield lambda batch: model(batch).wait()


@contextlib.contextmanager
def our_form(whole: torch.nn.Module, shares_memory: str) -> Iterator[Forward]:
    """Given the choice, our planner would replicate tables this small, and then no request would leave its rank."""
    shardwright = importlib.import_module("shardwright")
    os.environ["SHARDWRIGHT_SHARED_MEMORY"] = shares_memory
    model, _ = shardwright.shard_quant_model(
        copy.deepcopy(whole, {id(weight): weight for weight in whole.parameters()}),
        constraints={"*": {"sharding_types": ["table_wise"]}},
        quantization_dtype="FP32",
        process_group=dist.group.WORLD,
        threads=1,
    )
    yield model
    shardwright.stop(model)


def median_us(forward: Forward, batches: list[KeyedJaggedTensor], warmup_calls: int) -> float:
    times_ns = []
    gc.disable()
    for batch in batches:
        start = time.perf_counter_ns()
        forward(batch).values()
        times_ns.append(time.perf_counter_ns() - start)
    gc.enable()
    return statistics.median(times_ns[warmup_calls:]) / 1000


def read_batch(name: str, rank: int, module: Json) -> KeyedJaggedTensor:
    stored = load_file(name.replace("{rank}", str(rank)))
    keys = [table["name"] for table in module["tables"]]
    return KeyedJaggedTensor(keys, stored["values"].clone(), lengths=stored["lengths"].clone()).sync()


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    job = json.loads((folder / "job.json").read_text())
    module = job["config"]["modules"][0]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=WORLD_SIZE)
    batches = {size: [read_batch(name, rank, module) for name in names] for size, names in job["batches"].items()}
    torch.manual_seed(0)
    whole = build_collection(module)
    expected = {size: whole(own[0]).to_dict() for size, own in batches.items()}

    forms = {name: torchrec_form(module, whole, types) for name, types in TORCHREC_FORMS.items()}
    forms |= {name: our_form(whole, value) for name, value in OUR_FORMS.items()}
    times_us: dict[str, dict[str, float]] = {size: {} for size in batches}
    for name, form in forms.items():
        with form as forward:
            for size, own in batches.items():
                torch.testing.assert_close(forward(own[0]).to_dict(), expected[size])
                times_us[size][name] = median_us(forward, own, job["warmup_calls"])
        del forward
        gc.collect()
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times_us))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
