"""A sharded model in torch.compile, torch.export and make_fx, and in a pickle."""

import gc
import io
import pickle
import sys

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

import shardwright
from tests.python.models import KEYS, ROWS, Ranker, assert_equal, bags, batch, exact


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Flat(torch.nn.Module):
    """Every kind of collection, on plain tensors."""

    def __init__(self):
        super().__init__()
        self.ranker = Ranker()
        self.ranker.ec._need_indices = False  # TorchRec cannot trace the slicing of a batch by key.

    def forward(self, ids, weights, lengths):
        outputs = self.ranker(KeyedJaggedTensor(KEYS, ids, weights, lengths))
        return {name: 2 * value for name, value in outputs.items() if value is not None}


def inputs(seed, samples=6):
    features = batch(seed, samples)
    return features.values(), features.weights(), features.lengths()


def exported(model, strict):
    ids = Dim("ids")
    shapes = {0: ids}, {0: ids}, {0: len(KEYS) * Dim("samples")}
    return torch.export.export(model, inputs(0), dynamic_shapes=shapes, strict=strict)


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


TRACERS = {
    "compile": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "compile with graph breaks": lambda model: torch.compile(model, backend="eager"),
    "export": lambda model: exported(model, False).module(),
    "strict export": lambda model: exported(model, True).module(),
    "a saved export": lambda model: saved_and_loaded(exported(model, False)).module(),
    "make_fx": lambda model: make_fx(model)(*inputs(0)),
    "make_fx before dispatch": lambda model: make_fx(model, pre_dispatch=True)(*inputs(0)),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_takes_other_batches_and_sees_updates(tracer):
    model = shardwright.shard_quant_model(Flat().eval(), 2)[0]
    graph = TRACERS[tracer](model)
    for seed, samples in enumerate([6, 3, 11]):
        assert_equal(graph(*inputs(seed, samples)), model(*inputs(seed, samples)))
        shardwright.update_rows(model, "user", range(ROWS), torch.full((ROWS, 32), float(seed)))
    ids, *others = inputs(0)
    with pytest.raises(shardwright.InvalidInputError, match=f"id {ROWS}"):
        graph(torch.full_like(ids, ROWS), *others)


class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection([bags("t", 4, ["user", "item"])])

    def forward(self, ids, offsets, inverse, strides):
        features = KeyedJaggedTensor(
            ["user", "item"],
            ids,
            offsets=offsets,
            stride_per_key_per_rank=strides,
            inverse_indices=(["item", "user"], inverse),
        )
        constant = KeyedJaggedTensor(["user", "item"], torch.tensor([5]), lengths=torch.tensor([1, 0]))
        return self.ebc(features).values() + self.ebc(constant).values()


def test_inductor_takes_shared_bags_and_folds_no_lookup():
    model = exact(Scores(), output_dtype=torch.half)
    arguments = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([0, 2, 3, 4, 5]), torch.tensor([[2, 1, 0], [0, 0, 0]])
    arguments += (torch.tensor([[1], [3]]),)
    compiled = torch.compile(model, fullgraph=True, options={"freezing": True})
    for value in (1.0, 2.0):
        assert_equal(compiled(*arguments), model(*arguments))
        shardwright.update_rows(model, "t", [5], torch.full((1, 4), value))


def test_a_graph_whose_model_is_gone_says_so():
    graph = make_fx(shardwright.shard_quant_model(Flat().eval())[0])(*inputs(0))
    gc.collect()
    with pytest.raises(shardwright.InvalidInputError, match="has been dropped, or that is in another process"):
        graph(*inputs(0))


class WithMethod(EmbeddingBagCollection):
    def width(self):
        return sum(table.embedding_dim for table in self.embedding_bag_configs())


def test_a_pickle_keeps_plan_options_ties_and_methods():
    model = Ranker()
    model.extra = WithMethod([bags("user", 32)])
    model.extra.embedding_bags["user"].weight = model.tied = model.ebc.embedding_bags["user"].weight
    model, _ = shardwright.shard_quant_model(model, 3, bad_ids="skip", per_table_weight_dtype={"movie": "INT4"})
    twin = pickle.loads(pickle.dumps(model))
    assert (repr(twin), twin.extra.width()) == (repr(model), 32)
    features = batch()
    features.values()[0] = ROWS
    assert_equal(twin(features), before := model(features))

    shardwright.update_rows(twin, "ebc/user", [1], torch.ones(1, 32))
    one = KeyedJaggedTensor(["user"], torch.tensor([1]), lengths=torch.tensor([1]))
    assert twin.extra(one).values().tolist() == twin.tied[1:2].tolist() == [[1.0] * 32]
    assert_equal(model(features), before)


def test_another_process_serves_what_torch_save_wrote(run, root, tmp_path):
    model = shardwright.shard_quant_model(Flat().eval(), 2)[0]
    torch.save((model, inputs(0)), tmp_path / "in")
    code = "import sys, torch; m, x = torch.load(sys.argv[1], weights_only=False); torch.save(m(*x), sys.argv[2])"
    run(sys.executable, "-c", code, tmp_path / "in", tmp_path / "out", cwd=root)
    assert_equal(torch.load(tmp_path / "out"), model(*inputs(0)))
