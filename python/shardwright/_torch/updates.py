"""New rows for the tables of a model that is serving, at once or by way of a file."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Path, as_path
from shardwright._errors import InvalidInputError
from shardwright._torch.safetensors_files import open_safetensors, write_safetensors
from shardwright._torch.serving import Change, shared_engine_of
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.ties import update_dense_ties

Update: TypeAlias = Mapping[str, tuple[Any, Any]]
_PARTS = ("ids", "rows")


@entry_point
def update_rows(model: torch.nn.Module, table: str, ids: Any, rows: Any) -> Change:
    """Quantizes new rows of a table, and writes them to its shards and replicas between two requests.

    If it raises, nothing has changed. In a process group one rank calls it, or all do.

    Args:
        model: A model from `shard_quant_model`, `quantize_inference_model` or `load`, or one of its collections.
        table: "<module path>/<table>", or a name that only one table has.
        ids: A vector of ids, as batches have them. Of several rows for one id, the last counts.
        rows: A float row for each id. Both are tensors on any device, or what `torch.as_tensor` takes.
    """
    _check_name(table)
    return apply_update(model, {table: (ids, rows)})


@entry_point
def apply_update(model: torch.nn.Module, update: Update | Path) -> Change:
    """As `update_rows`, for any number of tables, which all change in one version.

    Args:
        model: As for `update_rows`.
        update: The ids and the rows by table, or a file of `save_update`.
    """
    tables = _checked(_read(as_path(update, "the update")) if isinstance(update, str | os.PathLike) else update)
    shared = shared_engine_of(model)
    live, ties = shared.live, shared.ties
    # Otherwise the engine finds the tables, so that in a group all ranks hear of a wrong name.
    names = {table: live.find_table(table) if ties.dense or ties.loose else table for table in tables}
    ties.refuse_loose(names.values())
    shared.refuse_ties_across_processes(names.values())

    def in_engine() -> tuple[int, float, int]:
        return live.apply_update([(table, to_dlpack(ids), to_dlpack(rows)) for table, (ids, rows) in tables.items()])

    def in_layers(each: SharedEngine) -> None:
        for table, (ids, rows) in tables.items():
            update_dense_ties(each.ties.dense.get(names[table], ()), ids, rows)

    return Change(*shared.change(in_engine, in_layers if ties.dense.keys() & names.values() else None))


@entry_point
def save_update(update: Update, path: Path) -> None:
    """Writes safetensors with "<table>.ids" and "<table>.rows", and checksums. It appears whole or not at all."""
    tables = _checked(update)
    for table, (ids, rows) in tables.items():
        if ids.dtype not in (torch.int32, torch.int64) or not rows.is_floating_point() or rows.shape[:-1] != ids.shape:
            raise InvalidInputError(
                f"the update of {table!r} has {ids.dtype} {list(ids.shape)} and {rows.dtype} {list(rows.shape)}, but "
                "needs integer ids, and a float row for each"
            )
    tensors = {f"{table}.{part}": t for table, pair in tables.items() for part, t in zip(_PARTS, pair, strict=True)}
    write_safetensors(as_path(path, "the file"), tensors)


def _read(path: str) -> Update:
    file = open_safetensors(path)
    tables = dict.fromkeys(name.rpartition(".")[0] for name in file.tensors)
    if wrong := {f"{table}.{part}" for table in tables for part in _PARTS} ^ file.tensors.keys():
        name = min(wrong & file.tensors.keys() or wrong)
        raise InvalidInputError(
            f"{file.origin} {'has' if name in file.tensors else 'lacks'} {name!r}, but an update has <table>.ids and "
            "<table>.rows for each of its tables, and nothing else"
        )

    def read(name: str) -> torch.Tensor:
        rows = file.tensors[name]
        return interruptibly(rows.read, 0, rows.shape[0] if rows.shape else 1)

    return {table: (read(f"{table}.ids"), read(f"{table}.rows")) for table in tables}


def _check_name(table: object) -> None:
    if not isinstance(table, str):
        raise InvalidInputError(f"the table is {table!r}, but must be a name")


def _checked(update: object) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    if not isinstance(update, Mapping):
        raise InvalidInputError(f"the update is a {type(update).__name__}, but must be a dict of (ids, rows) by table")
    tables = {}
    for table, pair in update.items():
        _check_name(table)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidInputError(f"the update of {table!r} must be a pair: the ids, and their rows")
        ids, rows = map(_as_tensor, pair, _PARTS)
        if ids.dim() != 1:
            raise InvalidInputError(f"the ids have shape {list(ids.shape)}, but must be a vector, even for one id")
        # torch.as_tensor([]) is float.
        tables[table] = ids if ids.numel() else ids.long(), rows.float() if rows.dtype == torch.float64 else rows
    return tables


def _as_tensor(values: Any, name: str) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(values).detach().resolve_neg()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{name} cannot be made a tensor: {error}") from error
    if tensor.is_meta or tensor.layout != torch.strided:
        raise InvalidInputError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}, but must be dense, with values"
        )
    return tensor if tensor.is_cuda and _native.gpu_count() > 0 else tensor.cpu()
