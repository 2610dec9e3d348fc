"""TorchRec's two calls for inference, on Shardwright's planner and engine."""

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Unpack

import torch

from shardwright import _native, _planning
from shardwright._calls import entry_point, interruptibly, warn
from shardwright._config import Config, Path, as_path, to_json
from shardwright._data_types import output_type, state_stored_types
from shardwright._describe import ModelOptions, Size, describe, override_topology
from shardwright._errors import InvalidInputError
from shardwright._plan import AnyPlan, Plan, as_plan
from shardwright._torch.file_options import DiskReader, FileOptions
from shardwright._torch.id_maps import find_id_maps
from shardwright._torch.layers import DenseLayers, Layers, check_choice
from shardwright._torch.model_state import table_tensors
from shardwright._torch.plain_tables import ROOT_PATH
from shardwright._torch.ranks import Ranks
from shardwright._torch.replacing import refuse_table_hooks, replace_collections
from shardwright._torch.safetensors_files import open_safetensors
from shardwright._torch.sharded_module import ShardedCollection
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.stored_layers import StoredLayers
from shardwright._torch.survey import Survey
from shardwright._torch.ties import Ties, read_dense_ties, with_tied_names, write_dense_ties
from shardwright._torch.torchrec_api import DEFAULT_SHARDERS
from shardwright._torch.weights import Weights


@entry_point
def shard_quant_model(
    model: torch.nn.Module,
    world_size: int | None = None,
    compute_device: str | None = None,
    sharding_device: str | None = None,
    sharders: Sequence[object] | None = None,
    device_memory_size: Size | None = None,
    constraints: Mapping[str, Any] | None = None,
    ddr_cap: Size | None = None,
    sharding_plan: "AnyPlan | None" = None,
    *,
    checkpoint: Path | None = None,
    dense_layers: DenseLayers | None = None,
    threads: int = 0,
    bad_ids: Literal["error", "skip"] = "error",
    gpus: Sequence[int] | None = None,
    defer_errors: bool = False,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    source_rank: int | None = None,
    timeout: timedelta = timedelta(seconds=60),
    mmap: bool = False,
    disk_reader: DiskReader | None = None,
    read_timeout: timedelta | None = None,
    **options: Unpack[ModelOptions],
) -> tuple[torch.nn.Module, Plan]:
    """Replaces the model's collections by quantized, sharded ones that hold the same weights.

    The model is changed in place, and not at all if this raises. Until it returns, the old and the new tables are
    both in memory.

    Args:
        model: A TorchRec or plain PyTorch model: float, quantized by TorchRec, or sharded by this function.
        world_size: The number of ranks. By default the plan's or the group's, else 1.
        compute_device: "cpu" or "cuda". By default "cuda" if every rank has a GPU of its own, or one in `gpus`.
        sharding_device: Not needed.
        sharders: None, or TorchRec's defaults. Others are refused.
        device_memory_size: Each rank's memory: bytes, or text such as "16GiB".
        constraints: By table name, TorchRec's ParameterConstraints; see `describe`. Without them any cut is allowed.
        ddr_cap: On the CPU, each rank's memory, in place of `device_memory_size`.
        sharding_plan: A Plan, TorchRec's ShardingPlan, a dict, or a file's path. By default the planner finds one.
        checkpoint: A safetensors file to read the tables from, a few rows at a time. The model's collections may then
            be on the meta device. Id maps, weights tied to a table, and layers on the meta device are read from it too.
        dense_layers: "load" also reads all other layers from `checkpoint`, and "keep" leaves them as they are. By
            default they are kept, with a warning if the checkpoint's differ.
        threads: For loading and for lookups. By default one for each CPU.
        bad_ids: An id outside its table raises, or is skipped and counted in its collection's `skipped_ids`.
        gpus: The GPU of each rank, or one for all. By default rank r has GPU r or, in a group, the current one.
        defer_errors: On GPUs, a call returns once its work is queued. A bad batch then gives outputs with no meaning,
            and the next `check_deferred` raises.
        process_group: Makes this process one rank of the group, with only that rank's shards. Every rank must make
            this call, and all return or all raise. Each then passes its own batches, and ends with `stop`.
        source_rank: The one rank of the group whose weights are read. It sends the others their shards.
        timeout: For each wait on another rank, once all have made this call.
        mmap: Serve the tables of a quantized `checkpoint` from the page cache, without loading them.
        disk_reader: For rows that spill to disk: "io_uring" where the system allows it (the default), or "pread".
        read_timeout: How long a call waits for a disk that gives no answer. By default 30 seconds.
        **options: The rest of those of `describe`, such as `quantization_dtype`, `profile` and `spill`.

    Returns:
        The model, and the plan with every shard stated.
    """
    del sharding_device
    ranks = Ranks(process_group, source_rank, gpus)
    with ranks.agreeing():
        _refuse_custom_sharders(sharders)
        check_choice(dense_layers)
        if dense_layers == "load" and (checkpoint is None or source_rank is not None):
            raise InvalidInputError("dense_layers='load' needs a checkpoint that every rank reads, without source_rank")
        supplied = None if sharding_plan is None else as_plan(sharding_plan)
        survey = Survey(model, supplied, options.get("modules"))
        survey.refuse_altered_tables()
        refuse_table_hooks(survey.collections)
        config = describe(
            survey.description(),
            world_size=world_size,
            compute_device=compute_device,
            device_memory_size=device_memory_size,
            constraints=constraints,
            **options,
        )
        config["topology"] = topology = ranks.complete(config.get("topology", {}))
        rank_count = _count_ranks(topology, supplied)
        if compute_device is None:
            machine = {
                "compute_device": "cpu" if mmap or topology.get("spill") == "disk" else ranks.default_device(rank_count)
            }
            topology["compute_device"] = override_topology(machine, options.get("topology")).get(
                "compute_device", "cpu"
            )
        if topology.get("compute_device") != "cuda":
            if ddr_cap is not None:
                topology["memory"] = ddr_cap
        elif "memory" not in topology and (memory := ranks.gpu_memory(rank_count)):
            topology["memory"] = memory if len(set(memory)) > 1 else memory[0]
        runtime_options = ranks.runtime_options(
            threads, bad_ids, defer_errors, FileOptions(mmap, disk_reader, read_timeout)
        )
        runtime = ranks.runtime(runtime_options, timeout)
        survey.ties.loosen_untied(config)
        source: Weights | str = Weights({}, "the state_dict")
        tied_values, layers = None, None
        if not ranks.reads_weights:
            _note_stale_layers(survey)
        elif checkpoint is None:
            source = Weights(table_tensors(survey.collections), "the state_dict")
        else:
            path = as_path(checkpoint, "the checkpoint")
            config = json.loads(interruptibly(_native.reconcile, to_json(config), path))
            source, own = path, Layers(survey.model, survey.collections, survey.ties)
            _note_views(survey.ties)
            if own.entries or survey.ties.dense:
                file = open_safetensors(path)
                layers = own.to_load(StoredLayers.of_file(file), dense_layers)
                weights = Weights(with_tied_names(file.tensors, config, survey.ties), file.origin)
                tied_values = read_dense_ties(weights, config, survey.ties.dense)
                # The file may be replaced meanwhile, so all comes from this copy. A group compares files by checksum.
                if tied_values or (layers and process_group is None):
                    source = weights
    ranks.take_types_from_source(config)
    with ranks.agreeing():
        plan = _planning.plan(config) if supplied is None else _planning.review(to_json(config), supplied)
        stated = options.get("output_dtype") or topology.get("output_dtype")
        output_types = {c.paths[0]: output_type(stated or _own_output_dtype(c.module)) for c in survey.collections}

    placement = to_json(plan.to_dict())
    if checkpoint is None or not ranks.reads_weights:
        state_stored_types(config)  # Whereas a quantized file that could be read in two ways is refused.
    if isinstance(source, Weights):
        engine = interruptibly(_native.Engine.from_weights, to_json(config), placement, source, runtime)
    else:
        engine = interruptibly(_native.Engine.from_file, to_json(config), placement, source, runtime)
    shared = SharedEngine(config, engine, output_types, survey.ties, runtime_options if process_group is None else None)
    if tied_values:
        write_dense_ties(survey.ties.dense, tied_values)
    sharded = replace_collections(survey.model, survey.collections, shared)
    if layers:
        Layers.of(sharded).write(layers)
    return sharded if survey.model is model else sharded.get_submodule(ROOT_PATH), plan


