"""TorchRec's two calls for inference, on Shardwright's planner and engine."""

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Unpack

import torch
from torchrec.inference.modules import DEFAULT_SHARDERS

from shardwright import _native, _planning
from shardwright._config import Config, Path, to_json
from shardwright._data_types import output_type, state_stored_types
from shardwright._describe import ModelOptions, Size, describe, override_topology
from shardwright._errors import InvalidInputError
from shardwright._plan import AnyPlan, Plan, as_plan
from shardwright._torch.collections import find_collections, weights_of
from shardwright._torch.module_part import ModulePart
from shardwright._torch.modules import (
    SEQUENCE,
    ShardedCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)
from shardwright._torch.ranks import Ranks
from shardwright._torch.weights import LazyState, prefix_of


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
    threads: int = 0,
    bad_ids: Literal["error", "skip"] = "error",
    gpus: Sequence[int] | None = None,
    defer_errors: bool = False,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    source_rank: int | None = None,
    timeout: timedelta = timedelta(seconds=60),
    **options: Unpack[ModelOptions],
) -> tuple[torch.nn.Module, Plan]:
    """Replaces the model's collections by quantized, sharded ones that hold the same weights.

    The model is changed in place, and not at all if this raises. Until it returns, the old and the new tables are
    both in memory.

    Args:
        model: A TorchRec model: float, quantized by TorchRec, or sharded by this function. It may be a collection.
        world_size: The number of ranks. By default the plan's or the group's, else 1.
        compute_device: "cpu" or "cuda". By default "cuda" if every rank has a GPU of its own, or one in `gpus`.
        sharding_device: Not needed.
        sharders: None, or TorchRec's defaults. Others are refused.
        device_memory_size: Each rank's memory: bytes, or text such as "16GiB".
        constraints: By table name, TorchRec's ParameterConstraints; see `describe`. Without them any cut is allowed.
        ddr_cap: On the CPU, each rank's memory, in place of `device_memory_size`.
        sharding_plan: A Plan, TorchRec's ShardingPlan, a dict, or a file's path. By default the planner finds one.
        checkpoint: A safetensors file to read the tables from, a few rows at a time. The model's collections may then
            be on the meta device. Its other modules are left as they are.
        threads: For loading and for lookups. By default one for each CPU.
        bad_ids: An id outside its table raises, or is skipped and counted in its collection's `skipped_ids`.
        gpus: The GPU of each rank, or one for all. By default rank r has GPU r or, in a group, the current one.
        defer_errors: On GPUs, a call returns once its work is queued. A bad batch then gives outputs with no meaning,
            and the next `check_deferred` raises.
        process_group: Makes this process one rank of the group, with only that rank's shards. Every rank must make
            this call, and all return or all raise. Each then passes its own batches, and ends with `stop`.
        source_rank: The one rank of the group whose weights are read. It sends the others their shards.
        timeout: For each wait on another rank, once all have made this call.
        **options: The rest of those of `describe`, such as `quantization_dtype` and `profile`.

    Returns:
        The model, and the plan with every shard stated.
    """
    del sharding_device
    ranks = Ranks(process_group, source_rank, gpus)
    with ranks.agreeing():
        _refuse_custom_sharders(sharders)
        if not isinstance(model, torch.nn.Module):
            raise InvalidInputError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module")
        collections = find_collections(model)
        config = describe(
            model,
            world_size=world_size,
            compute_device=compute_device,
            device_memory_size=device_memory_size,
            constraints=constraints,
            **options,
        )
        config["topology"] = topology = ranks.complete(config.get("topology", {}))
        supplied = None if sharding_plan is None else as_plan(sharding_plan)
        rank_count = _count_ranks(topology, supplied)
        if compute_device is None:
            machine = {"compute_device": ranks.default_device(rank_count)}
            topology["compute_device"] = override_topology(machine, options.get("topology")).get(
                "compute_device", "cpu"
            )
        if topology.get("compute_device") != "cuda":
            if ddr_cap is not None:
                topology["memory"] = ddr_cap
        elif "memory" not in topology and (memory := ranks.gpu_memory(rank_count)):
            topology["memory"] = memory if len(set(memory)) > 1 else memory[0]
        runtime = ranks.runtime(threads, bad_ids, defer_errors, timeout)
        state = LazyState()
        if not ranks.reads_weights:
            checkpoint = None
        elif checkpoint is not None:
            config = json.loads(_native.reconcile(to_json(config), checkpoint))
        else:
            for collection in collections:
                collection.module.state_dict(destination=state, prefix=prefix_of(collection.paths[0]))
        weights = weights_of(state, collections)
    ranks.take_types_from_source(config)
    with ranks.agreeing():
        plan = _planning.plan(config) if supplied is None else _planning.check_plan(config, supplied)

    placement = plan.to_dict()
    if checkpoint is None:
        state_stored_types(config)  # Whereas a quantized file that could be read in two ways is refused.
        engine = _native.Engine.from_weights(to_json(config), to_json(placement), weights, runtime)
    else:
        engine = _native.Engine.from_file(to_json(config), to_json(placement), checkpoint, runtime)
    replacements = []
    for collection, module in zip(collections, config["modules"], strict=True):
        dtype = options.get("output_dtype") or topology.get("output_dtype") or _own_output_dtype(collection.module)
        part = ModulePart(config | {"modules": [module]}, output_type(dtype), ranks.if_alone(runtime))
        kind = ShardedEmbeddingCollection if module["kind"] == SEQUENCE else ShardedEmbeddingBagCollection
        replacements.append(kind(part, engine, collection.torchrec_module).train(collection.module.training))
    for collection, replacement in zip(collections, replacements, strict=True):
        for path in collection.paths:
            if not path:
                return replacement, plan
            model.set_submodule(path, replacement)
    dense = next((parameter for parameter in model.parameters() if not parameter.is_meta), None)
    if dense is not None:
        for replacement in replacements:
            replacement.to(dense.device)
    return model, plan


def quantize_inference_model(
    model: torch.nn.Module,
    *,
    per_table_weight_dtype: Mapping[str, object] | None = None,
    quantization_dtype: object = None,
    output_dtype: object = None,
) -> torch.nn.Module:
    """Replaces the model's collections by quantized, unsharded ones on the CPU. Sharding does not need it first."""
    modules = [collection.config for collection in find_collections(model)]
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
    return module.output_dtype() if hasattr(module, "output_dtype") else "fp32"
