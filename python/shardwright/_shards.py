"""One table's part of a plan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """Offsets and sizes are (row, column)."""

    shard_offsets: tuple[int, int]
    shard_sizes: tuple[int, int]
    placement: str  # "rank:1/cuda:1"
    spill: str = "none"  # Or "disk" or "host": its rank then holds only a row cache of `cache_bytes`.
    cache_bytes: int = 0


@dataclass(frozen=True)
class TableSharding:
    """Shard i is on ranks[i]. A plan that was written by hand and not yet checked may leave the shards unstated."""

    sharding_type: str
    ranks: list[int]
    shards: list[Shard]
