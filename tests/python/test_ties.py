"""Tables that share a weight, with each other or with a dense layer."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig

import shardwright
from tests.python.models import ROWS, assert_close, bags, batch, exact, seeded

NAMES = ["query.embedding_bags.history.weight", "items.embeddings.movie.weight", "scores.weight"]


class NextItem(torch.nn.Module):
    """One weight is a pooled table, a sequence table and an output layer."""

    def __init__(self, seed=0, device="cpu"):
        super().__init__()
        self.query = EmbeddingBagCollection([bags("history", 8), bags("user", 8)], device=torch.device(device))
        self.items = EmbeddingCollection([EmbeddingConfig(ROWS, 8, "movie")], torch.device(device))
        self.scores = torch.nn.Linear(8, ROWS, bias=False, device=device)
        self.scores.weight = self.items.embeddings["movie"].weight = self.query.embedding_bags["history"].weight
        seeded(self, seed)

    def forward(self, features):
        pooled = self.query(features).to_dict()
        return pooled, self.items(features)["movie"].values(), self.scores(torch.eye(8))


FEATURES = batch(samples=200)


@pytest.mark.parametrize("serving", [1, 3])
def test_a_tie_is_in_memory_once(serving):
    model = shardwright.quantize_inference_model(NextItem())
    model, plan = shardwright.shard_quant_model(model, serving)
    assert plan.plan["items"]["movie"] == plan.plan["query"]["history"]
    tables = shardwright.stats(model).tables
    assert tables["items/movie"].bytes == 0 < tables["query/history"].bytes


@pytest.mark.parametrize("table", ["history", "items/movie"])
@pytest.mark.parametrize("apart", [False, True])
def test_an_update_reaches_all_of_a_tie_in_every_copy(table, apart):
    on = [{"sharding_type": "table_wise", "ranks": [rank]} for rank in range(2)]
    plan = {"plan": {"query": {"history": on[0], "user": on[0]}, "items": {"movie": on[apart]}}}
    if apart:
        with pytest.warns(UserWarning, match="tied"):
            model = exact(NextItem(), sharding_plan=plan)
    else:
        model = exact(exact(NextItem()), sharding_plan=plan)
    twin, expected, rows = copy.deepcopy(model), NextItem(), torch.rand(3, 8)
    expected.scores.weight[[7, 3]] = rows[1:]
    shardwright.update_rows(model, table, [3, 7, 3], rows)
    assert_close([model(FEATURES), twin(FEATURES)], 2 * [expected(FEATURES)])
    with pytest.raises(shardwright.InvalidInputError):
        shardwright.update_rows(model, table, [1, ROWS], torch.rand(2, 8))
    assert_close(model(FEATURES), expected(FEATURES))


def once(name, seed=1):
    return {key: value for key, value in NextItem(seed).state_dict().items() if key == name or key not in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_a_file_may_hold_a_tie_once_under_any_of_its_names(name, tmp_path):
    expected = NextItem(1)(FEATURES)
    save_file(once(name), tmp_path / "once")
    assert_close(exact(NextItem(device="meta"), checkpoint=tmp_path / "once")(FEATURES), expected)

    model = exact(NextItem())
    shardwright.reload(model, tmp_path / "once")
    assert_close(model(FEATURES), expected)

    model = exact(NextItem())
    assert set(model.load_state_dict(once(name), strict=False).missing_keys) == set(NAMES) - {name}
    assert_close(model(FEATURES), expected)

    torch.save({"model": once(name)}, tmp_path / "saved")
    shardwright.convert(tmp_path / "saved", NextItem(device="meta"), tmp_path / "converted", quantization_dtype="FP32")
    shardwright.export(model, tmp_path / "exported")
    assert (tmp_path / "converted").read_bytes() == (tmp_path / "exported").read_bytes()


def test_a_layer_gets_the_dequantized_table_if_the_file_has_no_floats(tmp_path):
    shardwright.export(NextItem(1), tmp_path / "model")
    save_file(
        {name: t for name, t in load_file(tmp_path / "model").items() if name != "scores.weight"}, tmp_path / "less"
    )
    model, _ = shardwright.shard_quant_model(NextItem(), checkpoint=tmp_path / "less", quantization_dtype="INT8")
    shardwright.load_dense_layers(model, tmp_path / "less")
    _, rows, _ = model(FEATURES)
    assert_close(model.scores.weight[FEATURES["movie"].values()], rows, 2**-22)
    assert_close(model.scores.weight, NextItem(1).scores.weight, 1 / 255 + 2**-9)


def test_a_model_is_reloaded_whole():
    model = exact(NextItem())
    shardwright.reload(model, NextItem(1))
    assert_close(model(FEATURES), NextItem(1)(FEATURES))


def test_a_file_whose_tied_tables_differ_is_refused(tmp_path):
    state = {name: tensor.clone() for name, tensor in NextItem(1).state_dict().items()}
    state[NAMES[1]][9] += 1
    save_file(state, tmp_path / "untied")
    model = exact(NextItem())
    with pytest.raises(shardwright.InvalidInputError, match="'movie' in 'items' is tied to .* differ in row 9"):
        shardwright.reload(model, tmp_path / "untied")
    assert_close(model(FEATURES), NextItem()(FEATURES))


def test_tied_tables_of_two_types_are_sharded_but_not_updated():
    with pytest.warns(UserWarning, match="'query/history' and 'items/movie' share a weight, but differ in type"):
        model, _ = shardwright.shard_quant_model(NextItem(), per_table_weight_dtype={"movie": "FP16"})
    for table, other in (("history", "items/movie"), ("movie", "query/history")):
        with pytest.raises(shardwright.InvalidInputError, match=f"shared its weight with '{other}'"):
            shardwright.update_rows(model, table, [0], torch.rand(1, 8))
    shardwright.update_rows(model, "user", [0], torch.rand(1, 8))
    shardwright.reload(model, NextItem(1))
    assert_close(model(FEATURES)[1], NextItem(1)(FEATURES)[1], 2**-11)


def test_a_view_of_a_table_is_not_left_stale():
    model = NextItem()
    model.transposed = torch.nn.Parameter(model.query.embedding_bags["user"].weight.t())
    model = exact(exact(model))
    changes = [
        lambda: shardwright.update_rows(model, "user", [0], torch.rand(1, 8)),
        lambda: shardwright.reload(model, NextItem(1)),
        lambda: model.load_state_dict(NextItem(1).query.state_dict(prefix="query."), strict=False),
    ]
    for change in changes:
        with pytest.raises(shardwright.InvalidInputError, match="'query/user' shared its weight with 'transposed'"):
            change()
    assert_close(model(FEATURES), NextItem()(FEATURES))
