"""Trains two models on real data, packages them, and scores them with the command and with a fleet.

One is TorchRec's DLRM on raw Criteo ids, with managed collision. The other is a two-tower MovieLens model in plain
PyTorch. It prints Markdown, and fails if a package's outputs or AUC stray from its model's.
"""

import argparse
import copy
import csv
import math
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from bench.lookup.package import install_package, server_program
from tools.interop.check_criteo import DENSE_COLUMNS, SPARSE_COLUMNS
from tools.interop.command import Shardwright
from tools.interop.server import Server, json_request, wait_for
from tools.interop.trained_check import make_repeatable, train

MOST_DIFFERENCE, MOST_AUC_LOSS, REQUESTS, HISTORY = 1e-5, 0.002, 100_000, 20
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Trained:
    name: str
    earlier: torch.nn.Module  # After half of the training.
    model: torch.nn.Module
    arguments_of: Callable[[list[int]], Arguments]
    held_out: list[int]
    labels: torch.Tensor


def fit(
    name: str, model: torch.nn.Module, arguments_of: Callable[[list[int]], Arguments], labels: torch.Tensor
) -> Trained:
    order = torch.randperm(len(labels))
    held_out, training = order[: len(order) // 4].tolist(), order[len(order) // 4 :]

    def loss_of(chosen: list[int]) -> torch.Tensor:
        logits = model(**arguments_of(training[chosen].tolist())).flatten()
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[training[chosen]])

    train(model, loss_of, len(training), epochs=1)
    earlier = copy.deepcopy(model).eval()
    train(model, loss_of, len(training), epochs=1)
    return Trained(name, earlier, model.eval(), arguments_of, held_out, labels[held_out])


def train_dlrm(path: Path) -> Trained:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    dense = torch.tensor([[math.log1p(max(float(row[c] or 0), 0)) for c in DENSE_COLUMNS] for row in rows])

    def arguments_of(samples: list[int]) -> Arguments:
        cells = [rows[sample][column] for column in SPARSE_COLUMNS for sample in samples]
        ids, lengths = [int(cell, 16) for cell in cells if cell], [int(bool(cell)) for cell in cells]
        features = KeyedJaggedTensor(SPARSE_COLUMNS, torch.tensor(ids), lengths=torch.tensor(lengths))
        return {"dense_features": dense[samples], "sparse_features": features}

    tables = [EmbeddingBagConfig(256, 16, column, feature_names=[column]) for column in SPARSE_COLUMNS]
    model = DLRM(EmbeddingBagCollection(tables), len(DENSE_COLUMNS), [64, 16], [64, 1])
    maps = {t.name: MCHManagedCollisionModule(256, torch.device("cpu"), LFU_EvictionPolicy(), 4) for t in tables}
    sparse = model.sparse_arch
    sparse.embedding_bag_collection = ManagedCollisionEmbeddingBagCollection(
        sparse.embedding_bag_collection, ManagedCollisionCollection(maps, tables)
    )
    sparse.embedding_bag_collection.register_forward_hook(lambda _, __, pair: pair[0])
    return fit("DLRM, raw Criteo ids", model, arguments_of, torch.tensor([float(row["Label"]) for row in rows]))


class TwoTowers(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, users: int, movies: int) -> None:
        super().__init__()
        self.user, self.movie = torch.nn.Embedding(users, 32), torch.nn.Embedding(movies, 32)
        self.history = torch.nn.EmbeddingBag(movies, 32, mode="mean")
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.05)
        self.user_tower = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
        self.movie_tower = torch.nn.Linear(32, 16)

    def forward(
        self, user: torch.Tensor, history: torch.Tensor, offsets: torch.Tensor, movie: torch.Tensor
    ) -> torch.Tensor:
        taste = self.user_tower(torch.cat([self.user(user), self.history(history, offsets)], 1))
        return (taste * self.movie_tower(self.movie(movie))).sum(1)


def train_two_towers(path: Path) -> Trained:
    """It predicts a rating of 4 or more."""
    users: dict[str, int] = {}
    movies: dict[str, int] = {}
    seen: dict[int, list[int]] = {}
    samples = []
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            user, movie = users.setdefault(row["userId"], len(users)), movies.setdefault(row["movieId"], len(movies))
            samples.append((user, seen.setdefault(user, [])[-HISTORY:], movie, float(float(row["rating"]) >= 4)))
            seen[user].append(movie)

    def arguments_of(chosen: list[int]) -> Arguments:
        user, histories, movie, _ = zip(*(samples[sample] for sample in chosen), strict=True)
        history, offsets = [i for bag in histories for i in bag], torch.tensor([0, *map(len, histories[:-1])]).cumsum(0)
        return {
            "user": torch.tensor(user),
            "history": torch.tensor(history),
            "offsets": offsets,
            "movie": torch.tensor(movie),
        }

    labels = torch.tensor([sample[-1] for sample in samples])
    return fit("Two towers, MovieLens", TwoTowers(len(users), len(movies)), arguments_of, labels)


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    ranks, positives = scores.flatten().argsort().argsort().double(), int(labels.sum())
    return float((ranks[labels > 0].sum() - positives * (positives - 1) / 2) / (positives * (len(labels) - positives)))


