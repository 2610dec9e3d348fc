"""describe, profile, plan and the Plan."""

import html
import json
import pickle
import re
from types import SimpleNamespace

import numpy
import pytest
import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner import ParameterConstraints

import shardwright
from tests.python.models import Ranker, dlrm

CONFIG = {
    "tables": [
        {"name": "user", "num_embeddings": 1_000_000, "embedding_dim": 64},
        {"name": "movie", "num_embeddings": 1000, "embedding_dim": 64, "feature_names": ["movie", "history"]},
    ]
}


def table(config, name):
    (found,) = (table for module in config["modules"] for table in module["tables"] if table["name"] == name)
    return found


def test_a_config_a_file_and_the_command_give_one_plan(tmp_path, run, command):
    (tmp_path / "model.json").write_text(json.dumps(CONFIG))
    flags = ["--world-size", 4, "--memory", "32MiB", "--device", "cuda"]
    run(command, "plan", tmp_path / "model.json", *flags, "-o", tmp_path / "command.json")
    for model in (CONFIG, tmp_path / "model.json"):
        plan = shardwright.plan(model, world_size=numpy.int64(4), device_memory_size="32MiB", compute_device="cuda")
        plan.save(tmp_path / "python.json")
        assert (tmp_path / "python.json").read_bytes() == (tmp_path / "command.json").read_bytes()
    assert str(plan).startswith(run(command, "explain", tmp_path / "model.json", *flags))
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_meta_model_of_terabytes():
    plan = shardwright.plan(dlrm("meta", rows=10**10), world_size=32, device_memory_size="80GiB")
    assert sum(rank["bytes"] for rank in plan.estimate["ranks"]) >= 3 * 10**10 * 68
    assert max(rank["bytes"] for rank in plan.estimate["ranks"]) <= 80 * 2**30


def test_describing_a_model():
    config = shardwright.describe(Ranker("meta"), per_table_weight_dtype={"ec/viewed": torch.quint4x2})
    assert [(module["path"], module["kind"]) for module in config["modules"]] == [
        ("ebc", "EmbeddingBagCollection"),
        ("weighted", "EmbeddingBagCollection"),
        ("text.positions", "FeatureProcessedEmbeddingBagCollection"),
        ("ec", "EmbeddingCollection"),
    ]
    assert table(config, "movie")["pooling"] == "MEAN"
    assert table(config, "words")["max_feature_lengths"] == [5, 0]
    assert table(config, "viewed")["data_type"] == "INT4"
    assert shardwright.describe(config) == config


def test_options_override_the_topology_which_overrides_the_config(root):
    config = CONFIG | {"topology": {"world_size": 2, "reserve_bytes": 5, "memory": 7}}
    topology = shardwright.describe(config, topology=root / "configs/topologies/a100_x8.json", world_size=16)[
        "topology"
    ]
    assert (topology["world_size"], topology["compute_device"], topology["reserve_bytes"]) == (16, "cuda", 5)
    assert config["topology"]["world_size"] == 2
    on_gpus = CONFIG | {"topology": {"compute_device": "cuda"}}
    assert (
        "compute_device"
        not in shardwright.describe(on_gpus, topology=root / "configs/topologies/cpu_host.json")["topology"]
    )


def test_constraints_of_both_kinds():
    own = {"tables": [CONFIG["tables"][0] | {"constraints": {"ranks": [0], "min_partition": 8}}, CONFIG["tables"][1]]}
    movie = ParameterConstraints(["row_wise"], pooling_factors=[1, 30], num_poolings=[2], batch_sizes=[512, 1])
    config = shardwright.describe(own, constraints={"movie": movie, "u*": {"ranks": range(1, 3)}})
    assert table(config, "user")["constraints"] == {"ranks": [1, 2], "min_partition": 8}
    assert table(config, "movie")["constraints"] == {"sharding_types": ["row_wise"]}
    assert (table(config, "movie")["pooling_factors"], table(config, "movie")["batch_sizes"]) == ([2, 60], [512, 1])
    again = shardwright.describe(config, constraints={"movie": ParameterConstraints(min_partition=16)})
    assert table(again, "movie")["pooling_factors"] == [2, 60]


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"usr": ParameterConstraints()}, "no table 'usr'; the nearest name is 'user'"),
        ({"user": {"rank": [0]}}, "ranks"),
        ({"user": ParameterConstraints(compute_kernels=["quant_uvm"])}, "only the compute kernels quant_uvm"),
        ({"user": ParameterConstraints(device_group="cpu")}, "sets device_group"),
        ({"movie": ParameterConstraints(pooling_factors=[1, 2, 3])}, "3 pooling_factors, but the table has 2"),
        ({"user": "row_wise"}, "must be a ParameterConstraints or a dict"),
    ],
)
def test_bad_constraints(constraints, message):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.plan(CONFIG, constraints=constraints)


def test_errors_carry_the_librarys_message(tmp_path, run, command):
    (tmp_path / "model.json").write_text(json.dumps(CONFIG))
    with pytest.raises(shardwright.NoPlanError) as raised:
        shardwright.plan(CONFIG, device_memory_size="1MiB")
    assert f"error: {raised.value}\n" == run(command, "plan", tmp_path / "model.json", "--memory", "1MiB", code=3)
    with pytest.raises(ValueError, match=r"tables\[0\].*embedding_dim"):
        shardwright.plan({"tables": [{"name": "a", "num_embeddings": 1, "embeding_dim": 1}]})
    with pytest.raises(shardwright.InvalidInputError, match="No such file"):
        shardwright.plan(tmp_path / "not-utf8-\udcff.json")
    with pytest.raises(shardwright.UnavailableError, match="No space left"):
        shardwright.plan(CONFIG).save("/dev/full")


