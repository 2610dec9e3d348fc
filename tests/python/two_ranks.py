"""What each of two ranks does under torchrun. A scenario that passes leaves a file of its name."""

import copy
import os
import pickle
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

import shardwright
from tests.python.models import KEYS, ROWS, Ranker, assert_close, batch, dlrm, quantized, seeded

RANK = int(os.environ["RANK"])
# Every table is on both ranks.
SPREAD = {
    "plan": {
        module["path"]: {table["name"]: {"sharding_type": "row_wise", "ranks": [0, 1]} for table in module["tables"]}
        for module in shardwright.describe(Ranker("meta"))["modules"]
    }
}


def shard(model, **options):
    return shardwright.shard_quant_model(model, **({"process_group": dist.group.WORLD} | options))[0]


def dlrm_gives_the_logits_of_its_quantized_self():
    model = dlrm()
    oracle = quantized(model)
    sharded, plan = shardwright.shard_quant_model(
        model, process_group=dist.group.WORLD, constraints={"user": {"ranks": [0]}, "movie": {"ranks": [1]}}
    )
    assert plan.world_size == 2
    for step in range(3):
        samples = [6, 0, 3][(step + RANK) % 3]
        dense, features = torch.rand(samples, 4), batch(10 * step + RANK, samples)
        with torch.inference_mode(step == 1):
            assert_close(sharded(dense, features), oracle(dense, features), 1e-7)
    shardwright.stop(sharded)


def every_collection_in_every_cut():
    expected = quantized(Ranker())(batch(RANK))
    for kind, ranks in [("table_wise", [1]), ("column_wise", [1, 0]), ("row_wise", [0, 1]), ("data_parallel", [0, 1])]:
        cut = {"sharding_type": kind, "ranks": ranks}
        plan = {"plan": {path: dict.fromkeys(tables, cut) for path, tables in SPREAD["plan"].items()}}
        sharded = shard(Ranker(), sharding_plan=plan)
        assert_close(sharded(batch(RANK)), expected)
        shardwright.stop(sharded)


def bad_batches_and_uneven_counts_disturb_no_other_rank():
    sharded, oracle = shard(Ranker(), sharding_plan=SPREAD), quantized(Ranker())
    if RANK == 0:
        bad_id = KeyedJaggedTensor(
            KEYS, torch.full((len(KEYS),), ROWS), lengths=torch.ones(len(KEYS), dtype=torch.long)
        )
        for features in (bad_id, "text"):
            with pytest.raises(shardwright.InvalidInputError):
                sharded(features)
    for seed in range(1 + 3 * RANK):
        assert_close(sharded(batch(seed)), oracle(batch(seed)))
    shardwright.stop(sharded)
    with pytest.raises(shardwright.InvalidInputError, match="has stopped"):
        sharded(batch())


def only_the_source_rank_has_weights():
    oracle = quantized(Ranker(), quantization_dtype=torch.quint4x2, fp_weight_dtype=torch.quint4x2)
    sharded = shard(copy.deepcopy(oracle) if RANK == 1 else Ranker("meta"), source_rank=1, sharding_plan=SPREAD)
    assert_close(sharded(batch(RANK)), oracle(batch(RANK)))
    shardwright.stop(sharded)


def a_front_end_may_idle_past_the_timeout():
    sharded = shard(Ranker(), sharding_plan=SPREAD, topology={"serving": "front_end"}, timeout=timedelta(seconds=2))
    if RANK == 0:
        time.sleep(2.5)
        assert_close(sharded(batch()), quantized(Ranker())(batch()))
    shardwright.stop(sharded)


def fresh_weights_come_from_both_ranks_or_from_the_front_end():
    for serving in ("per_rank", "front_end"):
        sharded, newer = shard(Ranker(), sharding_plan=SPREAD, topology={"serving": serving}), seeded(Ranker(), 1)
        if serving == "per_rank" or RANK == 0:
            shardwright.reload(sharded, newer)
            with pytest.raises(shardwright.InvalidInputError, match="id 50 cannot be updated"):
                shardwright.update_rows(sharded, "user", [ROWS], torch.ones(1, 32))
            user = newer.ebc.embedding_bags["user"].weight.neg_()
            shardwright.update_rows(sharded, "user", torch.arange(ROWS), user)
            assert_close(sharded(batch(RANK)), quantized(newer)(batch(RANK)))
        shardwright.stop(sharded)
        assert shardwright.stats(sharded).version == 2