def count_mixed_answers(served: Any, sources: list[Any], arguments: Arguments, reload: Callable[[Any], object]) -> str:
    answers = []
    for source in sources:
        reload(source)
        answers.append(served(**arguments))
    done = threading.Event()
    reloads: list[object] = []

    def keep_reloading() -> None:
        while not done.wait(0.02):
            reloads.append(reload(sources[len(reloads) % 2]))

    (thread := threading.Thread(target=keep_reloading, daemon=True)).start()
    counts = [0, 0]
    for _ in range(REQUESTS):
        answer = served(**arguments)
        matches = [answer.equal(each) for each in answers]
        if sum(matches) != 1:
            sys.exit("error: an answer is of neither version")
        counts[matches.index(True)] += 1
    done.set()
    thread.join()
    return f"{counts[0]:,} and {counts[1]:,} answers of the two versions and no other, over {len(reloads)} reloads"


def score_on_a_fleet(trained: Trained, package: Path, program: Path) -> torch.Tensor:
    """Two shard servers and a front end that may batch, with requests of five samples from four clients."""

    def score(first: int) -> list[float]:
        arguments = trained.arguments_of(trained.held_out[first : first + 5])
        if (features := arguments.pop("sparse_features", None)) is not None:
            arguments |= {"values": features.values(), "lengths": features.lengths()}
        status, answer = front.call("/v2/models/model/infer", json_request(arguments))
        if status != 200:
            sys.exit(f"error: {answer}")
        return list(answer["outputs"][0]["data"])

    flags = [package, "--name", "model", "--world-size", 2, "--max-batch-size", 64]
    with Server(program, *flags, "--rank", 0) as zero, Server(program, *flags, "--rank", 1) as one:
        shards = [f"--shard=0={zero.grpc}", f"--shard=1={one.grpc}"]
        with Server(program, *flags, *shards) as front, ThreadPoolExecutor(4) as clients:
            wait_for(front.is_ready)
            parts = clients.map(score, range(0, len(trained.held_out), 5))
            return torch.tensor([each for part in parts for each in part])


def check(trained: Trained, shardwright: ModuleType, command: Shardwright, folder: Path) -> str:
    arguments, example = trained.arguments_of(trained.held_out), trained.arguments_of(trained.held_out[:4])
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    shardwright.save_batch(arguments.get("sparse_features"), folder / "batch", tensors)
    scores = {"model": trained.model(**arguments)}
    for dtype in ("FP32", "INT8"):
        shardwright.package(trained.model, example, folder / dtype, quantization_dtype=dtype)
        command("run", folder / dtype, "--world-size", 4, "--input", folder / "batch", "-o", folder / "output")
        scores[dtype] = load_file(folder / "output")["output"].clone()
    difference = float((scores["FP32"] - scores["model"]).abs().max())
    before, after = (auc(scores[name], trained.labels) for name in ("model", "INT8"))
    if difference > MOST_DIFFERENCE or abs(before - after) > MOST_AUC_LOSS:
        sys.exit(f"error: {trained.name} differs by {difference:.1e}, and its AUC goes from {before} to {after}")

    served = score_on_a_fleet(trained, folder / "INT8", server_program(folder))
    torch.testing.assert_close(served, scores["INT8"].flatten(), rtol=0, atol=MOST_DIFFERENCE)

    shardwright.package(trained.earlier, example, folder / "earlier")
    versions, loaded = [folder / "earlier", folder / "INT8"], shardwright.load(folder / "INT8", world_size=4)
    print("Packages:", count_mixed_answers(loaded, versions, example, lambda each: shardwright.reload(loaded, each)))
    sharded, _ = shardwright.shard_quant_model(trained.model, world_size=4)
    files = [version / "model.safetensors" for version in versions]
    print(
        "A sharded model:",
        count_mixed_answers(
            sharded, files, example, lambda each: shardwright.reload(sharded, each, dense_layers="load")
        ),
    )
    aucs = " | ".join(f"{each:.4f}" for each in (before, after, auc(served, trained.labels)))
    return f"| {trained.name} | {len(trained.labels):,} | {difference:.1e} | {aucs} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criteo", type=Path, help="a CSV file with the columns Label, I1 to I13 and C1 to C26")
    parser.add_argument("ratings", type=Path, help="MovieLens' ratings.csv")
    options = parser.parse_args()
    os.environ["SHARDWRIGHT_LIBTORCH"] = torch.__path__[0]
    make_repeatable()
    lines = [
        "| Model | Held-out samples | Largest difference in FP32 | The model's AUC | In INT8 | Served |",
        "|---" * 6 + "|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        shardwright, command = install_package(Path(scratch)), Shardwright.built()
        for trained in (train_dlrm(options.criteo), train_two_towers(options.ratings)):
            with torch.no_grad():
                lines.append(check(trained, shardwright, command, Path(scratch)))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