def test_pinning_and_checking_a_plan_written_by_hand():
    user = {"user": {"sharding_type": "column_wise", "ranks": [2, 0]}}
    plan = shardwright.plan(CONFIG, world_size=3, pinned={"plan": {"ebc": user}})
    assert plan.get_plan_for_module("ebc")["user"] == shardwright.TableSharding(
        "column_wise",
        [2, 0],
        [shardwright.Shard((0, 0), (10**6, 32), "rank:2/cpu"), shardwright.Shard((0, 32), (10**6, 32), "rank:0/cpu")],
    )
    bare = shardwright.Plan.from_dict(plan.to_dict())
    assert shardwright.check_plan(CONFIG, bare).estimate["score_ms"] == plan.estimate["score_ms"]
    with pytest.raises(shardwright.InvalidInputError, match="check_plan"):
        bare.report()
    with pytest.raises(shardwright.InvalidInputError, match="1 violation:\n.*'movie'"):
        shardwright.check_plan(CONFIG, {"plan": {"ebc": user}})


def test_a_notebook_shows_the_report_and_names_stay_text():
    name = '"></iframe><script>alert(1)</script>'
    plan = shardwright.plan({"tables": [{"name": name, "num_embeddings": 9, "embedding_dim": 4}]})
    frame = re.fullmatch(
        r'<iframe [^<>]*sandbox="allow-scripts"[^<>]* srcdoc="([^"<>]*)"></iframe>', plan._repr_html_()
    )
    assert html.unescape(frame[1]) == plan.html()
    assert "alert(1)" in plan.html()
    assert name not in plan.html()


def jagged(bags, **options):
    lengths = [length for key in bags.values() for length in key]
    ids = torch.zeros(sum(lengths), dtype=torch.long)
    return KeyedJaggedTensor(list(bags), ids, lengths=torch.tensor(lengths), **options)


def test_profile_counts_ids_in_batches_of_every_form(tmp_path):
    shardwright.save_batch(jagged({"history": [4, 0, 0], "user": [1, 1, 1], "movie": [1, 1, 1]}), tmp_path / "batch")
    batches = [
        jagged({"user": [1, 1], "movie": [0, 1], "history": [10, 20]}),
        SimpleNamespace(sparse_features=jagged({"user": [1], "movie": [0], "history": [8]})),
        tmp_path / "batch",
    ]
    traffic = shardwright.profile(iter(batches))
    assert traffic.pooling_factors == {"user": 1, "movie": 4 / 6, "history": 7}
    config = shardwright.describe(CONFIG, profile=traffic)
    assert (config["batch_size"], table(config, "movie")["pooling_factors"]) == (2, [4 / 6, 7])
    assert "batch_sizes" not in table(config, "movie")


def test_profile_finds_per_request_features():
    indices = (["movie", "history"], torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]]))
    request = jagged({"movie": [1] * 4, "history": [30]}, stride_per_key_per_rank=[[4], [1]], inverse_indices=indices)
    with pytest.warns(UserWarning, match="no profiled batch had 'user'"):
        config = shardwright.describe(CONFIG, profile=shardwright.profile(request), batch_size=400)
    assert (table(config, "movie")["pooling_factors"], table(config, "movie")["batch_sizes"]) == ([1, 30], [400, 100])


@pytest.mark.parametrize(("batches", "message"), [([], "nothing to profile"), ([3], "a batch is a int")])
def test_profile_refusals(batches, message):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.profile(batches)


def test_a_plans_topology_is_the_default_for_checking_it_and_for_planning_from_it(tmp_path):
    hosts = {"world_size": 4, "local_world_size": 2, "compute_device": "cuda", "serving": "per_rank"}
    made = shardwright.plan(CONFIG, topology=hosts, batch_size=64)
    made.save(tmp_path / "plan.json")
    assert shardwright.check_plan(CONFIG, tmp_path / "plan.json").estimate["score_ms"] == made.estimate["score_ms"]
    on_cpus = shardwright.check_plan(CONFIG | {"topology": {"compute_device": "cpu"}}, made)
    assert on_cpus.estimate == shardwright.check_plan(CONFIG, made, compute_device="cpu").estimate
    assert "cpu ranks" in str(on_cpus) and "per_rank" in str(on_cpus)
    again = shardwright.plan(CONFIG, previous=tmp_path / "plan.json")
    assert again.moved_bytes == 0 and again.plan == made.plan and made.moved_bytes is None
    assert "Moved" in str(shardwright.plan(CONFIG, previous=made, world_size=5))


def test_loading_takes_no_device_or_memory_from_a_plan():
    model = dlrm()
    made = shardwright.plan(model, world_size=2, compute_device="cuda", device_memory_size="1GiB").to_dict()
    made["topology"]["memory"] = 1
    with pytest.raises(shardwright.InvalidInputError, match="too few"):
        shardwright.check_plan(model, made)
    _, applied = shardwright.shard_quant_model(model, sharding_plan=made)
    assert "cpu ranks" in str(applied)


def test_capacity():
    found = shardwright.capacity(CONFIG, qps=20_000, p99_ms=10, memory="16GiB", cores=4, dense_ms=1, batch_size=32)
    assert found.machines == found.replicas > 6 and found.p99_ms <= 10 and found.max_qps >= 20_000
    assert found.plan.to_dict()["fleet"]["replicas"] == found.replicas
    assert f"{found.machines} machines" in str(found) and found.html().count("<svg") == 3
    with pytest.raises(shardwright.NoPlanError, match="the dense layers limit it"):
        shardwright.capacity(CONFIG, qps=1, p99_ms=10, memory="16GiB", dense_ms=20)
