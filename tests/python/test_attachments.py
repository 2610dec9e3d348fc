"""What hangs on a collection is kept or refused, and tables that stay unsharded are reported."""

import copy
import gc
import weakref

import pytest
import torch
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection
from torchrec.modules.regroup import KTRegroupAsDict

import shardwright
from tests.python.models import Holder, Ranker, assert_close, bags, batch, exact, quantized, seeded


def scale(_module, _inputs, output):
    return KeyedTensor(output.keys(), output.length_per_key(), 3 * output.values())


def shift_ids(features):
    return KeyedJaggedTensor(features.keys(), features.values() // 2, features.weights(), features.lengths())


HOOKS = {
    "after": lambda module: module.register_forward_hook(scale),
    "after, with keywords": lambda module: module.register_forward_hook(
        lambda own, inputs, _keywords, output: scale(own, inputs, output), with_kwargs=True
    ),
    "before": lambda module: module.register_forward_pre_hook(lambda _, inputs: shift_ids(*inputs)),
    "before, with keywords": lambda module: module.register_forward_pre_hook(
        lambda _, inputs, keywords: ((shift_ids(*inputs),), keywords), with_kwargs=True
    ),
}


@pytest.mark.parametrize("path", ["ebc", "text.positions", "text.positions._embedding_bag_collection"])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_run_after_sharding_twice_until_their_handle_removes_them(hook, path):
    model = Ranker()
    handle = HOOKS[hook](model.get_submodule(path))
    expected = model(batch())
    assert_close(exact(exact(model), world_size=3)(batch()), expected, 3e-5)
    handle.remove()
    assert_close(model(batch()), Ranker()(batch()))


def test_a_hook_on_position_weights_runs():
    model = Ranker()
    model.text.positions._feature_processors.register_forward_hook(lambda _module, _inputs, output: shift_ids(output))
    expected = model(batch())
    assert_close(exact(model)(batch()), expected)


def test_a_hook_that_is_always_called_is_called_after_an_error():
    model, calls = Ranker(), []
    model.ebc.register_forward_hook(lambda *_: calls.append(1), always_call=True)
    with pytest.raises(shardwright.InvalidInputError):
        exact(model).ebc("no batch")
    assert calls == [1]


class Tempered(EmbeddingBagCollection):
    def __init__(self, tables):
        super().__init__(tables)
        self.temperature = torch.nn.Parameter(torch.tensor(2.0))
        self.norm = torch.nn.LayerNorm(32)
        self.register_buffer("cached", torch.ones(1), persistent=False)
        self._offset = 5

    def embed(self, features):
        return self.norm(self(features).values()) / self.temperature + self._offset + self.cached

    def get_extra_state(self):
        return {"offset": self._offset}

    def set_extra_state(self, state):
        self._offset = state["offset"]


def test_a_subclass_keeps_its_methods_and_state_but_not_the_float_table():
    model, other = seeded(Holder(ebc=Tempered([bags("user")]))), seeded(Holder(ebc=Tempered([bags("user")])), 1)
    other.ebc._offset = 7
    expected, names = model.ebc.embed(batch()), set(model.state_dict())
    table = weakref.ref(model.ebc.embedding_bags["user"])
    model = exact(exact(model))
    gc.collect()
    assert table() is None
    assert_close(copy.deepcopy(model).ebc.embed(batch()), expected, 1e-4)
    assert set(model.state_dict()) == names
    model.load_state_dict(other.state_dict())
    assert_close(model.ebc.embed(batch()), other.ebc.embed(batch()), 1e-4)
    assert model.double().ebc.temperature.dtype == torch.double


def test_a_hook_that_renames_old_keys_still_runs():
    def rename(module, state, prefix, *_):
        assert isinstance(module, shardwright.ShardedEmbeddingBagCollection)
        state[f"{prefix}embedding_bags.user.weight"] = state.pop(f"{prefix}old")

    model = Holder(ebc=EmbeddingBagCollection([bags("user")]))
    model.ebc.register_load_state_dict_pre_hook(rename)
    exact(model).load_state_dict({"ebc.old": torch.zeros(50, 32)})
    assert not model.ebc(batch()).values().any()


class Doubled(torch.nn.EmbeddingBag):
    def forward(self, *arguments, **keywords):
        return 2 * super().forward(*arguments, **keywords)


ALTERATIONS = {
    "padding_idx=3": lambda table: setattr(table, "padding_idx", 3),
    "max_norm=1": lambda table: setattr(table, "max_norm", 1),
    "another mode": lambda table: setattr(table, "mode", "max"),
    "has a parametrization": lambda table: parametrize.register_parametrization(table, "weight", torch.nn.Tanh()),
    "weight_norm and prune": lambda table: prune.l1_unstructured(table, "weight", 0.5),
    "a Doubled with its own forward": lambda table: setattr(table, "__class__", Doubled),
    "its own forward": lambda table: setattr(table, "forward", lambda **_: None),
}


@pytest.mark.parametrize("message", ALTERATIONS)
def test_a_table_that_computes_something_else_is_refused_by_name(message, tmp_path):
    model = Ranker()
    torch.save(model.state_dict(), tmp_path / "saved")
    ALTERATIONS[message](model.ebc.embedding_bags["user"])
    calls = [
        lambda: shardwright.shard_quant_model(model),
        lambda: shardwright.export(model, tmp_path / "model"),
        lambda: shardwright.convert(tmp_path / "saved", model, tmp_path / "model"),
        lambda: shardwright.reload(exact(Ranker()), model),
    ]
    for call in calls:
        with pytest.raises(shardwright.InvalidInputError, match=f"table 'user' in 'ebc' .*{message}"):
            call()
    assert isinstance(model.ebc, EmbeddingBagCollection)
    assert shardwright.plan(model).world_size == 1


def test_padding_that_changes_no_answer_is_accepted():
    model = Ranker()
    model.ec.embeddings["viewed"].padding_idx = model.ebc.embedding_bags["user"].padding_idx = 3
    model.ebc.embedding_bags["user"].weight[3] = 0
    expected = model(batch())
    assert_close(exact(model)(batch()), expected)


def test_a_hook_on_one_table_is_refused_and_a_file_is_said_to_lack_hooks(tmp_path):
    model = Ranker()
    model.ec.embeddings["viewed"].register_forward_hook(lambda *_: None)
    with pytest.raises(shardwright.InvalidInputError, match="table 'viewed' in 'ec' has forward hooks"):
        exact(model)
    with pytest.warns(UserWarning, match="table 'viewed' in 'ec' has forward hooks, which a checkpoint cannot hold"):
        shardwright.export(model, tmp_path / "model")


def test_a_forward_that_was_set_on_the_instance_is_refused():
    model = Ranker()
    model.ebc.forward = lambda _: None
    with pytest.raises(shardwright.InvalidInputError, match="'ebc' .* own forward"):
        exact(model)


def test_a_regroup_forgets_the_column_order_of_torchrecs_quantized_module():
    model = quantized(
        Holder(ebc=Ranker().ebc, regroup=KTRegroupAsDict([["user", "movie"], ["history@watched"]], ["a", "b"]))
    )
    expected = model.regroup([model.ebc(batch())])
    shardwright.shard_quant_model(model, 2)
    assert_close(model.regroup([model.ebc(batch())]), expected)


def test_reading_a_tables_weight_says_how_to_keep_it():
    table = exact(Ranker()).ebc.embedding_bags["movie"]
    assert (table.num_embeddings, table.embedding_dim) == (50, 64)
    with pytest.raises(shardwright.InvalidInputError, match="'ebc/movie' .* no weight to read. To keep one"):
        _ = table.weight
    model = Ranker()
    model.kept = weight = model.ec.embeddings["viewed"].weight
    assert exact(model).ec.embeddings["viewed"].weight is weight


def fused(*tables):
    return FusedEmbeddingBagCollection(list(tables), torch.optim.SGD, {"lr": 0.1}, device=torch.device("cpu"))


def test_fused_collections_are_sharded_alone_or_beside_plain_ones():
    model = Holder(plain=Ranker().ebc, fused=fused(bags("user"), bags("movie", pooling=PoolingType.MEAN)))
    expected = model.fused(batch()).to_dict()
    assert_close(exact(model.fused)(batch()).to_dict(), expected)
    assert isinstance(exact(model).fused, shardwright.ShardedEmbeddingBagCollection)
    assert_close(model.fused(batch()).to_dict(), expected)


def test_a_fused_sequence_collection_is_served_from_a_checkpoint(tmp_path):
    trained = Holder(ec=Ranker().ec)
    shardwright.export(trained, tmp_path / "model", quantization_dtype="FP32")
    tables = trained.ec.embedding_configs()
    model = Holder(ec=FusedEmbeddingCollection(tables, torch.optim.SGD, {"lr": 0.1}, torch.device("meta")))
    exact(model, checkpoint=tmp_path / "model")
    assert_close(model.ec(batch())["clicks"].values(), trained.ec(batch())["clicks"].values())


def test_a_plan_that_leaves_out_a_fused_collection_is_honoured():
    plan = shardwright.plan(Holder(plain=Ranker().ebc), world_size=2)
    model = Holder(plain=Ranker().ebc, fused=fused(bags("user")))
    with pytest.warns(UserWarning, match="'fused' is a FusedEmbeddingBagCollection, and the plan leaves it out"):
        shardwright.check_plan(model, plan)
        shardwright.shard_quant_model(model, sharding_plan=plan)
    assert isinstance(model.fused, FusedEmbeddingBagCollection)


def test_tables_that_stay_unsharded_are_reported():
    interleaved = fused(bags("user"), bags("movie", pooling=PoolingType.MEAN), bags("rated"))
    model = Holder(ebc=Ranker().ebc, words=torch.nn.Embedding(5, 2), interleaved=interleaved)
    model.listed, model.hidden = [model.ebc], {"tower": Holder(ec=Ranker().ec)}
    with pytest.warns(UserWarning) as caught:
        exact(model)
    (warning,) = caught
    assert warning.filename.endswith("models.py")
    for text in ("'words' is a Embedding", "'interleaved' is a Fused", "'listed' keeps a Embedding", "'hidden' keeps"):
        assert text in str(warning.message)
    with pytest.raises(shardwright.InvalidInputError, match="to shard; 'bag' is a EmbeddingBag outside"):
        exact(Holder(bag=torch.nn.EmbeddingBag(5, 2, mode="max")))


class LookUp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = exact(EmbeddingBagCollection([bags("user")]))

    def forward(self, ids, lengths):
        return 2 * self.ebc(KeyedJaggedTensor(["user"], ids, lengths=lengths)).values()


def test_fx_does_not_record_a_lookup_as_a_constant():
    with pytest.raises(shardwright.InvalidInputError, match="cannot be traced"):
        torch.fx.symbolic_trace(LookUp())


def test_modes_that_only_watch_are_not_taken_for_tracers():
    model, inputs = LookUp(), (torch.tensor([1, 2]), torch.tensor([1, 1]))
    expected = model(*inputs)
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert_close(model(*inputs), expected)
