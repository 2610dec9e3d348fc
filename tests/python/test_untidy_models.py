"""Random models with hooks, ties, wrappers and altered tables give the original's outputs, or one of our errors."""

import random
import warnings

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, KeyedTensor, PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import shardwright
from tests.python.models import KEYS, LONGEST_BAG, ROWS, Holder, assert_close, bags, batch, exact, flatten

DIM = 8


def random_collection(rng):
    """The module that is called, and the modules of its tables."""
    names, kind = rng.sample(KEYS, rng.randint(1, 3)), rng.choice(["pooled", "fused", "sequence", "positions"])
    if kind == "sequence":
        module = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, name) for name in names])
        return module, list(module.embeddings.values())
    if kind == "positions":
        inner = EmbeddingBagCollection([bags(name, DIM) for name in names], is_weighted=True)
        positions = PositionWeightedModuleCollection({names[0]: LONGEST_BAG})
        return FeatureProcessedEmbeddingBagCollection(inner, positions), list(inner.embedding_bags.values())
    tables = [bags(name, DIM, pooling=rng.choice([PoolingType.SUM, PoolingType.MEAN])) for name in names]
    if kind == "fused":
        return FusedEmbeddingBagCollection(tables, torch.optim.SGD, {"lr": 0.1}), []
    module = EmbeddingBagCollection(tables)
    return module, list(module.embedding_bags.values())


def halve(_module, _inputs, output):
    return (
        KeyedTensor(output.keys(), output.length_per_key(), output.values() / 2)
        if isinstance(output, KeyedTensor)
        else None
    )


ALTERATIONS = [
    lambda table: setattr(table, "padding_idx", 1),
    lambda table: setattr(table, "max_norm", 0.5),
    lambda table: table.register_forward_hook(lambda _module, _inputs, output: -output),
    lambda table: parametrize.register_parametrization(table, "weight", torch.nn.Tanh()),
]


class Untidy(torch.nn.Module):
    def __init__(self, shape_seed, weight_seed):
        super().__init__()
        rng, tables = random.Random(shape_seed), []
        self.towers, self.head = torch.nn.ModuleList(), torch.nn.Linear(DIM, ROWS)
        for _ in range(rng.randint(1, 3)):
            collection, own = random_collection(rng)
            tables += own
            if rng.random() < 0.4:
                collection.register_forward_hook(halve)
            if rng.random() < 0.3:
                collection.gain = torch.nn.Parameter(torch.ones(1))
            self.towers.append(checkpoint_wrapper(collection) if rng.random() < 0.3 else collection)
        if rng.random() < 0.2:
            self.towers.append(self.towers[0])
        for _ in range(rng.randint(0, 2) if tables else 0):
            rng.choice([*tables, self.head]).weight = rng.choice(tables).weight
        generator = torch.Generator().manual_seed(weight_seed)
        for parameter in self.parameters():
            parameter.data.uniform_(-1, 1, generator=generator)
        if tables and rng.random() < 0.25:
            rng.choice(ALTERATIONS)(rng.choice(tables))

    def forward(self, features):
        gains = [getattr(tower, "gain", None) for tower in self.towers]
        return [flatten(tower(features)) for tower in self.towers], gains, self.head(torch.eye(DIM))


def survives(seed, path):
    """False if it was refused."""
    rng, expected = random.Random(seed), Untidy(seed, 1)(batch(seed))
    wrappers = [lambda model: model, lambda model: Holder(module=model), lambda model: Holder(_orig_mod=model)]
    first, second = Untidy(seed, 1), Untidy(seed, 2)
    try:
        sharded = exact(rng.choice(wrappers)(first), rng.randint(1, 3))
    except shardwright.InvalidInputError as error:
        assert "towers." in str(error)
        return False
    assert_close(first(batch(seed)), expected)
    shardwright.export(sharded, path, split=rng.random() < 0.5)
    loaded = exact(rng.choice(wrappers)(second), rng.randint(1, 3), checkpoint=path)
    shardwright.load_dense_layers(loaded, path)
    assert_close(second(batch(seed)), expected)
    second.load_state_dict(Untidy(seed, 3).state_dict())
    assert_close(second(batch(seed)), Untidy(seed, 3)(batch(seed)))
    return True


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_sharding_exporting_and_loading_keep_the_outputs(first_seed, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        survivors = sum(survives(seed, tmp_path / "model") for seed in range(first_seed, first_seed + 50))
    assert 30 <= survivors < 50
