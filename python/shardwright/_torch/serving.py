"""Fresh weights for a model that is serving, and what it has served."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Path, as_path, list_tables, to_json
from shardwright._errors import InvalidInputError
from shardwright._plan import AnyPlan, as_plan
from shardwright._torch.collections import find_collections
from shardwright._torch.model_state import table_tensors
from shardwright._torch.modules import ShardedCollection
from shardwright._torch.safetensors_files import open_safetensors
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.ties import Ties, read_dense_ties, update_dense_ties, with_tied_names, write_dense_ties
from shardwright._torch.weights import LiveRows, Weights

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass(frozen=True)
class Change:
    """What an update or a reload did."""

    version: int  # The one that now serves. Sharding makes version 0.
    pause_ms: float  # For how long this process held new requests back.
    pruned_ids: int  # Ids of an update that have no row, and so changed nothing.


@dataclass(frozen=True)
class TableStats:
    requests: int
    ids: int  # As they were given: with -1 and skipped ones, and a shared bag's once.
    skipped_ids: int
    bytes: int  # Of its shards in this process.


@dataclass(frozen=True)
class Stats:
    """Of this process. A request is one call of one collection."""

    requests: int  # Those that were answered.
    failed_requests: int
    uncounted_requests: int  # Missing from the tables' ids, because their lengths lay on a GPU.
    latency_ms: dict[str, float]  # "p50", "p90", "p99", "p99.9" and "max", to within 3.2%.
    tables: dict[str, TableStats]  # By "<module path>/<table>".
    bytes: int
    version: int
    updates: int
    reloads: int
    pause_ms: dict[str, float]
    _totals: _native.ServingStats = field(repr=False, compare=False)


@entry_point
def update_rows(model: torch.nn.Module, table: str, ids: Any, rows: Any) -> Change:
    """Quantizes new rows of a table, and writes them to its shards and replicas between two requests.

    If it raises, nothing has changed. In a process group one rank calls it, or all do.

    Args:
        model: A model from `shard_quant_model` or `quantize_inference_model`, or one of its collections.
        table: "<module path>/<table>", or a name that only one table has.
        ids: A vector of ids, as batches have them. Of several rows for one id, the last counts.
        rows: A float row for each id. Both are tensors on any device, or what `torch.as_tensor` takes.
    """
    if not isinstance(table, str):
        raise InvalidInputError(f"the table is {table!r}, but must be a name")
    id_tensor, row_tensor = _as_tensor(ids, "ids"), _as_tensor(rows, "rows")
    if id_tensor.dim() != 1:
        raise InvalidInputError(f"the ids have shape {list(id_tensor.shape)}, but must be a vector, even for one id")
    if id_tensor.numel() == 0:
        id_tensor = id_tensor.long()  # torch.as_tensor([]) is float.
    if row_tensor.dtype == torch.float64:
        row_tensor = row_tensor.float()
    shared = _shared(model)
    live = shared.live
    # Otherwise the engine finds the table, so that in a group all ranks hear of a wrong name.
    name = live.find_table(table) if shared.ties.dense or shared.ties.loose else table
    shared.ties.refuse_loose([name])
    shared.refuse_ties_across_processes([name])
    change = shared.change(
        lambda: live.update_rows(table, to_dlpack(id_tensor), to_dlpack(row_tensor)),
        lambda ties: update_dense_ties(ties.dense.get(name, ()), id_tensor, row_tensor),
    )
    return Change(*change)


@entry_point
def reload(model: torch.nn.Module, checkpoint: Path | torch.nn.Module, plan: "AnyPlan | None" = None) -> Change:
    """Loads new tables beside the old ones while those serve, and swaps them in.

    Dense layers are left as they are, apart from weights that are tied to a table. If it raises, nothing has changed.
    In a process group one rank calls it, or all do.

    Args:
        model: A model from `shard_quant_model` or `quantize_inference_model`.
        checkpoint: A safetensors file, or a model, with the same tables: float, or of the types that are serving.
        plan: For the same world size. By default the plan stays.

    Raises:
        UnavailableError: The old and the new tables do not fit in memory together.
    """
    shared = _shared(model)
    live, ties = shared.live, shared.ties
    plan_text = None if plan is None else to_json(as_plan(plan).to_dict())
    tables = {f"{path}/{table['name']}" for path, table in list_tables(shared.config)}
    ties.refuse_loose(table for table, other in ties.loose.items() if other not in tables)
    shared.refuse_ties_across_processes(ties.dense)
    if isinstance(checkpoint, str | os.PathLike):
        path = as_path(checkpoint, "the checkpoint")
        if not ties.dense:
            return Change(*interruptibly(live.reload_file, path, plan_text))
        weights = open_safetensors(path)
        interruptibly(_native.reconcile, to_json(shared.config), path)  # Refuses tables of other types.
    elif isinstance(checkpoint, torch.nn.Module):
        weights = _weights_of(checkpoint, shared)
    else:
        raise InvalidInputError(f"the checkpoint is a {type(checkpoint).__name__}, but must be a path or a model")
    weights = Weights(with_tied_names(weights.tensors, shared.config, ties), weights.origin)
    values = read_dense_ties(weights, shared.config, ties.dense)

    def in_layers(each: Ties) -> None:
        write_dense_ties(each.dense, values)

    return Change(*shared.change(lambda: live.reload_weights(weights, plan_text), in_layers))


@entry_point
def stats(model: torch.nn.Module, since: Stats | None = None) -> Stats:
    """Counts and latencies since the model was sharded, or since an earlier result. It holds no request up."""
    totals = _shared(model).live.stats()
    shown = totals if since is None else totals.since(since._totals)
    return Stats(
        **shown.counts(),
        latency_ms={name: shown.latency_ms(percent) for name, percent in _PERCENTILES.items()},
        tables={name: TableStats(*counts) for name, *counts in shown.tables()},
        pause_ms={name: shown.pause_ms(percent) for name, percent in _PERCENTILES.items()},
        _totals=totals,
    )


@entry_point
def check_deferred(model: torch.nn.Module) -> int:
    """Under `defer_errors`: waits for the GPUs, and raises if any batch since the last check was bad.

    Returns:
        The ids that were skipped since then, under bad_ids="skip".
    """
    return sum(module.check_deferred() for module in _sharded(model))


def _sharded(model: torch.nn.Module) -> list[ShardedCollection]:
    if not isinstance(model, torch.nn.Module):
        raise InvalidInputError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module")
    found = [module for module in model.modules() if isinstance(module, ShardedCollection)]
    if not found:
        raise InvalidInputError(f"the {type(model).__name__} has no sharded collection; call shard_quant_model first")
    return found


def _shared(model: torch.nn.Module) -> SharedEngine:
    first, *others = _sharded(model)
    for other in others:
        if not other.live.shares_weights_with(first.live):
            raise InvalidInputError(
                f"collections {first.module_config['path']!r} and {other.module_config['path']!r} were not sharded "
                "together; pass one of them, or shard the model again"
            )
    return first._shared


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


def _weights_of(source: torch.nn.Module, shared: SharedEngine) -> Weights:
    """Quantized rows of two types can have the same width, so the types are compared here."""
    collections = find_collections(source)
    paths = _native.match_wrapped_names([found.paths[0] for found in collections], list(shared.modules))
    serving = {(path, table["name"]): table["data_type"] for path, table in list_tables(shared.config)}
    for collection in collections:
        collection.refuse_altered_tables()
        for table in collection.config["tables"]:
            path = paths.get(collection.paths[0], collection.paths[0])
            given, wanted = table.get("data_type"), serving.get((path, table["name"]))
            if given and wanted and given != wanted:
                raise InvalidInputError(f"table {table['name']!r} in {path!r} is {wanted}, but the new one is {given}")
    tensors = table_tensors(collections)
    if tied := {_native.without_wrappers(tie.name) for dense in shared.ties.dense.values() for tie in dense}:
        dense = [*source.named_parameters(remove_duplicate=False), *source.named_buffers()]
        tensors |= {name: LiveRows(name, tensor) for name, tensor in dense if _native.without_wrappers(name) in tied}
    return Weights(tensors, "the state_dict")
