"""load_state_dict, with the float model as the oracle of PyTorch's rules."""

import pytest
import torch

import shardwright
from shardwright._torch.shared_engine import SharedEngine
from tests.python.models import Holder, Ranker, assert_close, batch, exact, seeded

USER = "ebc.embedding_bags.user.weight"
EDITS = {
    "whole": lambda state: state,
    "one table": lambda state: {USER: state[USER]},
    "all but one table": lambda state: {name: tensor for name, tensor in state.items() if name != USER},
    "another table": lambda state: state | {"ebc.embedding_bags.other.weight": torch.ones(1)},
    "a stray key": lambda state: state | {"ec.stray": torch.ones(1), "ec.embeddings.viewed.bias": torch.ones(1)},
}


def pooled_and_sequences(seed):
    ranker = seeded(Ranker(), seed)
    return Holder(ebc=ranker.ebc, ec=ranker.ec, dense=ranker.dense)


def outputs(model):
    return model.ebc(batch()).values(), model.ec(batch())["clicks"].values()


@pytest.mark.parametrize("edit", EDITS)
def test_keys_are_loaded_missing_and_unexpected_as_in_the_float_model(edit):
    state = EDITS[edit](pooled_and_sequences(1).state_dict())
    model, sharded = pooled_and_sequences(0), exact(pooled_and_sequences(0))
    expected, result = (list(map(sorted, each.load_state_dict(state, strict=False))) for each in (model, sharded))
    assert result == expected
    assert_close(outputs(sharded), outputs(model))
    if any(expected):
        with pytest.raises(RuntimeError, match=f'key.* in state_dict: .*"{(expected[0] or expected[1])[0]}"'):
            sharded.load_state_dict(state)


@pytest.mark.parametrize("value", [torch.ones(3, 32), "text"])
def test_a_wrong_value_is_a_runtime_error_and_changes_no_table(value):
    sharded = exact(pooled_and_sequences(0))
    with pytest.raises(RuntimeError, match="user") as caught:
        sharded.load_state_dict(pooled_and_sequences(1).state_dict() | {USER: value})
    assert isinstance(caught.value, shardwright.InvalidInputError)
    assert_close(outputs(sharded), outputs(pooled_and_sequences(0)))


@pytest.mark.parametrize("part", ["", "ebc", "text"])
def test_the_model_takes_updates_and_reloads_afterwards(part):
    sharded, expected = exact(Ranker()), Ranker()
    for model in (sharded, expected):
        model.get_submodule(part).load_state_dict(seeded(Ranker(), 1).get_submodule(part).state_dict())
    expected.ec.embeddings["viewed"].weight[:] = rows = torch.rand(50, 32)
    shardwright.update_rows(sharded, "viewed", torch.arange(50), rows)
    assert_close(sharded(batch()), expected(batch()))
    shardwright.reload(sharded, seeded(Ranker(), 2))
    assert_close(sharded(batch()), seeded(Ranker(), 2)(batch()))


def test_the_tables_are_built_once_for_all_collections(monkeypatch):
    loads, load_anew = [], SharedEngine.load_anew
    monkeypatch.setattr(SharedEngine, "load_anew", lambda *arguments: loads.append(load_anew(*arguments)))
    Holder(outer=exact(exact(Ranker()))).load_state_dict(Holder(outer=Ranker()).state_dict())
    assert len(loads) == 1