def dense_layers_load_at_the_start_and_are_not_changed_on_one_rank_alone():
    newer = seeded(dlrm(), 1)
    shardwright.export(newer, file := f"newer{RANK}")
    sharded = shard(dlrm(), checkpoint=file, dense_layers="load")
    with pytest.raises(shardwright.InvalidInputError, match="keep its old values on the other ranks"):
        shardwright.reload(sharded, dlrm(), dense_layers="load")
    shardwright.reload(sharded, file, dense_layers="load")  # They are the same.
    dense = torch.rand(6, 4)
    torch.testing.assert_close(sharded(dense, batch(RANK)), shardwright.shard_quant_model(newer)[0](dense, batch(RANK)))
    shardwright.stop(sharded)
    with pytest.raises(shardwright.InvalidInputError, match="without source_rank"):
        shard(dlrm(), checkpoint=file, dense_layers="load", source_rank=0)


def a_failure_on_one_rank_raises_on_both():
    with pytest.raises(shardwright.InvalidInputError, match=("rank 1: " if RANK == 0 else "") + ".*meta device"):
        shard(Ranker("meta" if RANK == 1 else "cpu"))
    with pytest.raises(shardwright.InvalidInputError, match="world_size is 3, but the process group's size is 2"):
        shard(Ranker(), world_size=3)
    model = Ranker()
    model.ebc.embedding_bags["user"].weight[0] += RANK
    with pytest.raises(shardwright.InvalidInputError, match="weights"):
        shard(model)


def whole_tables_are_refused():
    sharded = shard(Ranker(), sharding_plan=SPREAD)
    with pytest.raises(shardwright.InvalidInputError, match="spread over 2 processes"):
        sharded.state_dict()
    with pytest.raises(shardwright.InvalidInputError, match="spread over processes"):
        sharded.load_state_dict(Ranker().state_dict())
    with pytest.raises(shardwright.InvalidInputError, match="cannot be pickled"):
        pickle.dumps(sharded)
    shardwright.stop(sharded)


def a_silent_rank_is_named():
    group = dist.new_group()  # The failure breaks it.
    sharded = shard(Ranker(), process_group=group, sharding_plan=SPREAD, timeout=timedelta(seconds=2))
    if RANK == 0:
        with pytest.raises(shardwright.UnavailableError, match="rank 1 did not answer"):
            sharded(batch())
    dist.barrier()  # Rank 1 keeps its model until then. One that drops it has left.


def convert_reads_what_torchrec_trained_on_two_ranks():
    model = dlrm("meta")
    cuts = {"user": row_wise(), "movie": column_wise([1, 0]), "history": table_wise(1)}
    sharder = EmbeddingBagCollectionSharder()
    ebc = construct_module_sharding_plan(model.sparse_arch.embedding_bag_collection, cuts, sharder, 2, 2, "cpu")
    plan = ShardingPlan({"sparse_arch.embedding_bag_collection": ebc})
    training = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=[sharder])
    state = training.state_dict()
    for name, whole in dlrm().state_dict().items():
        if not hasattr(state[name], "local_shards"):
            state[name].copy_(whole)
            continue
        for shard in state[name].local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(whole[row : row + rows, column : column + columns])
    dcp.save({"model": state}, checkpoint_id="trained")
    shardwright.convert("trained", dlrm("meta"), f"converted{RANK}")
    shardwright.export(dlrm(), f"exported{RANK}")
    assert Path(f"converted{RANK}").read_bytes() == Path(f"exported{RANK}").read_bytes()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for scenario in sys.argv[1:]:
        with torch.no_grad():
            globals()[scenario]()
        dist.barrier()
        Path(f"{scenario}.{RANK}").touch()
    dist.destroy_process_group()
