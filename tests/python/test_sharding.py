"""shard_quant_model, against TorchRec's unsharded quantized modules."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torchrec import DataType, EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.inference import modules as torchrec_inference
from torchrec.modules.feature_processor_ import FeatureProcessorsCollection, PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.quant.embedding_modules import quant_prep_customize_row_alignment

import shardwright
from tests.python.models import (
    LONGEST_BAG,
    ROWS,
    Holder,
    Ranker,
    assert_close,
    assert_equal,
    bags,
    batch,
    dlrm,
    plain_state,
    quantized,
    seeded,
)

SHARDING_TYPES = ["table_wise", "column_wise", "row_wise", "data_parallel"]


def only(sharding_type):
    return {"*": {"sharding_types": [sharding_type], "min_partition": 8}}


def types_in(plan):
    return {table.sharding_type for tables in plan.plan.values() for table in tables.values()}


@pytest.mark.parametrize("quantized_first", [False, True])
def test_dlrm_gives_the_logits_of_its_quantized_self(quantized_first):
    model, dense = dlrm(), torch.rand(6, 4)
    expected = quantized(model)(dense, batch())
    given = quantized(model) if quantized_first else model
    sharded, plan = shardwright.shard_quant_model(given, world_size=4)
    assert sharded is given
    assert plan.world_size == 4
    assert isinstance(sharded.sparse_arch.embedding_bag_collection, shardwright.ShardedEmbeddingBagCollection)
    assert_close(sharded(dense, batch()), expected, 1e-7)
    assert (dlrm()(dense, batch()) - expected).abs().max() > 1e-6  # Float logits would not have passed.


@pytest.mark.parametrize("sharding_type", SHARDING_TYPES)
@pytest.mark.parametrize("form", ["float", "unsplit", "split"])
def test_every_collection_in_every_form_and_cut(form, sharding_type):
    model = Ranker()
    expected = quantized(model)(batch())
    given = model if form == "float" else quantized(model, split=form == "split")
    sharded, plan = shardwright.shard_quant_model(given, 3, constraints=only(sharding_type))
    assert types_in(plan) == {sharding_type}
    assert_close(sharded(batch()), expected)


@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.quint2x4, torch.half, torch.float])
def test_stored_types(dtype):
    model = seeded(Holder(ebc=Ranker().ebc))
    types = {"quantization_dtype": dtype, "per_table_weight_dtype": {"user": torch.int8}}
    oracle = quantized(model, **types)
    expected = oracle.ebc(batch()).to_dict()
    for sharded, _ in (shardwright.shard_quant_model(model, 2, **types), shardwright.shard_quant_model(oracle, 2)):
        assert_close(sharded.ebc(batch()).to_dict(), expected)


@pytest.mark.parametrize("alignment", [4, 128])
def test_rows_that_torchrec_padded_otherwise(alignment):
    model = Holder(ebc=Ranker().ebc)
    types = {"per_table_weight_dtype": {"user": torch.quint4x2, "movie": torch.half}}
    expected = quantized(model, **types).ebc(batch()).to_dict()
    quant_prep_customize_row_alignment(model, [EmbeddingBagCollection], alignment)
    assert_close(shardwright.shard_quant_model(quantized(model, **types))[0].ebc(batch()).to_dict(), expected)


def test_columns_are_in_the_float_order_whatever_was_given():
    model = Ranker()
    oracle = quantized(model)
    assert oracle.ebc(batch()).keys() != model.ebc(batch()).keys()
    output = shardwright.shard_quant_model(oracle, 2)[0].ebc(batch())
    assert output.keys() == model.ebc(batch()).keys()
    assert output.length_per_key() == model.ebc(batch()).length_per_key()


def test_output_type_is_kept_or_replaced():
    model = quantized(dlrm(), output_dtype=torch.half)
    ebc = shardwright.shard_quant_model(model.sparse_arch.embedding_bag_collection)[0]
    assert ebc(batch()).values().dtype == ebc.output_dtype() == torch.half
    exact = shardwright.shard_quant_model(ebc, output_dtype=torch.float)[0](batch()).values()
    rounded = shardwright.shard_quant_model(ebc, output_dtype=torch.bfloat16)[0](batch()).values()
    assert exact.dtype == torch.float
    assert_equal(rounded, exact.bfloat16())


@pytest.mark.parametrize(
    "same_values",
    [lambda w: w.t().contiguous().t(), lambda w: torch.nn.functional.pad(w, (3, 2, 1, 0))[1:, 3:-2]],
    ids=["transposed", "sliced"],
)
def test_half_precision_and_strided_weights(same_values):
    model = seeded(Holder(ebc=EmbeddingBagCollection([bags("user", data_type=DataType.FP16), bags("movie")])))
    expected = quantized(model).ebc(batch()).to_dict()
    weight = model.ebc.embedding_bags["movie"].weight
    weight.data = same_values(weight.data)
    assert_close(shardwright.shard_quant_model(model)[0].ebc(batch()).to_dict(), expected)


@pytest.mark.parametrize("quantized_first", [False, True])
def test_pruned_tables(quantized_first):
    model = seeded(Holder(ebc=EmbeddingBagCollection([bags("user", rows=2 * ROWS)])))
    torchrec_inference.set_pruning_data(model, {"user": ROWS})
    expected = quantized(model).ebc(batch()).values()
    sharded, plan = shardwright.shard_quant_model(quantized(model) if quantized_first else model)
    assert plan.plan["ebc"]["user"].shards[0].shard_sizes == (ROWS, 32)
    assert_close(sharded.ebc(batch()).values(), expected)


def test_position_weights_in_a_dict_of_modules():
    inner = EmbeddingBagCollection([bags("query")], is_weighted=True)
    model = seeded(FeatureProcessedEmbeddingBagCollection(inner, {"query": PositionWeightedModule(LONGEST_BAG)}))
    expected = model(batch()).values()
    assert_close(shardwright.shard_quant_model(model, quantization_dtype="FP32")[0](batch()).values(), expected)


class Halve(FeatureProcessorsCollection):
    def forward(self, features):
        return KeyedJaggedTensor(features.keys(), features.values(), features.weights() / 2, features.lengths())


def test_other_feature_processors_keep_running_in_python():
    inner = EmbeddingBagCollection([bags("query")], is_weighted=True)
    model = seeded(Holder(text=Holder(words=FeatureProcessedEmbeddingBagCollection(inner, Halve()))))
    oracle = quantized(model)
    assert_close(
        shardwright.shard_quant_model(model)[0].text.words(batch()).values(), oracle.text.words(batch()).values()
    )
    with pytest.raises(shardwright.InvalidInputError, match="'text.words' is quantized, with feature processors"):
        shardwright.shard_quant_model(oracle)


def test_managed_collision_remaps_ids_before_the_shards():
    tables, cpu = [bags("user")], torch.device("cpu")
    remapper = MCHManagedCollisionModule(ROWS, cpu, DistanceLFU_EvictionPolicy(), eviction_interval=1)
    collisions = ManagedCollisionCollection({"user": remapper}, tables)
    model = ManagedCollisionEmbeddingBagCollection(seeded(EmbeddingBagCollection(tables)), collisions)
    features = KeyedJaggedTensor(["user"], torch.tensor([10**9, 7, 10**12]), lengths=torch.tensor([1, 2]))
    model.train()(features)
    expected = model.eval()(features)[0].values()
    assert_close(shardwright.shard_quant_model(model, 2, quantization_dtype="FP32")[0](features)[0].values(), expected)


def test_a_collection_registered_twice_is_sharded_once():
    ebc = Ranker().ebc
    sharded, plan = shardwright.shard_quant_model(Holder(a=ebc, b=ebc, tower=Holder(c=ebc)), 2)
    assert list(plan.plan) == ["a"]
    assert sharded.a is sharded.b is sharded.tower.c is not ebc


def test_sharding_again_keeps_the_answer():
    model = shardwright.quantize_inference_model(Ranker(), quantization_dtype=torch.quint4x2)
    expected = model(batch())
    for world_size, sharding_type in [(4, "column_wise"), (2, "table_wise")]:
        model, plan = shardwright.shard_quant_model(model, world_size, constraints=only(sharding_type))
        assert types_in(plan) == {sharding_type}
        assert_equal(model(batch()), expected)


def test_the_old_weights_are_freed():
    model = Ranker()
    weight = weakref.ref(model.ebc.embedding_bags["user"].weight)
    shardwright.shard_quant_model(model)
    gc.collect()
    assert weight() is None


def test_torchrecs_arguments_by_position():
    model = Holder(ebc=EmbeddingBagCollection([bags("user")]))
    constraints = {"user": ParameterConstraints(["column_wise"], ["quant"], min_partition=16)}
    sharders = torchrec_inference.DEFAULT_SHARDERS
    _, plan = shardwright.shard_quant_model(model, 2, "cpu", "meta", sharders, ROWS * 32, constraints, None, None)
    assert [shard.shard_sizes for shard in plan.plan["ebc"]["user"].shards] == [(ROWS, 16), (ROWS, 16)]


@pytest.mark.parametrize("limit", ["device_memory_size", "ddr_cap"])
def test_memory_limits_bind(limit):
    table_bytes = 10_000 * (64 + 4)
    _, plan = shardwright.shard_quant_model(dlrm(rows=10_000), 4, "cpu", **{limit: table_bytes - 1})
    assert all(rank["bytes"] < table_bytes for rank in plan.estimate["ranks"])
    with pytest.raises(shardwright.NoPlanError):
        shardwright.shard_quant_model(dlrm(rows=10_000), 3, "cpu", **{limit: table_bytes - 1})


def test_a_meta_model_takes_its_tables_from_a_checkpoint(tmp_path):
    expected = quantized(Ranker())(batch())
    save_file(Ranker().state_dict(), tmp_path / "float")
    shardwright.export(Ranker(), tmp_path / "int4", quantization_dtype="INT4")
    assert_close(shardwright.shard_quant_model(Ranker("meta"), 2, checkpoint=tmp_path / "float")[0](batch()), expected)
    int4 = shardwright.shard_quant_model(Ranker("meta"), 2, checkpoint=tmp_path / "int4")[0]
    assert_equal(int4(batch()), shardwright.quantize_inference_model(Ranker(), quantization_dtype="INT4")(batch()))
    with pytest.raises(shardwright.InvalidInputError, match="user.weight is on the meta device"):
        shardwright.shard_quant_model(Ranker("meta"))


def test_a_failure_in_the_last_collection_changes_nothing():
    model = Ranker()
    model.ec.embeddings["viewed"].weight[7, 3] = float("nan")
    before = list(model.modules())
    with pytest.raises(shardwright.InvalidInputError, match="table 'viewed' in 'ec': row 7 has nan in column 3"):
        shardwright.shard_quant_model(model)
    assert list(model.modules()) == before


class Doubling(EmbeddingBagCollection):
    def forward(self, features):
        return 2 * super().forward(features).values()


def sharded_by_torchrec():
    return torchrec_inference.shard_quant_model(quantized(dlrm()), 2, "cpu", "cpu")[0]


@pytest.mark.parametrize(
    ("make_model", "options", "message"),
    [
        (Ranker, {"sharders": [QuantEmbeddingBagCollectionSharder({"x": 1})]}, "does not run TorchRec's sharders"),
        (Ranker, {"per_table_weight_dtype": {"moive": torch.half}}, "no table 'moive'; the nearest name is 'movie'"),
        (Ranker, {"quantization_dtype": torch.bfloat16}, "torch.bfloat16, but must be one of INT8"),
        (Ranker, {"world_size": 0}, "world_size"),
        (Ranker, {"compute_device": "tpu"}, "cpu, cuda"),
        (Ranker, {"bad_ids": "ignore"}, "error, skip"),
        (Ranker, {"sharding_plan": {"plan": {}}}, "invalid, with 6 violations"),
        (Ranker, {"checkpoint": "no-such-file"}, "no-such-file"),
        (lambda: quantized(Ranker()), {"quantization_dtype": "INT4"}, "is INT8 already, so it cannot become INT4"),
        (lambda: Holder(ebc=Doubling([bags("user")])), {}, "'ebc' is a Doubling, whose own forward"),
        (lambda: torch.nn.Linear(1, 1), {}, "the Linear has no EmbeddingBagCollection"),
        (dict, {}, "must be a torch.nn.Module"),
        (sharded_by_torchrec, {}, "TorchRec has sharded already"),
    ],
)
def test_refusals(make_model, options, message):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.shard_quant_model(make_model(), **options)


def test_state_dict_is_torchrecs_and_loads_in_any_form():
    model = Ranker()
    sharded, _ = shardwright.shard_quant_model(copy.deepcopy(model), 3, constraints=only("column_wise"))
    assert_equal(dict(sharded.state_dict()), plain_state(quantized(model)))

    for seed, form in enumerate([copy.deepcopy, quantized, lambda model: quantized(model, split=True)], 1):
        seeded(model, seed)
        sharded.load_state_dict(form(model).state_dict())
        assert_close(sharded(batch()), quantized(model)(batch()))

    dense_only = {name: tensor for name, tensor in model.state_dict().items() if name.startswith("dense.")}
    assert "ebc.embedding_bags.user.weight" in sharded.load_state_dict(dense_only, strict=False).missing_keys
    assert_close(sharded(batch()), quantized(model)(batch()))
