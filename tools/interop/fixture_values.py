"""Seeded weights and batches for the fixtures. Python's generator gives the same values on every machine."""

import random
from dataclasses import dataclass

import torch
from torchrec import KeyedJaggedTensor

from tools.interop.fixture_models import Fixture
from tools.interop.torchrec_model import list_tables, position_weight_counts

SAMPLES = 6
LONGEST_BAG = 5

Bag = list[tuple[int, float]]  # Ids and their weights.


def random_tensor(rng: random.Random, shape: torch.Size) -> torch.Tensor:
    return torch.tensor([rng.uniform(-1, 1) for _ in range(shape.numel())]).reshape(shape)


def edge_rows(rng: random.Random, shape: torch.Size) -> torch.Tensor:
    """Rows on which a quantizer that is almost TorchRec's gives other bytes."""
    dim = shape[1]

    def between(low: float, high: float) -> list[float]:
        return [rng.uniform(low, high) for _ in range(dim)]

    def ties(top: int, step: float, low: float) -> list[float]:
        """Values halfway between two codes, if the row has `top` steps."""
        scale = torch.tensor(step).half().item()
        return [low, low + top * scale] + [low + (rng.randrange(top) + 0.5) * scale for _ in range(dim - 2)]

    # Constant rows. Where fp16 rounds the bias up, the scale is negative.
    rows = [[value] * dim for value in (0.0, -0.0, 1.0, 0.1, 0.3, -0.3, 1000.3, 65504.0)]
    rows += [between(value, value * (1 + 1e-5)) for value in (0.1, 0.3, -0.7, 1000.3, 2047.9)]
    # The first zero gives the bias its sign, wherever the other lies in a vector.
    for first, second in ((0, 1), (1, 16), (7, 8), (9, dim - 1)):
        for zero in (0.0, -0.0):
            rows.append(between(0.25, 1))
            rows[-1][first], rows[-1][second] = zero, -zero
    rows += [ties(top, step, low) for top in (255, 15, 3) for step, low in ((1, 0), (0.3, -1), (0.0137, 0.5), (7, 0))]
    # Scales that are subnormal in fp16 or round to zero, and values that are subnormal in fp32.
    rows += [between(-size, size) for size in (1e-3, 1e-5, 1e-6, 1e-7, 3e-8, 1e-20, 1e-40)]
    rows += [between(-65000, 65000), between(-2, -1), between(0, 1e-3)[:-1] + [500.0]]
    rows += [between(-1, 1) for _ in range(shape[0] - len(rows))]
    return torch.tensor(rows)


def random_remapping(rng: random.Random, ids: int, rows: int) -> list[int]:
    remapping = list(range(rows)) + [-1] * (ids - rows)
    rng.shuffle(remapping)
    return remapping


@dataclass(frozen=True)
class RandomBatch:
    bags: dict[str, list[Bag]]
    bag_of_sample: dict[str, list[int]]

    def as_given(self, id_dtype: torch.dtype) -> KeyedJaggedTensor:
        """What Shardwright gets: a variable batch, if samples share bags."""
        if all(len(bags) == SAMPLES for bags in self.bags.values()):
            return _jagged(self.bags, id_dtype)
        return _jagged(
            self.bags,
            id_dtype,
            stride_per_key_per_rank=[[len(bags)] for bags in self.bags.values()],
            inverse_indices=(list(self.bags), torch.tensor(list(self.bag_of_sample.values()))),
        )

    def expanded(self, remappings: dict[str, list[int]]) -> KeyedJaggedTensor:
        """What TorchRec gets, since its quantized modules neither expand a variable batch nor remap ids."""

        def remap(key: str, bag: Bag) -> Bag:
            return [(remappings[key][i] if key in remappings and i >= 0 else i, weight) for i, weight in bag]

        bags = {key: [remap(key, self.bags[key][b]) for b in order] for key, order in self.bag_of_sample.items()}
        return _jagged(bags, torch.int64)


def random_batch(rng: random.Random, fixture: Fixture) -> RandomBatch:
    """Keys are shuffled, with one that no table reads. Each has an empty bag, id -1, and its first and last id."""
    tables = list(list_tables(fixture.config))
    id_counts = {"unused": 1000}
    for table in tables:
        ids = table["num_embeddings"]
        if table["name"] not in fixture.remapped_tables:
            ids = table.get("num_embeddings_post_pruning", ids)
        id_counts |= {key: min(ids, id_counts.get(key, ids)) for key in table["feature_names"]}
    longest_bags = position_weight_counts(tables)

    batch = RandomBatch({}, {})
    for key in rng.sample(list(id_counts), len(id_counts)):
        shared = key in fixture.shared_bags
        ids, longest = id_counts[key], longest_bags.get(key, LONGEST_BAG)
        lengths = [longest] + [rng.randint(1, longest) for _ in range(0 if shared else SAMPLES - 3)]
        bags = [[], [ids - 1, -1, 0]] + [rng.choices(range(ids), k=length) for length in lengths]
        if fixture.edge_rows:
            bags[-1] = list(range(ids))
        rng.shuffle(bags)
        batch.bags[key] = [[(i, rng.uniform(-2, 2)) for i in bag] for bag in bags]
        order = [sample % len(bags) for sample in range(SAMPLES)]
        batch.bag_of_sample[key] = rng.sample(order, SAMPLES) if fixture.shared_bags else order
    return batch


def _jagged(bags_by_key: dict[str, list[Bag]], id_dtype: torch.dtype, **variable_batch: object) -> KeyedJaggedTensor:
    bags = [bag for bags in bags_by_key.values() for bag in bags]
    return KeyedJaggedTensor(
        keys=list(bags_by_key),
        values=torch.tensor([i for bag in bags for i, _ in bag], dtype=id_dtype),
        lengths=torch.tensor([len(bag) for bag in bags], dtype=id_dtype),
        weights=torch.tensor([weight for bag in bags for _, weight in bag]),
        **variable_batch,
    )
