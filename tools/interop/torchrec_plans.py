"""Plans made by TorchRec, as the JSON of its `ShardingPlan._serialize()`."""

import itertools

import torch
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.sharding_plan import (
    ParameterShardingGenerator,
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    get_default_sharders,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import DEFAULT_SHARDERS, shard_quant_model

from tools.interop.torchrec_model import Json, list_tables

WORLD_SIZE = 3


def planner_plan(model: torch.nn.Module, config: Json, sharding_type: str | None = None) -> Json:
    """What `shard_quant_model` chooses, by default or held to one sharding type. It uses up the quantized `model`."""
    set_propogate_device(True)  # Or sharding onto the CPU looks for a GPU driver.
    constraints = sharding_type and {
        table["name"]: ParameterConstraints(sharding_types=[sharding_type], min_partition=16)
        for table in list_tables(config)
    }
    _, plan = shard_quant_model(
        model, world_size=WORLD_SIZE, compute_device="cpu", sharding_device="cpu", constraints=constraints
    )
    serialized: Json = plan._serialize()
    return serialized


def builder_plan(model: torch.nn.Module, config: Json, sharding_type: str) -> Json:
    """Shards every table of a float or quantized `model` in one way, varying the ranks and cuts."""
    sharders = {sharder.module_type: sharder for sharder in [*get_default_sharders(), *DEFAULT_SHARDERS]}
    table_index = itertools.count()
    plans = {}
    for module in config["modules"]:
        collection = model.get_submodule(module["path"])
        plans[module["path"]] = construct_module_sharding_plan(
            collection,
            {table["name"]: _builder(table, sharding_type, next(table_index)) for table in module["tables"]},
            sharder=sharders[type(collection)],
            local_size=WORLD_SIZE,
            world_size=WORLD_SIZE,
            device_type="cpu",
        )
    serialized: Json = ShardingPlan(plans)._serialize()
    return serialized


def _builder(table: Json, sharding_type: str, index: int) -> ParameterShardingGenerator:
    rank = index % WORLD_SIZE
    rows = table.get("num_embeddings_post_pruning") or table["num_embeddings"]
    match sharding_type:
        case "table_wise":
            return table_wise(rank)
        case "column_wise":
            return column_wise([2, 0, 2, 1] if index % 2 else [(rank + 1) % WORLD_SIZE, rank])
        case "row_wise":
            return row_wise(([1, rows - 1 - rows // 4, rows // 4], "cpu")) if index % 2 else row_wise()
        case "data_parallel":
            return data_parallel()
    raise ValueError(f"no builder for {sharding_type}")
