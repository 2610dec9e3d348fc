"""Trains TorchRec's DLRM on a sample of Criteo's click log, and checks `shardwright run` against it."""

import argparse
import csv
import math
from pathlib import Path

import torch
from torchrec import KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from tools.interop.command import Shardwright
from tools.interop.torchrec_model import POOLED, Json, build_collection, module_config, quantize, table_config
from tools.interop.torchrec_plans import planner_plan
from tools.interop.trained_check import TrainedModel, check_plans, make_repeatable, train

DENSE_COLUMNS = [f"I{i}" for i in range(1, 14)]
SPARSE_COLUMNS = [f"C{i}" for i in range(1, 27)]
MODULE_PATH = "sparse_arch.embedding_bag_collection"
DIM = 64


def train_dlrm(path: Path) -> TrainedModel:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = torch.tensor([float(row["Label"]) for row in rows])
    dense = torch.tensor([[math.log1p(max(float(row[c] or 0), 0)) for c in DENSE_COLUMNS] for row in rows])
    ids = {c: {value: i for i, value in enumerate(sorted({row[c] for row in rows} - {""}))} for c in SPARSE_COLUMNS}

    def batch_of(samples: list[int]) -> KeyedJaggedTensor:
        """A missing value is an empty bag."""
        cells = [(column, rows[sample][column]) for column in SPARSE_COLUMNS for sample in samples]
        return KeyedJaggedTensor(
            keys=SPARSE_COLUMNS,
            values=torch.tensor([ids[column][value] for column, value in cells if value]),
            lengths=torch.tensor([int(bool(value)) for _, value in cells]),
        )

    module = module_config(MODULE_PATH, POOLED, *(table_config(f"t_{c}", len(ids[c]), DIM, [c]) for c in ids))
    model = DLRM(build_collection(module), len(DENSE_COLUMNS), [64, DIM], [64, 1])

    def loss_of(samples: list[int]) -> torch.Tensor:
        logits = model(dense[samples], batch_of(samples)).squeeze(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[samples])

    train(model, loss_of, len(rows), epochs=3)
    return TrainedModel({"modules": [module]}, model, batch_of(list(range(len(rows)))))


def hand_written_plan() -> Json:
    """Two to five column shards a table, so that some are uneven and some share a rank."""
    ranks = [2, 0, 1, 0, 2]
    tables = {
        f"t_{column}": {"sharding_type": "column_wise", "ranks": ranks[: 2 + i % 4]}
        for i, column in enumerate(SPARSE_COLUMNS)
    }
    return {"plan": {MODULE_PATH: tables}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file with the columns Label, I1 to I13 and C1 to C26")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    shardwright = Shardwright.from_options(options)

    make_repeatable()
    trained = train_dlrm(options.data)
    exported = planner_plan(quantize(trained.model, trained.config, split=False), trained.config)
    plans = {"automatic": None, "hand-written, column-wise": hand_written_plan(), "TorchRec's planner": exported}
    check_plans(shardwright, trained, plans)


if __name__ == "__main__":
    main()
