"""nn.EmbeddingBag and nn.Embedding, outside any collection."""

import copy
import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim

import shardwright
from tests.python.models import Holder, Ranker, assert_close, assert_equal, exact, seeded

IDS, OFFSETS = torch.tensor([3, 0, 19, 3, 3, 7]), torch.tensor([0, 2, 2, 3, 5])
WEIGHTS, JAGGED_OFFSETS = torch.linspace(-1, 1, 6), torch.tensor([0, 2, 2, 6])


def nested(values):
    return torch.nested.nested_tensor_from_jagged(values, JAGGED_OFFSETS)


@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_every_way_to_call_an_embedding_bag(mode, include_last_offset, padding_idx):
    table = seeded(nn.EmbeddingBag(20, 5, mode=mode, include_last_offset=include_last_offset, padding_idx=padding_idx))
    sharded = exact(copy.deepcopy(table))
    offsets = torch.cat([OFFSETS, torch.tensor([6])]) if include_last_offset else OFFSETS
    calls = [
        (IDS, offsets),
        (IDS.int(), offsets.int()),
        (IDS.view(2, 3),),
        (IDS.view(3, 2).T,),
        (IDS[:0], offsets[:2] * 0),
        (nested(IDS),),
    ]
    if mode == "sum":
        calls += [
            (IDS, offsets, WEIGHTS),
            (IDS.view(3, 2), None, WEIGHTS.view(3, 2)),
            (nested(IDS), None, nested(WEIGHTS)),
        ]
    for arguments in calls:
        assert_close(sharded(*arguments), table(*arguments), 1e-6)
    assert_close(sharded(input=IDS, offsets=offsets), table(IDS, offsets), 1e-6)
    assert (sharded.num_embeddings, sharded.embedding_dim, sharded.mode) == (20, 5, mode)


def test_every_way_to_call_an_embedding():
    table = seeded(nn.Embedding(20, 5, padding_idx=3, dtype=torch.bfloat16))
    sharded = exact(copy.deepcopy(table))
    for ids in (IDS, IDS[0], IDS.view(1, 3, 2).int(), IDS[:0].view(4, 0)):
        assert_equal(sharded(ids), table(ids))
    assert_equal(sharded(nested(IDS)).values(), table(IDS))
    assert_equal(sharded.float()(IDS), table.float()(IDS))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDS,), "a matrix of ids, or a vector with a vector of offsets"),
        ((IDS.float(), OFFSETS), "int32 or int64 tensor, not torch.float32"),
        ((IDS, OFFSETS, WEIGHTS[1:]), "per_sample_weights"),
        ((IDS, OFFSETS + 1), "offsets"),
        ((IDS, OFFSETS * 2), "offsets"),
        ((IDS + 1, OFFSETS), "id 20 is outside"),
    ],
)
@pytest.mark.parametrize("padding_idx", [None, 1])
def test_bad_arguments_are_named(arguments, message, padding_idx):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        exact(nn.EmbeddingBag(20, 5, mode="sum", padding_idx=padding_idx))(*arguments)


class Plain(nn.Module):
    def __init__(self, seed=0, rows=20):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 4, mode=mode) for mode in ("sum", "mean"))
        self.item, self.same_item = nn.Embedding(rows, 4), nn.Embedding(rows, 4)
        self.same_item.weight = self.item.weight
        self.head = nn.Linear(4, 2)
        seeded(self, seed)

    def forward(self, ids, offsets):
        return self.head(sum(bag(ids, offsets) for bag in self.bags) + self.item(offsets) * self.same_item(offsets))


def test_a_model_shards_reloads_exports_and_is_copied(run, command, tmp_path):
    model, plan = shardwright.shard_quant_model(Plain(), 2, quantization_dtype="FP32")
    assert set(plan.plan) == {"bags.0", "bags.1", "item", "same_item"} == set(shardwright.plan(Plain()).plan)
    assert_close(model(IDS, OFFSETS), Plain()(IDS, OFFSETS), 1e-5)
    assert model.state_dict().keys() == Plain().state_dict().keys()

    save_file({k: v.clone() for k, v in Plain(1, rows=30).state_dict().items()}, tmp_path / "grown")
    for source, expected in ((tmp_path / "grown", Plain(1, 30)), (Plain(2, 25), Plain(2, 25))):
        shardwright.reload(model, source, dense_layers="load")
        assert_close(model(IDS + 5, OFFSETS), expected(IDS + 5, OFFSETS), 1e-5)
    assert model.item.num_embeddings == 25

    shardwright.update_rows(model, "item", [2], torch.ones(1, 4))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), exact(copy.deepcopy(model), 3)):
        assert each.same_item(torch.tensor(2)).tolist() == [1] * 4
    shardwright.export(model, tmp_path / "model")
    assert "equal the unsharded reference" in run(command, "verify", tmp_path / "model", "--world-size", 2)
    with torch.device("meta"):
        fresh = Plain(rows=25)
    assert_equal(
        shardwright.shard_quant_model(fresh, checkpoint=tmp_path / "model")[0](IDS, OFFSETS), model(IDS, OFFSETS)
    )
    model.load_state_dict(Plain(3, 25).state_dict())
    assert_close(model(IDS, OFFSETS), Plain(3, 25)(IDS, OFFSETS), 1e-5)
    assert load_file(tmp_path / "model")["bags.0.weight"].dtype == torch.uint8


def test_a_graph_takes_any_number_of_ids_and_bags():
    model = exact(Plain())
    program = torch.export.export(model, (IDS, OFFSETS), dynamic_shapes=({0: Dim("ids")}, {0: Dim("bags")}))
    for graph in (program.module(), torch.compile(model, fullgraph=True, backend="aot_eager")):
        for arguments in ((IDS, OFFSETS), (IDS[:4], OFFSETS[:3])):
            assert_equal(graph(*arguments), model(*arguments))


def test_which_tables_are_taken():
    def taken(model, **options):
        return {module["path"] for module in shardwright.describe(model, **options)["modules"]}

    model = Holder(
        a=nn.Embedding(5, 2), tied=nn.Embedding(5, 2), out=nn.Linear(2, 5), top=nn.EmbeddingBag(5, 2, mode="max")
    )
    model.out.weight = model.tied.weight
    with pytest.warns(UserWarning, match="'tied' is a Embedding outside .*'top' is a EmbeddingBag"):
        assert taken(model) == {"a"}
        assert taken(model, modules=["ti*"]) == {"tied"}
    for modules, message in (
        (["t*"], "'top' has mode='max'"),
        (["b"], "'b', which matches no"),
        (3, "a list of globs"),
    ):
        with pytest.raises(shardwright.InvalidInputError, match=message):
            taken(model, modules=modules)
    model.ranker = Ranker()
    with pytest.warns(UserWarning, match="outside any collection"):
        assert taken(model, modules=["a"]) == {"a"} | (collections := taken(model))
    assert "a" not in collections
    with pytest.raises(shardwright.InvalidInputError, match="max_norm"):
        exact(nn.Embedding(5, 2, max_norm=1))


def test_torchrec_is_not_needed(run):
    code = """
import sys; sys.modules["torchrec"] = None
import torch, shardwright
model, _ = shardwright.shard_quant_model(torch.nn.Sequential(torch.nn.Embedding(9, 4)), 2)
shardwright.update_rows(model, "0", [1], torch.ones(1, 4))
print(model(torch.tensor(1)).tolist(), [getattr(shardwright, name) for name in shardwright.__all__] != [])
"""
    assert "[1.0, 1.0, 1.0, 1.0] True" in run(sys.executable, "-c", code)
