"""Run by torchrun on two ranks: saves Ranker's weights, sharded, in every form that PyTorch has for that."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torchrec.distributed.shards_wrapper import LocalShardsWrapper

from tests.python.models import Ranker

dist.init_process_group("gloo")
RANK, LINE, GRID = dist.get_rank(), init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))


def sharded(shard):
    """Tables are cut by rows and by columns in turn."""
    state = Ranker().state_dict().items()
    return {name: shard(tensor, i % 2) if tensor.dim() == 2 else tensor for i, (name, tensor) in enumerate(state)}


def as_torchrec_does(tensor, _dim):
    width = tensor.shape[1] // 2
    local = LocalShardsWrapper([tensor[:, RANK * width :][:, :width].clone()], [(0, RANK * width)])
    return DTensor.from_local(local, LINE, [Shard(1)], shape=tensor.shape, stride=tensor.stride())


FILES = {
    "ShardedTensor": lambda tensor, dim: _shard_tensor(tensor, ChunkShardingSpec(dim, ["rank:0/cpu", "rank:1/cpu"])),
    "DTensor": lambda tensor, dim: distribute_tensor(tensor, LINE, [Shard(dim)]),
    "DTensor on a grid": lambda tensor, dim: distribute_tensor(tensor, GRID, [Replicate(), Shard(dim)]),
    "LocalShardsWrapper": as_torchrec_does,
}
for form, shard in FILES.items():
    torch.save({"model": sharded(shard)}, f"{form}.{RANK}")

SAFETENSORS = {"serialization_format": SerializationFormat.SAFETENSORS}
WRITERS = {
    "default": dcp.FileSystemWriter,
    "a file for each tensor": lambda path: dcp.FileSystemWriter(path, single_file_per_rank=False),
    "threads": lambda path: dcp.FileSystemWriter(path, thread_count=3),
    "safetensors": lambda path: dcp.FileSystemWriter(path, **SAFETENSORS),
    "zstd": lambda path: dcp.FileSystemWriter(path, _extensions=[ZStandard()]),
    "zstd and safetensors": lambda path: dcp.FileSystemWriter(path, _extensions=[ZStandard()], **SAFETENSORS),
}
for form, writer in WRITERS.items():
    dcp.save({"model": sharded(FILES["DTensor"]), "step": 7}, storage_writer=writer(form))
dcp.save(sharded(FILES["DTensor"]), checkpoint_id="no collectives", use_collectives=False)
for form, consolidate in (("Hugging Face shards", False), ("Hugging Face consolidated", True)):
    writer = dcp.HuggingFaceStorageWriter(form, save_distributed=True, enable_consolidation=consolidate)
    # PyTorch cannot consolidate integers.
    floats = {name: tensor for name, tensor in sharded(FILES["DTensor"]).items() if tensor.is_floating_point()}
    dcp.save(floats, storage_writer=writer)
dist.barrier()
dist.destroy_process_group()
