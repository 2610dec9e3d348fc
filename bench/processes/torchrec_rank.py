"""One rank of TorchRec's float DistributedModelParallel over Gloo, for compare.py: torchrec_rank.py FOLDER RANK"""

import gc
import json
import logging
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from bench.lookup.workload import WORLD_SIZE
from tools.interop.torchrec_model import Json, build_collection

# What its planner may choose from. With one sharding type a call needs fewer collectives.
FORMS = {"default plan": None, "table-wise": ["table_wise"]}


def shard(module: Json, sharding_types: list[str] | None) -> torch.nn.Module:
    collection = build_collection(module, device="meta")
    constraints = {table["name"]: ParameterConstraints(sharding_types=sharding_types) for table in module["tables"]}
    planner = EmbeddingShardingPlanner(Topology(WORLD_SIZE, "cpu"), constraints=constraints if sharding_types else None)
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.collective_plan(collection, sharders, dist.group.WORLD)
    # Nothing is trained, so replicas need no gradient hooks.
    model: torch.nn.Module = DistributedModelParallel(
        collection, device=torch.device("cpu"), plan=plan, sharders=sharders, init_data_parallel=False
    )
    return model.eval()


def median_us(model: torch.nn.Module, batches: list[KeyedJaggedTensor], warmup_calls: int) -> float:
    times_ns = []
    dist.barrier()
    gc.disable()
    with torch.no_grad():
        for batch in batches:
            start = time.perf_counter_ns()
            model(batch).wait().values()
            times_ns.append(time.perf_counter_ns() - start)
    gc.enable()
    return statistics.median(times_ns[warmup_calls:]) / 1000


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    job = json.loads((folder / "job.json").read_text())
    module = job["config"]["modules"][0]
    keys = [table["name"] for table in module["tables"]]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=WORLD_SIZE)

    times_us: dict[str, dict[str, float]] = {size: {} for size in job["batches"]}
    for form, sharding_types in FORMS.items():
        model = shard(module, sharding_types)
        for size, names in job["batches"].items():
            stored = [load_file(name.replace("{rank}", str(rank))) for name in names]
            batches = [KeyedJaggedTensor(keys, s["values"].clone(), lengths=s["lengths"].clone()) for s in stored]
            times_us[size][form] = median_us(model, [batch.sync() for batch in batches], job["warmup_calls"])
        del model
        gc.collect()
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times_us))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
