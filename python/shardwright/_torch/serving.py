"""Fresh weights for a model that is serving, and what it has served."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from shardwright import _native
from shardwright._calls import entry_point
from shardwright._config import Config, Path, as_path, complete, list_tables, to_json
from shardwright._errors import InvalidInputError
from shardwright._plan import AnyPlan, as_plan
from shardwright._torch.collections import Collection, find_collections
from shardwright._torch.kinds import PLAIN_KINDS
from shardwright._torch.layers import DenseLayers, Layers, check_choice
from shardwright._torch.model_state import table_tensors
from shardwright._torch.packaged_model import PackagedModel
from shardwright._torch.plain_tables import find_plain_tables, with_paths
from shardwright._torch.safetensors_files import open_safetensors
from shardwright._torch.sharded_module import ShardedCollection
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.stored_layers import StoredLayers
from shardwright._torch.ties import read_dense_ties, with_tied_names, write_dense_ties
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
    missed_ids: int = 0  # Raw ids that its id map did not have. They are counted where the shards lie.
    # The rest is of its shards in this process that spill or are mapped.
    cache_hits: int = 0
    cache_misses: int = 0
    spilled_bytes: int = 0  # On disk or on the host. `bytes` has the caches.
    mapped_bytes: int = 0
    unchecked_bytes: int = 0  # Of those, what the background check has yet to read.
    updated_bytes: int = 0  # Updated rows that are kept in memory, in place of the file's.

    @property
    def hit_rate(self) -> float | None:
        """None until a row cache has been asked for a row."""
        asked = self.cache_hits + self.cache_misses
        return self.cache_hits / asked if asked else None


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
    disk_reader: str | None = None  # "io_uring" or "pread", if a shard is on disk.
    direct_io: bool = False  # Whether that bypasses the page cache.


@entry_point
def reload(
    model: torch.nn.Module,
    checkpoint: Path | torch.nn.Module,
    plan: "AnyPlan | None" = None,
    *,
    dense_layers: DenseLayers | None = None,
) -> Change:
    """Loads new tables beside the old ones while those serve, and swaps them in.

    Id maps, and weights that are tied to a table, change with the tables. If it raises, nothing has changed.
    In a process group one rank calls it, or all do.

    Args:
        model: A model from `shard_quant_model`, `quantize_inference_model` or `load`.
        checkpoint: A safetensors file, or a model, with the same tables: float, or of the types that are serving. They
            may have more or fewer rows. For a model from `load`, it is another package.
        plan: For the same world size. By default the plan stays, unless the tables have outgrown it.
        dense_layers: "load" changes all other layers too, in the same version, and "keep" leaves them as they are. By
            default they are kept, with a warning if the checkpoint's differ.

    Raises:
        UnavailableError: The old and the new tables do not fit in memory together.
    """
    check_choice(dense_layers)
    if isinstance(model, PackagedModel):
        if dense_layers == "keep" or isinstance(checkpoint, torch.nn.Module):
            raise InvalidInputError("a model from load() is replaced whole, by another package")
        model.replace(checkpoint, plan)
        return Change(0, 0, 0)
    shared = shared_engine_of(model)
    live, ties = shared.live, shared.ties
    plan_text = None if plan is None else to_json(as_plan(plan).to_dict())
    tables = {f"{path}/{table['name']}" for path, table in list_tables(shared.config)}
    ties.refuse_loose(table for table, other in ties.loose.items() if other not in tables)
    shared.refuse_ties_across_processes(ties.dense)
    own = None if shared.model is None else Layers.of(shared.model)
    if isinstance(checkpoint, torch.nn.Module):
        path, weights = None, _weights_of(checkpoint, shared)
        stored = StoredLayers.of_model(checkpoint)
    elif isinstance(checkpoint, str | os.PathLike):
        path = as_path(checkpoint, "the checkpoint")
        is_elsewhere = shared.is_spread and dense_layers != "load" and not os.path.exists(path)  # On the source rank.
        if is_elsewhere or not (ties.dense or (own and own.entries)):
            return Change(*shared.change(lambda: shared.reloaded(live.reload_file(path, plan_text)), None))
        weights = open_safetensors(path)
        stored = StoredLayers.of_file(weights)
    else:
        raise InvalidInputError(f"the checkpoint is a {type(checkpoint).__name__}, but must be a path or a model")
    layers = own.to_load(stored, dense_layers) if own else {}
    if own and shared.is_spread:
        _refuse_layers_across_processes(own.first_difference(layers.items()))
        layers = {}
    weights = Weights(with_tied_names(weights.tensors, shared.config, ties), weights.origin)
    tied_values = read_dense_ties(weights, shared.config, ties.dense)

    def in_engine() -> tuple[int, float, int]:
        if path is not None:
            if not tied_values and not layers:
                return live.reload_file(path, plan_text)
            _native.reconcile_for_reload(to_json(shared.config), path)  # Refuses tables of other types.
        return live.reload_weights(weights, plan_text)  # The same copy as the layers, even if the file is replaced.

    def in_layers(each: SharedEngine) -> None:
        write_dense_ties(each.ties.dense, tied_values)
        if layers and each.model is not None:
            Layers.of(each.model).write(layers)

    return Change(*shared.change(lambda: shared.reloaded(in_engine()), in_layers if tied_values or layers else None))


@contextlib.contextmanager
def pin(model: torch.nn.Module) -> Iterator[None]:
    """Keeps the model's weights as they are during a `with` block. Other threads' updates and reloads wait.

    Calling the model does this by itself. Use it around several calls, or around `forward` or an exported program.
    """
    versions, owner = shared_engine_of(model).versions, object()
    versions.pin(owner)
    try:
        yield
    finally:
        versions.unpin(owner)


@entry_point
def stats(model: torch.nn.Module, since: Stats | None = None) -> Stats:
    """Counts and latencies since the model was sharded, or since an earlier result. It holds no request up."""
    totals = shared_engine_of(model).live.stats()
    shown = totals if since is None else totals.since(since._totals)
    return Stats(
        **shown.counts(),
        latency_ms={name: shown.latency_ms(percent) for name, percent in _PERCENTILES.items()},
        tables={name: TableStats(**counts) for name, counts in shown.tables()},
        pause_ms={name: shown.pause_ms(percent) for name, percent in _PERCENTILES.items()},
        _totals=totals,
        disk_reader=totals.disk_reader or None,
        direct_io=totals.direct_io,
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


def shared_engine_of(model: torch.nn.Module) -> SharedEngine:
    if isinstance(model, PackagedModel):
        return model.shared
    first, *others = _sharded(model)
    for other in others:
        if not other.live.shares_weights_with(first.live):
            raise InvalidInputError(
                f"collections {first.module_config['path']!r} and {other.module_config['path']!r} were not sharded "
                "together; pass one of them, or shard the model again"
            )
    return first._shared


def _refuse_layers_across_processes(changed: str | None) -> None:
    if changed is not None:
        raise InvalidInputError(
            f"{changed!r} would change with the tables, but keep its old values on the other ranks; shard the model "
            "again with the new weights"
        )


def _weights_of(source: torch.nn.Module, shared: SharedEngine) -> Weights:
    """Quantized rows of two types can have the same width, so the types are compared here."""
    source = with_paths(source)
    collections = find_collections(source)
    plain = {_native.without_wrappers(path) for path, module in shared.modules.items() if module["kind"] in PLAIN_KINDS}
    collections += [t for t in find_plain_tables(source, collections) if _native.without_wrappers(t.paths[0]) in plain]
    paths = _native.match_wrapped_names([found.paths[0] for found in collections], list(shared.modules))
    serving = {(path, table["name"]): table for path, table in list_tables(shared.config)}
    for collection in collections:
        collection.refuse_altered_tables()
        for table in collection.config["tables"]:
            path = paths.get(collection.paths[0], collection.paths[0])
            old = serving.get((path, table["name"]), {})
            given, wanted = table.get("data_type"), old.get("data_type")
            if "id_map" in old:
                _refuse_other_id_map(collection, table, old)
            if given and wanted and given != wanted:
                raise InvalidInputError(f"table {table['name']!r} in {path!r} is {wanted}, but the new one is {given}")
    tensors = table_tensors(collections)
    if tied := {_native.without_wrappers(tie.name) for dense in shared.ties.dense.values() for tie in dense}:
        dense = [*source.named_parameters(remove_duplicate=False), *source.named_buffers()]
        tensors |= {name: LiveRows(name, tensor) for name, tensor in dense if _native.without_wrappers(name) in tied}
    return Weights(tensors, "the state_dict")


def _refuse_other_id_map(collection: Collection, table: Config, old: Config) -> None:
    if not collection.states_id_maps and collection.wrapper is not None and not collection.why_id_maps_need_python():
        collection.state_id_maps()
    (new,) = complete({"modules": [collection.config | {"tables": [table]}]})["modules"][0]["tables"]
    if new.get("id_map") != old["id_map"]:
        raise InvalidInputError(
            f"{collection.label(table)} has the id map {old['id_map']}, but the new one has {new.get('id_map')}; shard "
            "the new model instead"
        )
