"""Measures memory with 2 GB on 4 processes: tools/torchrec-python rival bench/processes/memory.py

Prints a Markdown table. Fails if a rank's peak above an idle process exceeds its planned bytes + 15% + 100 MB.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tools.interop.command import Shardwright

RANKS, DIM, ROWS = 4, 128, 3_800_000
PLAN = {
    "whole": {"sharding_type": "table_wise", "ranks": [1]},
    "other": {"sharding_type": "table_wise", "ranks": [2]},
    "columns": {"sharding_type": "column_wise", "ranks": [0, 3]},
    "rows": {"sharding_type": "row_wise", "ranks": [0, 1, 2, 3]},
}


def write_model(folder: Path) -> None:
    """Four INT8 tables of 500 MB, so that a rank that held a whole one of another's would be far over."""
    tables = [{"name": name, "num_embeddings": ROWS, "embedding_dim": DIM, "pooling_factors": [20]} for name in PLAN]
    (folder / "config.json").write_text(json.dumps({"tables": tables}))
    (folder / "plan.json").write_text(json.dumps({"plan": {"ebc": PLAN}}))
    codes = np.random.default_rng(0).integers(256, size=(ROWS, DIM), dtype=np.uint8)
    scales = np.full((ROWS, 1), 1 / 128, dtype=np.float16)
    parts = {"weight": codes, "weight_qscale": scales, "weight_qbias": -128 * scales}
    save_file({f"ebc.embedding_bags.{t}.{part}": v for t in PLAN for part, v in parts.items()}, folder / "weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Shardwright.add_option(parser)
    shardwright = Shardwright.from_options(parser.parse_args())

    print(f"| Loading | {' | '.join(f'Rank {rank}' for rank in range(RANKS))} |\n|---|{'---|' * RANKS}")
    over = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder)
        command = ["bench", folder / "config.json", "--weights", folder / "weights", "--plan", folder / "plan.json"]
        for way, flags in (("Each rank reads", []), ("Rank 0 sends", ["--source-rank", "0"])):
            cells = []
            for rank in json.loads(shardwright(*command, "--processes", "--iterations", 20, "--json", *flags))[
                "processes"
            ]:
                used = rank["peak_memory_bytes"] - rank["idle_memory_bytes"]
                over += used > rank["planned_bytes"] * 1.15 + 100e6
                cells.append(f"{used / 1e6:.0f} of {rank['planned_bytes'] / 1e6:.0f}")
            print(f"| {way} | {' | '.join(cells)} |")
    if over:
        sys.exit(f"error: {over} ranks took more memory than promised")


if __name__ == "__main__":
    main()
