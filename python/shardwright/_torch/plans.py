"""Plans to and from TorchRec's ShardingPlan."""

from collections.abc import Mapping
from typing import Any

from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)

from shardwright._shards import TableSharding


def from_torchrec(plan: ShardingPlan) -> dict[str, Any]:
    """What a plan file would hold."""
    return {
        "plan": {path: {name: _as_dict(table) for name, table in tables.items()} for path, tables in plan.plan.items()}
    }


def _as_dict(table: ParameterSharding) -> dict[str, Any]:
    shards = [
        {"shard_offsets": shard.shard_offsets, "shard_sizes": shard.shard_sizes, "placement": str(shard.placement)}
        for shard in getattr(table.sharding_spec, "shards", [])
    ]
    return {"sharding_type": table.sharding_type, "ranks": table.ranks, "shards": shards or None}


def to_torchrec(plan: Mapping[str, Mapping[str, TableSharding]]) -> ShardingPlan:
    return ShardingPlan(
        {
            path: EmbeddingModuleShardingPlan({name: _parameter_sharding(table) for name, table in tables.items()})
            for path, tables in plan.items()
        }
    )


def _parameter_sharding(table: TableSharding) -> ParameterSharding:
    # TorchRec joins shards in the order of the list, whatever their offsets say.
    placed = sorted(zip(table.shards, table.ranks, strict=True), key=lambda pair: pair[0].shard_offsets[1])
    shards = [ShardMetadata(list(shard.shard_offsets), list(shard.shard_sizes), shard.placement) for shard, _ in placed]
    return ParameterSharding(table.sharding_type, "quant", [rank for _, rank in placed], EnumerableShardingSpec(shards))
