"""Models with managed collision, whose maps are filled, and batches of raw ids for them."""

import random

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.modules import mc_embedding_modules as wrappers
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from tests.python.models import bags, seeded

CPU, ROWS, LARGEST = torch.device("cpu"), 36, 2**63 - 1
_RNG = random.Random(0)
WIDE_IDS = [
    -1,
    0,
    2**32,
    -LARGEST - 1,
    LARGEST,
    -3,
    *(_RNG.randint(-LARGEST, LARGEST) >> _RNG.choice([0, 30, 56]) for _ in range(50)),
]


def sorted_map(known, **settings):
    module = MCHManagedCollisionModule(ROWS, CPU, LFU_EvictionPolicy(), eviction_interval=1, **settings)
    module({"t": JaggedTensor(torch.tensor(known), lengths=torch.tensor([len(known)]))})  # Training gives them rows.
    return module.eval()


def hashed_map(known, total_num_buckets=3, **settings):
    """FBGEMM inserts only on a GPU. Any slot of an id's bucket will do, and a short probe misses some."""
    module = HashZchManagedCollisionModule(ROWS, CPU, total_num_buckets, is_inference=True, **settings)
    rng = random.Random(len(known))
    for key, size, first in zip(*(part.tolist() for part in module.input_mapper(torch.tensor(known))), strict=True):
        module._hash_zch_identities.data[first + rng.randrange(size)] = key
    return module.eval()


def managed(id_map, pooling="MEAN", seed=0, **options):
    if pooling == "NONE":
        tables = [EmbeddingConfig(ROWS, 8, "item", feature_names=["seen", "item"])]
        inner, wrapper = EmbeddingCollection(tables), wrappers.ManagedCollisionEmbeddingCollection
    else:
        tables = [bags("item", 8, ["seen", "item"], ROWS, pooling=PoolingType(pooling))]
        inner, wrapper = EmbeddingBagCollection(tables), wrappers.ManagedCollisionEmbeddingBagCollection
    seeded(inner, seed)
    return wrapper(inner, ManagedCollisionCollection({"item": id_map}, tables), **options).eval()


def raw_batch(ids, longest=2):
    """Both keys have all the ids, in bags of that length or, for the last, shorter."""
    lengths = [len(ids[first : first + longest]) for first in range(0, len(ids), longest)]
    return KeyedJaggedTensor(["item", "seen"], torch.tensor([*ids, *reversed(ids)]), lengths=torch.tensor(lengths * 2))


def embeddings(model, features):
    output, _ = model(features)
    return {
        key: value if torch.is_tensor(value) else value.values() for key in ("seen", "item") for value in [output[key]]
    }
