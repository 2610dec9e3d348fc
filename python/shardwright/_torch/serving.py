"""Fresh weights for a model that is serving, and what it has served."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._config import Path, to_json
from shardwright._errors import InvalidInputError
from shardwright._plan import AnyPlan, as_plan
from shardwright._torch.collections import find_collections, weights_of
from shardwright._torch.modules import ShardedCollection
from shardwright._torch.weights import LazyState, Weights, prefix_of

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
    return Change(*_live(model).update_rows(table, to_dlpack(id_tensor), to_dlpack(row_tensor)))


def reload(model: torch.nn.Module, checkpoint: Path | torch.nn.Module, plan: "AnyPlan | None" = None) -> Change:
    """Loads new tables beside the old ones while those serve, and swaps them in. Dense layers are left as they are.

    If it raises, nothing has changed. In a process group one rank calls it, or all do.

    Args:
        model: A model from `shard_quant_model` or `quantize_inference_model`.
        checkpoint: A safetensors file, or a model, with the same tables: float, or of the types that are serving.
        plan: For the same world size. By default the plan stays.

    Raises:
        UnavailableError: The old and the new tables do not fit in memory together.
    """
    live = _live(model)
    plan_text = None if plan is None else to_json(as_plan(plan).to_dict())
    if isinstance(checkpoint, str | os.PathLike):
        return Change(*live.reload_file(checkpoint, plan_text))
    if not isinstance(checkpoint, torch.nn.Module):
        raise InvalidInputError(f"the checkpoint is a {type(checkpoint).__name__}, but must be a path or a model")
    return Change(*live.reload_weights(_weights_for(model, checkpoint), plan_text))


def stats(model: torch.nn.Module, since: Stats | None = None) -> Stats:
    """Counts and latencies since the model was sharded, or since an earlier result. It holds no request up."""
    totals = _live(model).stats()
    shown = totals if since is None else totals.since(since._totals)
    return Stats(
        **shown.counts(),
        latency_ms={name: shown.latency_ms(percent) for name, percent in _PERCENTILES.items()},
        tables={name: TableStats(*counts) for name, *counts in shown.tables()},
        pause_ms={name: shown.pause_ms(percent) for name, percent in _PERCENTILES.items()},
        _totals=totals,
    )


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


def _live(model: torch.nn.Module) -> _native.LiveModel:
    first, *others = _sharded(model)
    for other in others:
        if not other.live.shares_weights_with(first.live):
            raise InvalidInputError(
                f"collections {first.module_config['path']!r} and {other.module_config['path']!r} were not sharded "
                "together, or load_state_dict has parted them; pass one of them, or shard the model again"
            )
    return first.live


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


def _weights_for(model: torch.nn.Module, source: torch.nn.Module) -> Weights:
    """Quantized rows of two types can have the same width, so the types are compared here."""
    serving = {
        (module.module_config["path"], table["name"]): table["data_type"]
        for module in _sharded(model)
        for table in module.module_config["tables"]
    }
    collections, state = find_collections(source), LazyState()
    for collection in collections:
        path = collection.paths[0]
        for table in collection.config["tables"]:
            given, wanted = table.get("data_type"), serving.get((path, table["name"]))
            if given and wanted and given != wanted:
                raise InvalidInputError(f"table {table['name']!r} in {path!r} is {wanted}, but the new one is {given}")
        collection.module.state_dict(destination=state, prefix=prefix_of(path))
    return weights_of(state, collections)
