"""Times the mapping of raw ids beside TorchRec's modules: tools/torchrec-python rival -m bench.id_maps.compare

It prints Markdown, and fails unless both sides give the same rows.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

from bench.lookup.settings import positive
from tools.interop.command import ROOT

CPU = torch.device("cpu")
IDS, IDS_IN_A_CALL, MISSES = 4_000_000, 100_000, 0.1
HASHED_LOAD = 0.8


def rows_of(module: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return module({"t": JaggedTensor(ids, lengths=torch.tensor([len(ids)]))})["t"].values()


def sorted_map(keys: torch.Tensor) -> torch.nn.Module:
    module = MCHManagedCollisionModule(len(keys) + 1, CPU, LFU_EvictionPolicy(), eviction_interval=1)
    module._mch_sorted_raw_ids[:-1] = keys.sort().values
    module._mch_remapped_ids_mapping[:-1] = torch.randperm(len(keys))
    return module.eval()


def hashed_map(keys: torch.Tensor) -> torch.nn.Module:
    """FBGEMM inserts only on a GPU. A key's probe starts at the row that an empty map gives it."""
    rows = round(len(keys) / HASHED_LOAD)
    starts = rows_of(HashZchManagedCollisionModule(rows, CPU, 1, max_probe=1, is_inference=True).eval(), keys)
    module = HashZchManagedCollisionModule(rows, CPU, 1, is_inference=True)
    slots = module._hash_zch_identities.data.view(-1)
    while len(keys):
        is_free = slots[starts] == -1
        slots[starts[is_free]] = keys[is_free]
        is_left = slots[starts] != keys
        keys, starts = keys[is_left], (starts[is_left] + 1) % rows
    return module.eval()


def write_checkpoint(module: torch.nn.Module, kind: str, path: Path) -> int:
    """Returns the table's rows."""
    rows: int = module.output_size()
    table = {"name": "t", "num_embeddings": rows, "embedding_dim": 1, "id_map": {"kind": kind}}
    tensors = module.state_dict(prefix="ebc._managed_collision_collection._managed_collision_modules.t.")
    tensors["ebc.embedding_bags.t.weight"] = torch.zeros(rows, 1)
    save_file(tensors, path, {"shardwright.config": json.dumps({"tables": [table]})})
    return rows


def compare(kind: str, keys: torch.Tensor, rounds: int, folder: Path) -> str:
    module = sorted_map(keys) if kind == "sorted" else hashed_map(keys)
    rows = write_checkpoint(module, kind, folder / "model")
    ids = torch.where(torch.rand(IDS) < MISSES, torch.randint(2**62, (IDS,)), keys[torch.randint(len(keys), (IDS,))])
    save_file({"values": ids, "lengths": torch.tensor([IDS])}, folder / "batch", {"keys": '["t"]'})
    command = [ROOT / "bazel-bin/bench/id_maps/map_ids", folder / "model", folder / "batch", folder / "rows"]
    ours, theirs = [], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdin and worker.stdout
        map_bytes = int(worker.stdout.readline())
        for _ in range(rounds):
            print(file=worker.stdin, flush=True)
            ours.append(float(worker.stdout.readline()))
            start = time.perf_counter_ns()
            expected = [rows_of(module, part) for part in ids.split(IDS_IN_A_CALL)]
            theirs.append((time.perf_counter_ns() - start) / IDS)
        worker.communicate()
    if not load_file(folder / "rows")["rows"].equal(torch.cat(expected)):
        sys.exit(f"error: the rows of the {kind} map differ from TorchRec's")
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    speed_up = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    times = f"{statistics.median(ours):.1f} | {statistics.median(theirs):.0f}"
    return f"| {kind} | {rows:,} | {times} | {speed_up} | {map_bytes / rows:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=positive, default=10_000_000)
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    subprocess.run([ROOT / "tools/bazel", "build", "//bench/id_maps:map_ids"], check=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    keys = torch.randint(2**62, (options.keys,)).unique()
    print(
        "| Map | Rows | Shardwright (ns an id) | TorchRec | Speed-up (range) | Our bytes a row |\n" + "|---" * 6 + "|"
    )
    for kind in ("sorted", "hashed"):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            print(compare(kind, keys[torch.randperm(len(keys))], options.rounds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
