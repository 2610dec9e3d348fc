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
from torchrec.distributed.model_parallel import DistributedModelParallel

from bench.lookup.workload import WORLD_SIZE
from tools.interop.torchrec_model import build_collection


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    job = json.loads((folder / "job.json").read_text())
    module = job["config"]["modules"][0]
    keys = [table["name"] for table in module["tables"]]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=WORLD_SIZE)
    # Without a plan it asks its own planner. Nothing is trained, so replicas need no gradient hooks.
    model = DistributedModelParallel(
        build_collection(module, device="meta"), device=torch.device("cpu"), init_data_parallel=False
    ).eval()

    medians_us = {}
    for size, names in job["batches"].items():
        stored = [load_file(name.replace("{rank}", str(rank))) for name in names]
        batches = [KeyedJaggedTensor(keys, s["values"].clone(), lengths=s["lengths"].clone()).sync() for s in stored]
        times_ns = []
        dist.barrier()
        gc.disable()
        with torch.no_grad():
            for batch in batches:
                start = time.perf_counter_ns()
                model(batch).wait().values()
                times_ns.append(time.perf_counter_ns() - start)
        gc.enable()
        medians_us[size] = statistics.median(times_ns[job["warmup_calls"] :]) / 1000
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(medians_us))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
