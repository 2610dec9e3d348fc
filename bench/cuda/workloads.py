"""The models and batches on which GPU lookups are timed."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import shardwright

CONFIGS = Path(__file__).parents[2] / "configs"
MODELS = ["criteo_kaggle", "mlperf_dlrm_v2", "deeprecsys_rm2", "meta_fbgemm_prod_tbe", "recflex_A"]
BITS = {"INT4": 4, "INT8": 8, "FP16": 16}
ZIPF_EXPONENT = 1.05
MOST_MODEL_BYTES = 2 << 30
# Between two turns of a batch the others read this much, several times an H100's cache, unless they are very small.
BYTES_OF_ALL_BATCHES, FEWEST_BATCHES, MOST_BATCHES = 400 << 20, 4, 512
DISTINCT_ROWS = 4093  # A table repeats these. Only addresses matter to speed.


@dataclass(frozen=True)
class Table:
    data_type: str
    dim: int
    rows: int
    pooling_factor: float

    @property
    def row_bytes(self) -> int:
        return self.dim * BITS[self.data_type] // 8 + (0 if self.data_type == "FP16" else 4)

    @property
    def stride_bytes(self) -> int:
        return math.ceil(self.row_bytes / 16) * 16

    def distinct_rows(self, seed: int) -> torch.Tensor:
        """As both contenders store them. Every value is within 1 of 0."""
        generator = torch.Generator().manual_seed(seed)
        count = min(self.rows, DISTINCT_ROWS)
        if self.data_type == "FP16":
            return (torch.rand(count, self.stride_bytes // 2, generator=generator) * 2 - 1).half().view(torch.uint8)
        rows = torch.randint(256, (count, self.stride_bytes), generator=generator, dtype=torch.uint8)
        size = 0.5 + torch.rand(count, 1, generator=generator) / 2
        rows[:, :4] = torch.cat([2 * size / 2 ** BITS[self.data_type], -size], dim=1).half().view(torch.uint8)
        return rows


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # int32, as are the lengths.
    lengths: torch.Tensor


@dataclass(frozen=True)
class Workload:
    name: str
    tables: list[Table]
    batch_sizes: list[int]
    has_zipf_ids: bool = False

    def useful_bytes(self, batch_size: int) -> float:
        """What any kernel must move: unpadded rows, ids, lengths and the fp32 output."""
        return batch_size * sum(t.pooling_factor * (t.row_bytes + 4) + 4 + 4 * t.dim for t in self.tables)

    def batches(self, batch_size: int, device: torch.device) -> list[Batch]:
        table_bytes = sum(table.rows * table.stride_bytes for table in self.tables)
        count = int(min(BYTES_OF_ALL_BATCHES, table_bytes) / self.useful_bytes(batch_size))
        generator = torch.Generator(device).manual_seed(batch_size)
        columns = torch.tensor([(t.rows, t.pooling_factor) for t in self.tables], dtype=torch.float64, device=device)
        rows_of_bag, factor_of_bag = columns.repeat_interleave(batch_size, dim=0).unbind(dim=1)

        def uniform(like: torch.Tensor) -> torch.Tensor:
            return torch.rand(like.shape, generator=generator, dtype=torch.float64, device=device)

        def draw() -> Batch:
            lengths = (factor_of_bag + uniform(factor_of_bag)).int()
            rows = rows_of_bag.repeat_interleave(lengths)
            ids = _zipf_ids(rows, uniform(rows)) if self.has_zipf_ids else rows * uniform(rows)
            return Batch(ids.int(), lengths)

        return [draw() for _ in range(min(max(count, FEWEST_BATCHES), MOST_BATCHES))]


def workloads(is_rehearsal: bool) -> Iterator[Workload]:
    """Those of a rehearsal are small enough for an emulated GPU."""
    for workload in [*_synthetic(), *map(_from_config, MODELS)]:
        if not is_rehearsal:
            yield workload
            continue
        tables = [replace(table, rows=min(table.rows, 20)) for table in workload.tables[:: len(workload.tables) // 4]]
        yield replace(workload, tables=tables, batch_sizes=sorted({min(size, 33) for size in workload.batch_sizes}))


def _synthetic() -> list[Workload]:
    mixed = [Table(kind, dim, 1_000_000, 10) for kind in BITS for dim in (8, 16, 24, 32)] * 5
    return [
        *(Workload(f"{kind.lower()}_dim128", [Table(kind, 128, 1_000_000, 20)] * 16, [8192]) for kind in BITS),
        Workload("one_id_bags", [Table("INT8", 128, 500_000, 1)] * 26, [8192]),
        Workload("long_bags", [Table("INT8", 128, 1_000_000, 200)] * 8, [1024]),
        Workload("int8_dim16", [Table("INT8", 16, 1_000_000, 10)] * 60, [8192]),
        Workload("mixed_narrow", mixed, [256, 8192]),
    ]


def _from_config(name: str) -> Workload:
    (module,) = shardwright.describe(json.loads((CONFIGS / f"{name}.json").read_text()))["modules"]
    tables = [Table("INT8", t["embedding_dim"], t["num_embeddings"], t["pooling_factors"][0]) for t in module["tables"]]
    cap = max(table.rows for table in tables)
    while sum(min(table.rows, cap) * table.stride_bytes for table in tables) > MOST_MODEL_BYTES:
        cap = cap * 3 // 4
    return Workload(name, [replace(t, rows=min(t.rows, cap)) for t in tables], [1, 32, 512, 2048], has_zipf_ids=True)


def _zipf_ids(rows: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """The distribution of the CPU's benchmark. Multiplying by a large prime puts popular rows far apart."""
    power = 1 - ZIPF_EXPONENT
    low = (rows + 0.5) ** power
    ranks = ((low + uniform * (0.5**power - low)) ** (1 / power) + 0.5).long()
    return ranks * 2_654_435_761 % rows.long()
