"""save_update and apply_update."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from tests.python.models import ROWS, Ranker, assert_equal, batch, exact

UPDATE = {"user": (torch.arange(ROWS), torch.rand(ROWS, 32)), "ec/viewed": ([1, 2], torch.ones(2, 32).half())}


@pytest.mark.parametrize("by_file", [False, True])
def test_all_tables_change_in_one_version(by_file, tmp_path):
    model, expected = exact(Ranker()), exact(Ranker())
    shardwright.save_update(UPDATE, tmp_path / "update")
    assert load_file(tmp_path / "update").keys() == {"user.ids", "user.rows", "ec/viewed.ids", "ec/viewed.rows"}
    assert shardwright.apply_update(model, tmp_path / "update" if by_file else UPDATE).version == 1
    for table, pair in UPDATE.items():
        shardwright.update_rows(expected, table, *pair)
    assert_equal(model(batch()), expected(batch()))


def flip_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_last_bit, "ec/viewed.rows"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: save_file(load_file(path) | {"user.row": torch.ones(1)}, path), "has 'user.row'"),
        (lambda path: save_file(load_file(path) | {"movie.ids": torch.ones(1)}, path), "lacks 'movie.rows'"),
        (lambda path: shardwright.save_update(UPDATE | {"movie": ([ROWS], torch.ones(1, 64))}, path), f"id {ROWS}"),
    ],
)
def test_a_bad_file_changes_no_table(spoil, message, tmp_path):
    model = exact(Ranker())
    before = model(batch())
    shardwright.save_update(UPDATE, tmp_path / "update")
    spoil(tmp_path / "update")
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.apply_update(model, tmp_path / "update")
    assert_equal(model(batch()), before)


def test_an_update_that_could_never_apply_is_not_saved(tmp_path):
    with pytest.raises(shardwright.InvalidInputError, match="a float row for each"):
        shardwright.save_update({"user": ([1, 2], torch.ones(3, 32))}, tmp_path / "update")
    assert not list(tmp_path.iterdir())
