"""Tables, id maps and dense layers change as one version, and one call of a model sees one version."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

import shardwright
from tests.python.models import assert_equal, bags, batch, dlrm, exact, seeded

pytestmark = pytest.mark.filterwarnings("error:.*dense_layers")
INPUTS = torch.rand(6, 4, generator=torch.Generator().manual_seed(0)), batch()


def trained(seed):
    return seeded(dlrm(), seed)


def saved(model, path):
    shardwright.export(model, path, quantization_dtype="FP32")
    return path


def assert_answers_as(model, expected):
    assert_equal(model(*INPUTS), exact(copy.deepcopy(expected))(*INPUTS))


def with_tables_of(source, model):
    model.sparse_arch = source.sparse_arch
    return model


@pytest.mark.parametrize("how", ["checkpoint=", "reload of a file", "reload of a model"])
def test_dense_layers_are_loaded_or_kept_or_warned_of(how, tmp_path):
    file = saved(trained(1), tmp_path / "new")

    def change(model, **options):
        if how == "checkpoint=":
            return exact(model, checkpoint=file, **options)
        shardwright.reload(exact(model), file if "file" in how else trained(1), **options)
        return model

    assert_answers_as(change(trained(0), dense_layers="load"), trained(1))
    assert_answers_as(change(trained(0), dense_layers="keep"), with_tables_of(trained(1), trained(0)))
    with pytest.warns(UserWarning, match="'dense_arch.*weight' differs in .*dense_layers='load'"):
        assert_answers_as(change(trained(0)), with_tables_of(trained(1), trained(0)))
    assert_answers_as(change(with_tables_of(trained(0), trained(1))), trained(1))  # Equal layers need no warning.
    with pytest.raises(shardwright.InvalidInputError, match="dense_layers is True, but must be 'load' or 'keep'"):
        change(trained(0), dense_layers=True)


def test_layers_on_the_meta_device_are_always_loaded(tmp_path):
    model = trained(0)
    model.over_arch.to("meta")
    model = exact(model, checkpoint=saved(trained(1), tmp_path / "new"), dense_layers="keep")
    expected = trained(1)
    expected.dense_arch = trained(0).dense_arch
    assert_answers_as(model, expected)


def test_a_file_of_tables_alone_needs_no_warning_and_cannot_be_loaded_whole(tmp_path):
    save_file({k: v for k, v in trained(1).state_dict().items() if "sparse" in k}, tmp_path / "tables")
    model = exact(trained(0))
    with pytest.raises(shardwright.InvalidInputError, match="lacks 8 of the model's entries"):
        shardwright.reload(model, tmp_path / "tables", dense_layers="load")
    assert_answers_as(model, trained(0))
    shardwright.reload(model, tmp_path / "tables")
    assert_answers_as(model, with_tables_of(trained(1), trained(0)))


@pytest.mark.parametrize(
    "spoilt", ["over_arch.model.1.weight", "sparse_arch.embedding_bag_collection.embedding_bags.user.weight"]
)
def test_if_either_half_is_refused_neither_changes(spoilt, tmp_path):
    save_file(trained(1).state_dict() | {spoilt: torch.ones(3, 3)}, tmp_path / "new")
    model = exact(trained(0))
    with pytest.raises(shardwright.InvalidInputError, match=spoilt):
        shardwright.reload(model, tmp_path / "new", dense_layers="load")
    shardwright.update_rows(model, "user", [], torch.empty(0, 64))  # A later version must not bring the layers in.
    assert_answers_as(model, trained(0))


def test_load_needs_a_checkpoint():
    with pytest.raises(shardwright.InvalidInputError, match="dense_layers='load' needs a checkpoint"):
        exact(trained(0), dense_layers="load")


def test_packed_layers_are_compared_and_loaded(tmp_path):
    def packed(seed):
        return torch.ao.quantization.quantize_dynamic(trained(seed), {torch.nn.Linear})

    model = exact(packed(0))
    shardwright.reload(model, saved(packed(0), tmp_path / "same"))
    with pytest.warns(UserWarning, match="_packed_params' differs"):
        shardwright.reload(model, saved(packed(1), tmp_path / "new"))
    shardwright.reload(model, tmp_path / "new", dense_layers="load")
    assert_answers_as(model, packed(1))


def test_copies_that_share_the_tables_get_the_layers_and_pickles_do_not():
    model = exact(trained(0))
    twin, apart = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    shardwright.reload(twin, trained(1), dense_layers="load")
    assert_answers_as(apart, trained(0))
    shardwright.reload(apart, trained(2), dense_layers="load")
    for each, seed in ((model, 1), (twin, 1), (apart, 2)):
        assert_answers_as(each, trained(seed))


class Towers(torch.nn.Module):
    """Every weight is the version's number, and the output has one of each part."""

    def __init__(self, version):
        super().__init__()
        self.first = torch.nn.Parameter(torch.zeros(1))
        self.user, self.item = (EmbeddingBagCollection([bags("t", 4, ["id"])]) for _ in range(2))
        self.last = torch.nn.Parameter(torch.zeros(1))
        for weight in self.parameters():
            weight.data.fill_(version)

    def forward(self, meanwhile=None):
        features = KeyedJaggedTensor(["id"], torch.tensor([3]), lengths=torch.tensor([1]))
        early = [self.first + 0, self.user(features).values()[0, :1]]
        if meanwhile is not None:
            meanwhile()
        return torch.cat([*early, self.item(features).values()[0, :1], self.last])


