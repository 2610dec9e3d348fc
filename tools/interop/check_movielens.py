"""Trains a TorchRec rating model on MovieLens, and checks `shardwright run` against it under each sharding type."""

import argparse
import csv
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torchrec import KeyedJaggedTensor

from tools.interop.command import Shardwright
from tools.interop.torchrec_model import POOLED, SEQUENCE, Json, build_model, module_config, quantize, table_config
from tools.interop.torchrec_plans import builder_plan
from tools.interop.trained_check import TrainedModel, check_plans, make_repeatable, train

DIM = 32
KEYS = ["user", "movie", "history", "genres", "recent"]
HISTORY_LENGTH, RECENT_LENGTH = 200, 20
TRAINING_SAMPLES, CHECKED_SAMPLES = 6400, 1000
NEUTRAL_RATING = 3.0


@dataclass(frozen=True)
class MovieLens:
    genres: list[list[int]]  # By movie.
    ratings: list[list[tuple[int, float]]]  # By user: movie and rating, in the file's order.

    @staticmethod
    def read(ratings_path: Path, movies_path: Path) -> "MovieLens":
        with movies_path.open(newline="", encoding="utf-8") as file:
            movies = {row["movieId"]: row["genres"].split("|") for row in csv.DictReader(file)}
        movie_ids = {movie: i for i, movie in enumerate(movies)}
        genre_names = sorted({genre for genres in movies.values() for genre in genres})
        ratings = defaultdict(list)
        with ratings_path.open(newline="") as file:
            for row in csv.DictReader(file):
                ratings[row["userId"]].append((movie_ids[row["movieId"]], float(row["rating"]) - NEUTRAL_RATING))
        return MovieLens([[genre_names.index(g) for g in genres] for genres in movies.values()], list(ratings.values()))

    def batch(self, samples: list[tuple[int, int]]) -> KeyedJaggedTensor:
        """A sample is a user and a position in their ratings. Its history is what comes before, weighted by rating."""
        bags: dict[str, list[list[tuple[int, float]]]] = {key: [] for key in KEYS}
        for user, position in samples:
            movie = self.ratings[user][position][0]
            history = self.ratings[user][max(0, position - HISTORY_LENGTH) : position]
            bags["user"].append([(user, 1)])
            bags["movie"].append([(movie, 1)])
            bags["history"].append(history)
            bags["genres"].append([(genre, 1) for genre in self.genres[movie]])
            bags["recent"].append(history[-RECENT_LENGTH:])
        flat = [bag for key in KEYS for bag in bags[key]]
        return KeyedJaggedTensor(
            keys=KEYS,
            values=torch.tensor([i for bag in flat for i, _ in bag]),
            lengths=torch.tensor([len(bag) for bag in flat]),
            weights=torch.tensor([weight for bag in flat for _, weight in bag]),
        )

    def config(self) -> Json:
        movies, genres = len(self.genres), max(map(max, self.genres)) + 1
        plain = [
            table_config("user", len(self.ratings), DIM),
            table_config("movie", movies, DIM, ["movie", "history"], pooling="MEAN", pooling_factors=[1, 100]),
            table_config("genres", genres, DIM, pooling_factors=[3]),
        ]
        rated = table_config(
            "rated", movies, DIM, ["history"], is_weighted=True, data_type="INT4", pooling_factors=[100]
        )
        return {
            "modules": [
                module_config("plain", POOLED, *plain),
                module_config("rated", POOLED, rated),
                module_config("sequence", SEQUENCE, table_config("recent", movies, DIM, pooling_factors=[20])),
            ]
        }


def predict(model: torch.nn.Module, batch: KeyedJaggedTensor) -> torch.Tensor:
    """The pooled outputs, and the recent movies weighted by their likeness to the candidate, go through an MLP."""
    plain, recent = model.plain(batch), model.sequence(batch)["recent"]
    rows = recent.to_padded_dense(RECENT_LENGTH)
    likeness = torch.sigmoid(rows @ plain["movie"].unsqueeze(2))
    features = [plain.values(), model.rated(batch).values(), (likeness * rows).mean(1)]
    return model.mlp(torch.cat(features, 1)).squeeze(1)


def train_model(data: MovieLens) -> TrainedModel:
    everything = [(user, i) for user, ratings in enumerate(data.ratings) for i in range(len(ratings))]
    samples = random.Random(0).sample(everything, TRAINING_SAMPLES + CHECKED_SAMPLES)
    config = data.config()
    model = build_model(config)
    model.mlp = torch.nn.Sequential(torch.nn.Linear(6 * DIM, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def loss_of(indices: list[int]) -> torch.Tensor:
        chosen = [samples[i] for i in indices]
        ratings = torch.tensor([data.ratings[user][position][1] for user, position in chosen])
        return torch.nn.functional.mse_loss(predict(model, data.batch(chosen)), ratings)

    train(model, loss_of, TRAINING_SAMPLES, epochs=2)
    return TrainedModel(config, model, data.batch(samples[TRAINING_SAMPLES:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="ratings.csv of GroupLens' ml-latest-small")
    parser.add_argument("movies", type=Path, help="its movies.csv")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    shardwright = Shardwright.from_options(options)

    make_repeatable()
    trained = train_model(MovieLens.read(options.ratings, options.movies))
    split = quantize(trained.model, trained.config, split=True)
    plans: dict[str, Json | None] = {"automatic": None}
    for sharding_type in ("table_wise", "column_wise", "row_wise"):
        plans[sharding_type] = builder_plan(split, trained.config, sharding_type)
    check_plans(shardwright, trained, plans)


if __name__ == "__main__":
    main()
