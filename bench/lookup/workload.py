"""The grid's workloads: seeded INT8 tables and Zipf batches, as files that every contender reads."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tools.interop.command import ROOT
from tools.interop.torchrec_model import POOLED, Json, module_config, table_config

# Each is a file in configs/, with a cap on a table's rows that keeps the model near 1 GB or less.
ROW_CAPS = {
    "mlperf_dlrm_v2": 1_000_000,
    "criteo_kaggle": None,
    "deeprecsys_rm2": None,
    "meta_fbgemm_prod_tbe": 150_000,
    "recflex_A": None,
}
BATCH_SIZES = [1, 32, 512]
WORLD_SIZE = 2
MODULE_PATH = "ebc"

ZIPF_EXPONENT = 1.05
# A turn has as many calls as make up this many ids, within these limits.
IDS_PER_TURN, MIN_CALLS, MAX_CALLS = 24_000_000, 10, 800


@dataclass(frozen=True)
class Workload:
    name: str
    config: Json
    folder: Path

    @property
    def tables(self) -> list[Json]:
        return list(self.config["modules"][0]["tables"])

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"

    @property
    def weights_file(self) -> Path:
        """A quantized checkpoint in the split form, which is the one that sharded TorchRec can load."""
        return self.folder / "weights.safetensors"

    @property
    def table_bytes(self) -> int:
        return sum(table["num_embeddings"] * (table["embedding_dim"] + 4) for table in self.tables)


@dataclass(frozen=True)
class Point:
    """One point of the grid. A contender's turn calls it once on each batch, so no batch is warm by repetition."""

    workload: Workload
    batch_size: int
    batch_files: list[Path]

    @property
    def warmup_calls(self) -> int:
        return max(3, len(self.batch_files) // 4)

    @property
    def batch_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.batch_files)

    @property
    def output_bytes(self) -> int:
        return 4 * self.batch_size * sum(int(table["embedding_dim"]) for table in self.workload.tables)


def make_workload(name: str, scratch: Path) -> Workload:
    """Its files are kept in `scratch`, and made again when the config or this generator changes."""
    text = (ROOT / "configs" / f"{name}.json").read_bytes()
    tables = [
        table_config(
            f"{table['name']}_{i}" if "count" in table else table["name"],
            min(table["num_embeddings"], ROW_CAPS[name] or table["num_embeddings"]),
            table["embedding_dim"],
            pooling_factors=table["pooling_factors"],
        )
        for table in json.loads(text)["tables"]
        for i in range(table.get("count", 1))
    ]
    digest = hashlib.sha256(text + Path(__file__).read_bytes()).hexdigest()[:12]
    workload = Workload(name, {"modules": [module_config(MODULE_PATH, POOLED, *tables)]}, scratch / f"{name}-{digest}")

    def write(folder: Path) -> None:
        (folder / workload.config_file.name).write_text(json.dumps(workload.config))
        save_file(_random_weights(tables), folder / workload.weights_file.name)

    for stale in set(scratch.glob(f"{name}-{'[0-9a-f]' * len(digest)}")) - {workload.folder}:
        shutil.rmtree(stale)
    _make_once(workload.folder, write)
    return workload


def make_point(workload: Workload, batch_size: int) -> Point:
    ids_per_batch = batch_size * sum(table["pooling_factors"][0] for table in workload.tables)
    count = min(max(int(IDS_PER_TURN / ids_per_batch), MIN_CALLS), MAX_CALLS)
    names = [f"{i}.safetensors" for i in range(count)]

    def write(folder: Path) -> None:
        rng = np.random.default_rng(batch_size)
        values, lengths = zip(*(_random_bags(rng, t, count, batch_size) for t in workload.tables), strict=True)
        keys = {"keys": json.dumps([table["name"] for table in workload.tables])}
        for i, name in enumerate(names):
            batch = {"values": [table[i] for table in values], "lengths": [table[i] for table in lengths]}
            save_file({key: np.concatenate(parts) for key, parts in batch.items()}, folder / name, metadata=keys)

    folder = workload.folder / f"batch-{batch_size}"
    _make_once(folder, write)
    return Point(workload, batch_size, [folder / name for name in names])


def _make_once(folder: Path, write: Callable[[Path], None]) -> None:
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    write(partial)
    os.sync()  # Or the kernel would write the files out during the timing.
    partial.rename(folder)


def _random_weights(tables: list[Json]) -> dict[str, np.ndarray]:
    """Random codes. Scales are positive and biases negative, as for rows that straddle zero."""
    rng = np.random.default_rng(0)
    tensors = {}
    for table in tables:
        rows, dim = table["num_embeddings"], table["embedding_dim"]
        name = f"{MODULE_PATH}.embedding_bags.{table['name']}.weight"
        words = rng.bit_generator.random_raw(math.ceil(rows * dim / 8))
        tensors[name] = words.view(np.uint8)[: rows * dim].reshape(rows, dim)
        tensors[name + "_qscale"] = rng.uniform(0.5 / 128, 1 / 128, (rows, 1)).astype(np.float16)
        tensors[name + "_qbias"] = rng.uniform(-1, -0.5, (rows, 1)).astype(np.float16)
    return tensors


def _random_bags(
    rng: np.random.Generator, table: Json, batches: int, batch_size: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each batch's ids and lengths for one table. A pooling factor of 2.3 gives bags of 2 and 3."""
    lengths = (table["pooling_factors"][0] + rng.random((batches, batch_size))).astype(np.int32)
    ends = lengths.sum(axis=1).cumsum()
    return np.split(_zipf_ids(rng, table["num_embeddings"], ends[-1]), ends[:-1]), lengths


def _zipf_ids(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """Popularity rank k gets the mass of the density x^-s between k - 1/2 and k + 1/2, which is quick to invert."""
    power = 1 - ZIPF_EXPONENT
    draws = rng.uniform((rows + 0.5) ** power, 0.5**power, count) ** (1 / power)
    ranks = (draws + 0.5).astype(np.int64)
    # Steps of the golden ratio put popular rows far apart. A step that is coprime to `rows` reaches every row.
    step = int(rows * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, rows) != 1:
        step += 1
    return (ranks * step % rows).astype(np.int32)