@pytest.mark.parametrize("form", ["eager", "compiled", "graph breaks", "a copy"])
def test_no_call_mixes_versions_while_reloads_go_on(form):
    model, sources = exact(Towers(0)), [Towers(1), Towers(2)]
    call = {"eager": lambda m: m, "a copy": copy.deepcopy}.get(form, lambda m: torch.compile(m, backend="eager"))(model)
    arguments = [torch._dynamo.graph_break] if form == "graph breaks" else []
    call(*arguments)

    def serve():
        seen = set()
        while not reloads.done():
            with torch.no_grad():
                seen.add(tuple(call(*arguments).tolist()))
        return seen

    with ThreadPoolExecutor(2) as pool:
        reloads = pool.submit(
            lambda: [shardwright.reload(model, sources[i % 2], dense_layers="load") for i in range(30)]
        )
        other = pool.submit(serve)
        seen = serve() | other.result()
    assert reloads.result()[-1].version == 30
    assert seen - {(0.0,) * 4} == {(1.0,) * 4, (2.0,) * 4}


@pytest.mark.parametrize("held_by", ["a call", "pin"])
def test_an_update_waits_for_a_call_that_is_under_way(held_by):
    model = exact(Towers(1))
    update = threading.Thread(target=shardwright.update_rows, args=(model, "item/t", [3], torch.full((1, 4), 2.0)))

    def meanwhile():
        update.start()
        update.join(0.3)

    if held_by == "pin":
        with shardwright.pin(model):
            assert model.forward(meanwhile).tolist() == model().tolist() == [1, 1, 1, 1]
    else:
        assert model(meanwhile).tolist() == [1, 1, 1, 1]
    update.join()
    assert model().tolist() == [1, 1, 2, 1]


def test_a_call_that_raises_holds_nothing_back():
    model = exact(Towers(1))
    with pytest.raises(ZeroDivisionError):
        model(lambda: 1 / 0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(shardwright.reload, model, Towers(2), dense_layers="load").result(10).version == 1


def test_a_thread_does_not_wait_for_its_own_call():
    model = exact(Towers(1))
    assert model(lambda: shardwright.reload(model, Towers(2), dense_layers="load")).tolist() == [1, 1, 2, 2]


def test_sharding_again_leaves_one_pair_of_hooks():
    model = exact(exact(Towers(1)), 3)
    assert len(model._forward_pre_hooks) == len(model._forward_hooks) == 1
    shardwright.reload(model, Towers(2), dense_layers="load")
    assert model().tolist() == [2, 2, 2, 2]
