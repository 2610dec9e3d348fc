"""Real TorchRec executes our plans and loads our checkpoints, and we run its plans."""

import pytest
import torch
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection
from torchrec.distributed.planner import ParameterConstraints
from torchrec.inference import modules as torchrec_inference

import shardwright
from tests.python.models import Holder, Ranker, assert_close, assert_equal, bags, batch, quantized, seeded


def pooled(seed=0):
    return seeded(Holder(ebc=EmbeddingBagCollection([bags("user", 96), bags("movie", 64, ["movie", "history"])])), seed)


def constrained(sharding_type):
    return {name: ParameterConstraints([sharding_type], min_partition=16) for name in ("user", "movie")}


def run_in_torchrec(plan, tmp_path):
    """TorchRec's model starts with other weights, so its answers can only come from our checkpoint."""
    shardwright.export(pooled(), tmp_path / "model", split=True)
    model, _ = torchrec_inference.shard_quant_model(
        quantized(pooled(seed=1), split=True), 3, "cpu", "cpu", sharding_plan=plan.to_torchrec()
    )
    assert "Sharded" in type(model.ebc).__name__
    assert not model.load_state_dict(load_file(tmp_path / "model"), strict=False).unexpected_keys
    return model.ebc(batch()).to_dict()


@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise", "row_wise"])
def test_torchrec_executes_our_plan_on_our_checkpoint(sharding_type, tmp_path):
    memory = None if sharding_type == "table_wise" else 50 * 96  # Less than the first table takes.
    plan = shardwright.plan(
        pooled(),
        world_size=3,
        device_memory_size=memory,
        constraints=constrained(sharding_type),
        torchrec_compatible=True,
    )
    assert {table.sharding_type for table in plan.plan["ebc"].values()} == {sharding_type}
    assert (len(set(plan.plan["ebc"]["user"].ranks)) > 1) == (sharding_type != "table_wise")
    assert_close(run_in_torchrec(plan, tmp_path), quantized(pooled()).ebc(batch()).to_dict())
    assert shardwright.Plan.from_torchrec(plan.to_torchrec()).plan == plan.plan


def test_column_shards_that_are_listed_out_of_order(tmp_path):
    shards = [
        {"shard_offsets": [0, first], "shard_sizes": [50, width]} for first, width in [(64, 32), (0, 16), (16, 48)]
    ]
    tables = {
        "user": {"sharding_type": "column_wise", "ranks": [1, 2, 0], "shards": shards},
        "movie": {"sharding_type": "table_wise", "ranks": [0]},
    }
    plan = shardwright.check_plan(pooled(), {"plan": {"ebc": tables}})
    assert_close(run_in_torchrec(plan, tmp_path), quantized(pooled()).ebc(batch()).to_dict())


def test_torchrec_loads_an_unsplit_checkpoint_of_every_collection(tmp_path):
    shardwright.export(Ranker(), tmp_path / "model")
    model = quantized(seeded(Ranker(), seed=1))
    missing, unexpected = model.load_state_dict(load_file(tmp_path / "model"), strict=False)
    assert [name for name in missing + unexpected if ".tbes." not in name] == []
    assert_equal(model(batch()), quantized(Ranker())(batch()))


def test_a_plan_that_torchrec_would_get_wrong_is_refused():
    plan = shardwright.plan(Ranker(), world_size=2, constraints={"movie": {"sharding_types": ["row_wise"]}})
    with pytest.raises(shardwright.InvalidInputError, match="'movie'.*TorchRec gets MEAN wrong"):
        plan.to_torchrec()


@pytest.mark.parametrize(
    ("sharding_type", "split"), [("table_wise", False), ("row_wise", False), ("column_wise", True)]
)
def test_we_run_torchrecs_plan(sharding_type, split):
    _, theirs = torchrec_inference.shard_quant_model(
        quantized(pooled(), split), 3, "cpu", "cpu", constraints=constrained(sharding_type)
    )
    model, ours = shardwright.shard_quant_model(pooled(), 3, sharding_plan=theirs)
    for name, table in theirs.plan["ebc"].items():
        assert (ours.plan["ebc"][name].sharding_type, ours.plan["ebc"][name].ranks) == (sharding_type, table.ranks)
    assert_close(model.ebc(batch()).to_dict(), quantized(pooled()).ebc(batch()).to_dict())


def test_plans_for_gpus_name_their_devices():
    plan = shardwright.plan(
        pooled(), world_size=3, compute_device="cuda", constraints=constrained("row_wise"), torchrec_compatible=True
    )
    shards = plan.to_torchrec().plan["ebc"]["user"].sharding_spec.shards
    assert [shard.placement.device() for shard in shards] == [torch.device("cuda", rank) for rank in range(3)]
