"""Raw ids give TorchRec's rows: in Python, after a reload, and from the command."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchrec import JaggedTensor
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.mc_modules import ManagedCollisionModule
from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingBagCollection

import shardwright
from tests.python.managed_models import LARGEST, ROWS, WIDE_IDS, embeddings, hashed_map, managed, raw_batch, sorted_map
from tests.python.models import assert_close, assert_equal, exact

SMALL_IDS = list(range(0, 102, 2))
MAPS = "_managed_collision_collection._managed_collision_modules.item"
CASES = {
    "sorted": (sorted_map, {}, WIDE_IDS),
    "hashed": (hashed_map, {}, WIDE_IDS),
    "one bucket and a short probe": (hashed_map, {"total_num_buckets": 1, "max_probe": 9}, WIDE_IDS),
    "ranges of ids": (hashed_map, {"input_hash_size": 100}, SMALL_IDS),
    "divided ranges": (
        hashed_map,
        {"input_hash_size": 100, "inference_dispatch_div_train_world_size": True},
        SMALL_IDS,
    ),
    "divided and uneven": (
        hashed_map,
        {"output_segments": [0, 5, 20, ROWS], "inference_dispatch_div_train_world_size": True},
        WIDE_IDS,
    ),
    "reserved rows": (hashed_map, {"opt_in_prob": 30, "percent_reserved_slots": 30}, WIDE_IDS),
}


def plan(kind, ranks):
    return {"plan": {"_embedding_module": {"item": {"sharding_type": kind, "ranks": ranks}}}}


def runs_in_python(model):
    return any(isinstance(module, ManagedCollisionModule) for module in model.modules())


@pytest.mark.parametrize("pooling", ["MEAN", "NONE"])
@pytest.mark.parametrize("case", CASES)
def test_hits_and_misses_get_torchrecs_rows(case, pooling, run, command, tmp_path):
    make, settings, ids = CASES[case]
    model, features = managed(make(ids[::2], **settings), pooling), raw_batch(ids)
    expected = embeddings(model, features)
    for kind, ranks in [("table_wise", [1]), ("row_wise", [1, 0]), ("column_wise", [0, 1]), ("data_parallel", [0, 1])]:
        sharded = exact(copy.deepcopy(model), sharding_plan=plan(kind, ranks))
        assert not runs_in_python(sharded)
        assert_equal(embeddings(sharded, features), expected)
    assert_equal(embeddings(pickle.loads(pickle.dumps(sharded)), features), expected)

    other = managed(make(ids[1::2], **settings), pooling, 1)
    restored = {key: value for key, value in sharded.state_dict().items() if key.startswith(MAPS)}
    other.load_state_dict(restored | model._embedding_module.state_dict(prefix="_embedding_module."), strict=False)
    assert_equal(embeddings(other, features), expected)  # TorchRec takes the maps back.

    shardwright.export(sharded if pooling == "NONE" else model, tmp_path / "model", quantization_dtype="FP32")
    shardwright.save_batch(features, tmp_path / "batch")
    run(command, "run", "model", "--world-size", 3, "--input", "batch", "-o", "output", cwd=tmp_path)
    assert_equal({key: load_file(tmp_path / "output")[f"_embedding_module/{key}"] for key in expected}, expected)


def test_dropped_misses_add_nothing_and_are_counted():
    model, features = managed(hashed_map(WIDE_IDS[1::2], disable_fallback=True), "SUM"), raw_batch(WIDE_IDS, 1)
    expected = embeddings(model, features)
    assert_equal(embeddings(exact(model), features), expected)
    misses = sum(int((rows == 0).all(1).sum()) for rows in expected.values())
    assert shardwright.stats(model).tables["_embedding_module/item"].missed_ids == misses > 0


def test_an_id_outside_a_hashed_maps_range_is_refused():
    with pytest.raises(shardwright.InvalidInputError, match="id 102 is outside .* whose ids are 0 to 101"):
        exact(managed(hashed_map(SMALL_IDS, input_hash_size=100)))(raw_batch([101, 102]))


@pytest.mark.parametrize("stays", [False, True], ids=["in C++", "in Python"])
@pytest.mark.parametrize("how", ["checkpoint=", "reload of a file", "reload of a model", "load_state_dict"])
@pytest.mark.parametrize("make", [sorted_map, hashed_map])
def test_a_map_changes_with_its_table(make, how, stays, tmp_path):
    model, new = (managed(make(WIDE_IDS[seed::2]), seed=seed, return_remapped_features=stays) for seed in range(2))
    shardwright.export(new, file := tmp_path / "new", quantization_dtype="FP32")
    if how == "checkpoint=":
        exact(model, checkpoint=file, dense_layers="keep")
    elif how == "load_state_dict":
        exact(model).load_state_dict(new.state_dict())
    else:
        shardwright.reload(exact(model), file if "file" in how else new, dense_layers="keep")
    assert runs_in_python(model) == stays
    assert_equal(embeddings(model, raw_batch(WIDE_IDS)), embeddings(new, raw_batch(WIDE_IDS)))


def test_a_reload_with_other_settings_or_without_the_map_is_refused(tmp_path):
    model, new = exact(managed(hashed_map(WIDE_IDS))), managed(hashed_map(WIDE_IDS, max_probe=2))
    shardwright.export(new, tmp_path / "new", quantization_dtype="FP32")
    save_file(new._embedding_module.state_dict(prefix="_embedding_module."), tmp_path / "tables")
    for source, message in [
        (new, "max_probe"),
        (tmp_path / "new", "max_probe"),
        (tmp_path / "tables", "_hash_zch_identities"),
    ]:
        with pytest.raises(shardwright.InvalidInputError, match=message):
            shardwright.reload(model, source)


def test_an_update_takes_raw_ids_and_leaves_the_row_of_misses_alone():
    model = exact(managed(sorted_map([10**15, -7])))
    before = embeddings(model, raw_batch([5], 1))["item"]
    assert shardwright.update_rows(model, "item", [-7, 5], torch.ones(2, 8)).pruned_ids == 1
    assert_equal(embeddings(model, raw_batch([-7, 5], 1))["item"], torch.cat([torch.ones(1, 8), before]))
    with pytest.raises(shardwright.InvalidInputError, match="call the module around it"):
        model._embedding_module(raw_batch([1]))


def test_a_map_with_a_python_function_stays_and_is_not_exported(tmp_path):
    model, features = (
        managed(sorted_map(WIDE_IDS, input_hash_size=31, input_hash_func=torch.remainder)),
        raw_batch(WIDE_IDS),
    )
    expected = embeddings(model, features)
    assert_equal(embeddings(exact(model), features), expected)
    with pytest.raises(shardwright.InvalidInputError, match="managed collision .* has an input_hash_func"):
        shardwright.export(model, tmp_path / "model")


def test_torchrecs_quantized_class(run, command, tmp_path):
    model, features = torch.nn.Sequential(managed(sorted_map(WIDE_IDS[::2]))), raw_batch(WIDE_IDS)
    mapping = {type(model[0]): QuantManagedCollisionEmbeddingBagCollection}
    quantize_embeddings(
        model, torch.qint8, True, additional_qconfig_spec_keys=list(mapping), additional_mapping=mapping
    )
    expected, rows = embeddings(model, features), model(features)[1].values()
    for _ in range(2):
        model, _ = shardwright.shard_quant_model(model, 2)
        assert_close(embeddings(model, features), expected)
        assert_equal(model(features)[1].values(), rows)
    shardwright.export(model, tmp_path / "model")
    shardwright.save_batch(features, tmp_path / "batch")
    run(command, "run", "model", "--input", "batch", "-o", "output", cwd=tmp_path)
    assert_close(load_file(tmp_path / "output")["0/item"], expected["item"])


def test_after_row_wise_training_a_miss_gets_the_last_row_of_its_own_shard(run, command, tmp_path):
    whole, ids = sorted_map([0]), torch.tensor(WIDE_IDS)
    block = torch.tensor([-(-LARGEST // 3)])
    lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
        torch.ones_like(ids), ids, False, False, block, 3, keep_orig_idx=True
    )
    shards, rows = [], torch.empty_like(ids)
    for rank, is_own in enumerate(lengths.view(3, -1).bool()):
        shard = whole.rebuild_with_output_id_range((12 * rank, 12 * rank + 12), [0, 12, 24, 36])
        for training, own in ((True, ids[is_own][::3]), (False, ids[is_own])):
            mapped = shard.train(training)({"t": JaggedTensor(own, lengths=torch.tensor([len(own)]))})
        rows[is_own] = mapped["t"].values()
        shards.append(shard.state_dict())
    model = managed(whole)
    joined = {f"{MAPS}.{k}": torch.cat([s[k] for s in shards]) if "_mch_" in k else shards[0][k] for k in shards[0]}
    save_file(model.state_dict() | joined, tmp_path / "trained")

    shardwright.convert(tmp_path / "trained", model, tmp_path / "model", quantization_dtype="FP32")
    shardwright.save_batch(raw_batch(WIDE_IDS, 1), tmp_path / "batch")
    run(command, "run", "model", "--input", "batch", "-o", "output", cwd=tmp_path)
    assert_equal(
        load_file(tmp_path / "output")["_embedding_module/item"],
        model._embedding_module.embedding_bags["item"].weight[rows],
    )

    served = exact(copy.deepcopy(model), checkpoint=tmp_path / "trained")  # A live module has its own rule.
    model.load_state_dict(load_file(tmp_path / "trained"))
    assert_equal(embeddings(served, raw_batch(WIDE_IDS)), embeddings(model, raw_batch(WIDE_IDS)))


def test_the_command_warns_of_a_map_that_the_config_does_not_state(run, command, tmp_path):
    model = managed(sorted_map([7, 9]))
    config = shardwright.describe(model)
    del config["modules"][0]["tables"][0]["id_map"]
    save_file(model.state_dict(), tmp_path / "float")
    shardwright.convert(tmp_path / "float", config, tmp_path / "old")  # As the first release wrote it.
    shardwright.export(model, tmp_path / "new")
    shardwright.save_batch(raw_batch([7, 9]), tmp_path / "batch")
    (tmp_path / "config.json").write_text(json.dumps(config))

    def printed(*arguments):
        return run(command, "run", *arguments, "--input", "batch", cwd=tmp_path)

    assert "has a sorted managed-collision map in '_managed_collision_collection." in printed("old")
    as_rows = printed("old", "--ids-are-rows")
    assert "warning" not in as_rows
    assert printed("new", "--ids-are-rows") == as_rows != printed("new") == printed("config.json", "--weights", "new")
    assert_close(
        embeddings(
            shardwright.shard_quant_model(copy.deepcopy(model), checkpoint=tmp_path / "old")[0], raw_batch([7, 9])
        ),
        embeddings(model, raw_batch([7, 9])),
        0.01,
    )


def test_a_virtual_table_converts_as_keys_and_other_maps_are_refused(run, command, tmp_path):
    table = {"name": "t", "num_embeddings": 3, "embedding_dim": 1, "data_type": "FP32", "id_map": {"kind": "keys"}}
    state = {
        "ebc.embedding_bags.t.weight": torch.tensor([[1.0], [2], [3]]),
        "ebc.embedding_bags.t.weight_id": torch.tensor([[2**49], [5], [-1]]),
    }
    torch.save(state, tmp_path / "virtual")
    shardwright.convert(tmp_path / "virtual", {"tables": [table]}, tmp_path / "model")
    (tmp_path / "batch").write_text(json.dumps({"t": [[-1], [2**49], [6]]}))
    run(command, "run", "model", "--input", "batch", "-o", "output", cwd=tmp_path)
    assert load_file(tmp_path / "output")["ebc/t"].tolist() == [[3], [1], [0]]

    torch.save(state | {"_itep_module.t_itp_address_lookup": torch.zeros(9, dtype=torch.long)}, tmp_path / "itep")
    (tmp_path / "dump/model.ebc").mkdir(parents=True)
    (tmp_path / "dump/model.ebc/t_emb_keys.rank_0.world_size_1").touch()
    for source, name in (("itep", "an ITEP map"), ("dump", "a DynamicEmb dump")):
        with pytest.raises(shardwright.InvalidInputError, match=name):
            shardwright.convert(tmp_path / source, {"tables": [table]}, tmp_path / "model")


def test_a_managed_model_compiles_as_one_graph():
    model, features = exact(managed(hashed_map(WIDE_IDS[::2]))), raw_batch(WIDE_IDS)
    compiled = torch.compile(lambda batch: model(batch)[0].values(), fullgraph=True, backend="eager")
    assert_equal(compiled(features), model(features)[0].values())


def test_a_file_without_a_map_that_stays_in_python_is_warned_of(tmp_path):
    model = managed(sorted_map([7]), return_remapped_features=True)
    save_file(model._embedding_module.state_dict(prefix="_embedding_module."), tmp_path / "tables")
    with pytest.warns(UserWarning, match="so that id map stays as it is"):
        shardwright.reload(exact(model), tmp_path / "tables")
