"""The parts that wrappers add to names mean nothing to any entry point."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwright
from tests.python.models import Holder, Ranker, assert_close, batch, exact, seeded

RENAMES = {
    "compile": lambda name: f"_orig_mod.{name}",
    "DDP in Lightning": lambda name: f"_forward_module.model.module.{name}",
    "FSDP": lambda name: name.replace(".", "._fsdp_wrapped_module.", 1),
    "activation checkpointing": lambda name: name.replace(".weight", "._checkpoint_wrapped_module.weight"),
    "an inner DDP": lambda name: "module." + name.replace("ebc.", "ebc.module."),
}


@pytest.mark.parametrize("wrapper", RENAMES)
def test_a_file_of_a_wrapped_model_serves_the_bare_one(wrapper, tmp_path, run, command):
    trained = seeded(Ranker(), 1)
    state = {RENAMES[wrapper](name): tensor for name, tensor in trained.state_dict().items()}
    save_file(state, tmp_path / "float")
    torch.save({"state_dict": state}, tmp_path / "saved")
    shardwright.convert(tmp_path / "saved", Ranker("meta"), tmp_path / "converted", quantization_dtype="FP32")
    run(command, "quantize", "converted", "--weights", "float", "-o", "quantized", cwd=tmp_path)
    for file in ("float", "converted", "quantized"):
        model = exact(Ranker(), checkpoint=tmp_path / file)
        shardwright.load_dense_layers(model, tmp_path / file)
        assert_close([model(batch()), model.dense.state_dict()], [trained(batch()), trained.dense.state_dict()])
        model = exact(Ranker())
        shardwright.reload(model, tmp_path / file)
        assert_close(model(batch()), trained(batch()))


def wrapped(seed=0):
    model = seeded(Ranker(), seed)
    model.ebc, model.ec = torch.compile(model.ebc, backend="eager"), checkpoint_wrapper(model.ec)
    return model


@pytest.mark.filterwarnings("error:some tables are not")
def test_a_wrapped_model_takes_the_bare_ones_plan_options_and_weights(tmp_path):
    plan = shardwright.plan(Ranker(), world_size=2)
    constraints = {"ec/viewed": {"ranks": [0, 1]}}
    model = exact(wrapped(), sharding_plan=plan, per_table_weight_dtype={"ebc/user": "FP32"}, constraints=constraints)
    shardwright.reload(model, expected := seeded(Ranker(), 1))
    expected.ebc.embedding_bags["user"].weight[:] = rows = torch.rand(50, 32)
    shardwright.update_rows(model, "ebc/user", torch.arange(50), rows)
    assert_close(model(batch()), expected(batch()))

    shardwright.export(model, tmp_path / "model")
    bare = exact(Ranker(), checkpoint=tmp_path / "model", sharding_plan=shardwright.plan(wrapped(), world_size=2))
    assert_close(bare(batch()), expected(batch()))
    shardwright.reload(bare, wrapped(2))
    assert_close(bare(batch()), seeded(Ranker(), 2)(batch()))


def test_a_match_in_doubt_is_refused(tmp_path):
    state = Ranker().state_dict()
    save_file(
        {f"{p}.{name}": t.clone() for p in ("module", "_orig_mod") for name, t in state.items()}, tmp_path / "two"
    )
    with pytest.raises(shardwright.InvalidInputError, match="differ only in the names of wrappers"):
        exact(Ranker(), checkpoint=tmp_path / "two")


def test_a_users_own_module_called_model_keeps_its_siblings(tmp_path):
    trained = Holder(model=Ranker(), head=torch.nn.Linear(2, 2))
    torch.save(
        {name.replace("model.", "model.module."): t for name, t in trained.state_dict().items()}, tmp_path / "saved"
    )
    shardwright.convert(tmp_path / "saved", trained, tmp_path / "converted")
    assert_close(load_file(tmp_path / "converted")["head.weight"], trained.head.weight)