def _note_views(ties: Ties) -> None:
    for table, other in ties.loose.items():
        if "/" not in other:
            warn(f"{other!r} is a view of table {table!r}, and does not get the checkpoint's rows with it")


def _note_stale_layers(survey: Survey) -> None:
    sent = tuple(f"{found.maps_path}." for found in survey.collections if found.states_id_maps)
    for path in (path for path, _ in find_id_maps(survey.model) if not path.startswith(sent)):
        warn(f"{path!r} maps ids to rows, but only the tables come from the source rank; load it here")
    for table, (tie, *_) in survey.ties.dense.items():
        warn(f"{tie.name!r} is tied to table {table!r}, but only the table comes from the source rank; load it here")


@entry_point
def quantize_inference_model(
    model: torch.nn.Module,
    *,
    per_table_weight_dtype: Mapping[str, object] | None = None,
    quantization_dtype: object = None,
    output_dtype: object = None,
) -> torch.nn.Module:
    """Replaces the model's collections by quantized, unsharded ones on the CPU. Sharding does not need it first."""
    modules = [collection.config for collection in Survey(model).collections]
    whole = {"sharding_type": "table_wise", "ranks": [0]}
    plan = {"plan": {module["path"]: {table["name"]: whole for table in module["tables"]} for module in modules}}
    return shard_quant_model(
        model,
        compute_device="cpu",
        sharding_plan=plan,
        per_table_weight_dtype=per_table_weight_dtype,
        quantization_dtype=quantization_dtype,
        output_dtype=output_dtype,
    )[0]


@entry_point
def stop(model: torch.nn.Module) -> None:
    """Answers the other ranks of the model's process group until every one has called this.

    Call it on every rank before the group is destroyed. Afterwards the model refuses batches. Without a process group
    it does nothing.
    """
    for module in model.modules():
        if isinstance(module, ShardedCollection):
            module.stop()


def _count_ranks(topology: Config, plan: Plan | None) -> int:
    """As the engine will count them."""
    memory = topology.get("memory")
    listed = len(memory) if isinstance(memory, list) and len(memory) > 1 else 0
    if stated := topology.get("world_size") or listed or (plan and plan.world_size):
        return int(stated)
    tables = [] if plan is None else [table for tables in plan.plan.values() for table in tables.values()]
    return 1 + max((rank for table in tables for rank in table.ranks), default=0)


def _refuse_custom_sharders(sharders: Sequence[object] | None) -> None:
    for sharder in sharders or ():
        if sharder not in DEFAULT_SHARDERS:
            raise InvalidInputError(
                f"sharders has a {type(sharder).__name__}, but Shardwright does not run TorchRec's sharders; leave it "
                "out, and steer the plan with constraints or sharding_plan"
            )


def _own_output_dtype(module: Any) -> object:
    if hasattr(module, "output_dtype"):
        dtype = module.output_dtype()
    else:
        dtype = module.weight.dtype if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) else "fp32"
    return "fp32" if dtype == torch.float64 else dtype
