"""Tables that stay in their checkpoint."""

import copy
import pickle
from datetime import timedelta

import pytest
import torch
from torchrec import KeyedJaggedTensor

import shardwright
from tests.python.models import assert_equal, batch, dlrm

ROWS = 20_000
KEYS = ["user", "movie", "history"]
ON_DISK = {"spill": "disk", "device_memory_size": "400KiB"}
WAYS = {"disk": ON_DISK, "pread": ON_DISK | {"disk_reader": "pread"}, "mmap": {"mmap": True}}


@pytest.fixture
def checkpoint(tmp_path):
    shardwright.export(dlrm(rows=ROWS), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def shard(checkpoint, **options):
    """The dense layers come from the file too."""
    return shardwright.shard_quant_model(dlrm("meta", ROWS), checkpoint=checkpoint, **options)[0]


def zipf_batch(exponent, generator, samples=512):
    weights = torch.arange(1, ROWS + 1, dtype=torch.float64) ** -exponent
    ids = torch.multinomial(weights, 3 * samples, replacement=True, generator=generator) * 7919 % ROWS
    return KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))


@pytest.mark.parametrize("way", WAYS)
def test_the_bits_are_those_of_tables_in_memory(way, checkpoint):
    written = checkpoint.read_bytes()
    inputs = torch.rand(6, 4), batch(keys=KEYS)
    models = shard(checkpoint), shard(checkpoint, world_size=2, **WAYS[way])
    assert_equal(*(model(*inputs) for model in models))
    ids, rows = torch.arange(0, ROWS, 3), torch.rand((ROWS + 2) // 3, 64)
    for model in models:
        shardwright.update_rows(model, "movie", ids, rows)
    assert_equal(*(model(*inputs) for model in models))
    assert_equal(*(model.state_dict() for model in models))
    assert checkpoint.read_bytes() == written

    other = dlrm(rows=ROWS)
    for parameter in other.parameters():
        parameter.mul_(2)
    shardwright.export(other, checkpoint)
    for model in models:
        shardwright.reload(model, checkpoint, dense_layers="load")
    assert_equal(*(model(*inputs) for model in models))

    stats = shardwright.stats(models[1])
    movie = stats.tables["sparse_arch.embedding_bag_collection/movie"]
    assert (movie.mapped_bytes > 0, movie.cache_misses > 0) == (way == "mmap", way != "mmap")
    assert stats.disk_reader in {"disk": ("io_uring", "pread"), "pread": ("pread",), "mmap": (None,)}[way]


@pytest.mark.parametrize("exponent", [0.6, 1.2])
def test_the_plan_expects_the_hit_rate_of_profiled_traffic(exponent, checkpoint):
    generator = torch.Generator().manual_seed(0)
    traffic = shardwright.profile(zipf_batch(exponent, generator) for _ in range(40))
    model, plan = shardwright.shard_quant_model(dlrm("meta", ROWS), checkpoint=checkpoint, profile=traffic, **ON_DISK)
    (user,) = plan.plan["sparse_arch.embedding_bag_collection"]["user"].shards
    assert user.spill == "disk" and 100_000 < user.cache_bytes < 180_000

    for calls in (150, 50):
        warm = shardwright.stats(model)
        for _ in range(calls):
            model.sparse_arch(zipf_batch(exponent, generator))
    rates = [table.hit_rate for table in shardwright.stats(model, warm).tables.values()]
    expected = float(" ".join(str(plan).split()).partition("Expected: ")[2].partition("%")[0]) / 100
    assert sum(rates) / 3 == pytest.approx(expected, abs=0.04)


def test_a_package_spills_and_maps(tmp_path):
    if torch.__version__ < "2.13":
        pytest.skip("packages need PyTorch 2.13")
    model, ids = torch.nn.Sequential(torch.nn.Embedding(ROWS, 16), torch.nn.Tanh()).eval(), torch.tensor([3, 19_999, 3])
    shardwright.package(model, ids, tmp_path / "1")
    expected = shardwright.load(tmp_path / "1")(ids)
    assert_equal(shardwright.load(tmp_path / "1", mmap=True)(ids), expected)
    spilled = shardwright.load(tmp_path / "1", spill="disk", device_memory_size="50KiB")
    assert_equal(spilled(ids), expected)
    assert next(iter(shardwright.stats(spilled).tables.values())).cache_misses == 2


def test_copies_and_pickles(checkpoint):
    inputs = torch.rand(6, 4), batch(keys=KEYS)
    mapped, spilled = shard(checkpoint, mmap=True), shard(checkpoint, **ON_DISK)
    assert_equal(pickle.loads(pickle.dumps(mapped))(*inputs), mapped(*inputs))
    assert_equal(copy.deepcopy(spilled)(*inputs), mapped(*inputs))
    with pytest.raises(TypeError, match="rows on disk cannot be pickled"):
        pickle.dumps(spilled)


def test_refusals(checkpoint):
    with pytest.raises(shardwright.NoPlanError, match="--spill disk"):
        shard(checkpoint, device_memory_size="400KiB")
    for options in (ON_DISK, {"mmap": True}):
        with pytest.raises(shardwright.InvalidInputError, match="the state_dict is not a file; write a checkpoint"):
            shardwright.shard_quant_model(dlrm(rows=ROWS), **options)
    with pytest.raises(shardwright.InvalidInputError, match="read_timeout is 0 ms"):
        shard(checkpoint, read_timeout=timedelta(0), **ON_DISK)

    model = shard(checkpoint, **ON_DISK)
    with checkpoint.open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(shardwright.UnavailableError, match=r"table '\w+' in .* has been truncated"):
        model(torch.rand(6, 4), batch(keys=KEYS))
