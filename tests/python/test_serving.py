"""Updates, reloads and stats in one process."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwright
from tests.python.models import ROWS, Ranker, assert_close, assert_equal, batch, quantized, seeded


def plan(kind, ranks):
    cut = {"sharding_type": kind, "ranks": ranks}
    modules = shardwright.describe(Ranker("meta"))["modules"]
    return {"plan": {module["path"]: {table["name"]: cut for table in module["tables"]} for module in modules}}


def shard(model, **options):
    return shardwright.shard_quant_model(model, sharding_plan=plan("column_wise", [1, 0]), **options)[0]


def test_updates_give_what_torchrec_makes_of_the_new_rows():
    model = Ranker()
    sharded = shard(Ranker())
    twin = copy.deepcopy(sharded)
    ids = torch.arange(0, ROWS, 2, dtype=torch.int32)
    rows = torch.rand(64, len(ids), generator=torch.Generator().manual_seed(0)).T
    assert shardwright.update_rows(sharded, "movie", ids, rows).version == 1
    model.ebc.embedding_bags["movie"].weight[ids] = rows
    shardwright.update_rows(sharded.ec, "ec/viewed", ids.tolist(), rows[:, :32].double().numpy())
    model.ec.embeddings["viewed"].weight[ids] = rows[:, :32]
    assert shardwright.update_rows(sharded, "user", [], torch.empty(0, 32)).pause_ms > 0
    assert_close(twin(batch()), quantized(model)(batch()))
    assert_equal(sharded.state_dict(), shard(model).state_dict())


def test_a_reload_takes_a_file_or_a_model_and_a_plan(tmp_path):
    sharded, newer = shard(Ranker()), seeded(Ranker(), 1)
    shardwright.export(newer, tmp_path / "newer")
    shardwright.reload(sharded, tmp_path / "newer", plan("row_wise", [0, 1]))
    assert_close(sharded(batch()), quantized(newer)(batch()))
    assert "row_wise on ranks [0, 1]" in repr(sharded.ec)
    for source in (Ranker(), quantized(Ranker()), sharded):
        shardwright.reload(sharded, source)
        assert_close(sharded(batch()), quantized(Ranker())(batch()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: shardwright.update_rows(m, "users", [0], torch.ones(1, 32)), "the nearest is 'user'"),
        (lambda m: shardwright.update_rows(m, "user", [0.5], torch.ones(1, 32)), "int32 or int64 vector"),
        (lambda m: shardwright.update_rows(m, "user", 0, torch.ones(1, 32)), "a vector, even for one id"),
        (lambda m: shardwright.update_rows(m, "user", [0], torch.ones(32)), r"\[1, 32\]"),
        (lambda m: shardwright.update_rows(m, "user", [0], "text"), "rows cannot be made a tensor"),
        (lambda m: shardwright.update_rows(m, "user", [0], torch.ones(1, 32, device="meta")), "on meta"),
        (lambda m: shardwright.update_rows(m.dense, "user", [0], torch.ones(1, 32)), "no sharded collection"),
        (lambda m: shardwright.reload(m, "absent"), "absent"),
        (lambda m: shardwright.reload(m, Ranker().state_dict()), "must be a path or a model"),
        (lambda m: shardwright.reload(m, Ranker("meta")), "meta device"),
        (lambda m: shardwright.reload(m, shard(Ranker(), quantization_dtype="INT4")), "the new one is INT4"),
        (lambda m: shardwright.reload(m, Ranker(), plan("table_wise", [2])), "rank 2"),
    ],
)
def test_a_refused_change_changes_nothing(change, message):
    sharded = shard(Ranker())
    before = sharded(batch())
    with pytest.raises(shardwright.InvalidInputError, match=message):
        change(sharded)
    assert_equal(sharded(batch()), before)


def test_collections_that_were_sharded_apart_are_not_changed_by_halves():
    sharded = shard(Ranker())
    sharded.ec = shardwright.quantize_inference_model(Ranker().ec)
    with pytest.raises(shardwright.InvalidInputError, match="'ebc' and '' were not sharded together"):
        shardwright.reload(sharded, Ranker())


def test_threads_see_one_version_in_each_call():
    models = [Ranker(), seeded(Ranker(), 1)]
    answers = [shard(copy.deepcopy(model)).ebc(batch()).values() for model in models]
    sharded, features = shard(Ranker()), batch()
    with ThreadPoolExecutor(2) as pool:
        reloads = pool.submit(lambda: [shardwright.reload(sharded, models[i % 2]) for i in range(20)])
        while not reloads.done():
            values = sharded.ebc(features).values()
            assert any(values.equal(answer) for answer in answers)
    assert reloads.result()[-1].version == 20


def test_stats():
    sharded, features = shard(Ranker(), bad_ids="skip"), batch()
    sharded(features)
    early = shardwright.stats(sharded)
    features["user"].values()[0] = ROWS
    sharded.ebc(features)
    shardwright.reload(sharded, Ranker())
    assert (early.requests, early.version) == (4, 0)
    recent = shardwright.stats(sharded, since=early)
    assert (recent.requests, recent.reloads, recent.version) == (1, 1, 1)
    # Two column shards, each of 50 rows of 4 + 16 bytes, rounded up to a cache line.
    assert recent.tables["ebc/user"] == shardwright.TableStats(1, len(features["user"].values()), 1, 2048)
    assert recent.tables["ec/viewed"].requests == 0
    assert recent.bytes == sum(table.bytes for table in recent.tables.values())
    assert 0 < recent.latency_ms["p50"] == recent.latency_ms["max"]
    assert shardwright.stats(sharded, since=recent).requests == 0
