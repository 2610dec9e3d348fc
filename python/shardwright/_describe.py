"""From a model and a caller's options to the config that everything else works from."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeGuard

from shardwright import _native
from shardwright._calls import entry_point, interruptibly, warn
from shardwright._config import Config, Path, as_path, complete, list_tables, to_json
from shardwright._constraints import constrain
from shardwright._data_types import output_type, set_stored_types
from shardwright._description import Description
from shardwright._errors import InvalidInputError
from shardwright._profile import Profile, apply_profile

if TYPE_CHECKING:
    import torch


Model: TypeAlias = "torch.nn.Module | Mapping[str, Any] | Path | Description"
Size: TypeAlias = int | str | list[int] | list[str]
Spill: TypeAlias = Literal["none", "host", "disk"]


class ModelOptions(TypedDict, total=False):
    """The options of `describe` that `shard_quant_model` does not spell out."""

    quantization_dtype: object
    per_table_weight_dtype: Mapping[str, object] | None
    output_dtype: object
    profile: Profile | None
    batch_size: int | None
    topology: Mapping[str, Any] | Path | None
    modules: Sequence[str] | None
    spill: Spill | None
    host_memory: int | str | None


class Options(ModelOptions, total=False):
    """All the options of `describe`."""

    constraints: Mapping[str, Any] | None
    world_size: int | None
    compute_device: str | None
    device_memory_size: Size | None


@entry_point
def describe(
    model: Model,
    *,
    quantization_dtype: object = None,
    per_table_weight_dtype: Mapping[str, object] | None = None,
    output_dtype: object = None,
    constraints: Mapping[str, Any] | None = None,
    profile: Profile | None = None,
    batch_size: int | None = None,
    topology: Mapping[str, Any] | Path | None = None,
    world_size: int | None = None,
    compute_device: str | None = None,
    device_memory_size: Size | None = None,
    modules: Sequence[str] | None = None,
    spill: Spill | None = None,
    host_memory: int | str | None = None,
) -> Config:
    """The model's config, checked and with its defaults filled in. `json.dump` makes a config file of it.

    Args:
        model: A TorchRec or plain PyTorch model on any device, meta included; a config; or the path of a config
            file or of a checkpoint that holds one. It is not changed.
        quantization_dtype: What tables are stored as: torch.int8 (the default), quint4x2, quint2x4, half or float,
            or a word such as "INT4". A table that is quantized already cannot change type.
        per_table_weight_dtype: The same by table name, or by "<module path>/<table>".
        output_dtype: torch.float, half or bfloat16.
        constraints: By table name, TorchRec's ParameterConstraints. Or by name or glob, dicts as in a config file.
        profile: Measured traffic, from `profile`. It also gives the default `batch_size`.
        batch_size: The samples that plans and buffers are sized for.
        topology: Fields of a topology, or the path of a topology file. The next three override them.
        world_size: The number of ranks.
        compute_device: "cpu" or "cuda".
        device_memory_size: Each rank's memory: bytes, or text such as "80GiB". A list gives one for each rank.
        modules: Globs over the paths of the nn.EmbeddingBag and nn.Embedding modules to take. By default a model
            with no TorchRec collection gives all of them, and one with a collection none.
        spill: Where a plan may keep rows that do not fit the ranks' memory: on "disk" for CPUs, on the "host" for GPUs.
        host_memory: For spill="host": what each host has for that.
    """
    description = read_model(model, modules)
    config = description.config
    set_stored_types(config, quantization_dtype, per_table_weight_dtype or {})
    for path, table in list_tables(config):
        stored = description.quantized.get((path, table["name"]))
        if stored not in (None, table.get("data_type")):
            raise InvalidInputError(
                f"table {table['name']!r} in {path!r} is {stored} already, so it cannot become {table['data_type']}"
            )
    _tie(config, description.ties)

    stated = {
        "world_size": world_size,
        "compute_device": None if compute_device is None else str(compute_device),
        "memory": device_memory_size,
        "spill": spill,
        "host_memory": host_memory,
        "output_dtype": None if output_dtype is None else output_type(output_dtype),
    }
    config["topology"] = override_topology(config.get("topology", {}), topology)
    config["topology"] |= {field: value for field, value in stated.items() if value is not None}

    if batch_size is None and profile is not None:
        batch_size = profile.batch_size
    config = complete(config if batch_size is None else config | {"batch_size": batch_size})
    if profile is None and not constraints:
        return config
    if profile is not None:
        apply_profile(config, profile)
    return complete(constrain(config, constraints) if constraints else config)


def override_topology(base: Config, topology: Mapping[str, Any] | Path | None) -> Config:
    if isinstance(topology, str | os.PathLike):
        return dict(json.loads(interruptibly(_native.read_topology, as_path(topology, "topology"), to_json(base))))
    return base | dict(topology or {})


def is_module(model: object) -> "TypeGuard[torch.nn.Module]":
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _tie(config: Config, ties: list[list[str]]) -> None:
    tables = {f"{path}/{table['name']}": table for path, table in list_tables(config)} if ties else {}
    for owner, *others in ties:
        for name in others:
            pair = tables[owner], tables[name]
            forms = {
                (table.get("data_type", "INT8"), table["num_embeddings"], table["embedding_dim"]) for table in pair
            }
            if len(forms) == 1 and not any(
                table.get("num_embeddings_post_pruning") or "id_map" in table for table in pair
            ):
                tables[name]["tied_to"] = owner
            else:
                warn(f"tables {owner!r} and {name!r} share a weight, but differ in type or ids; each gets a copy")


def read_model(model: Model, modules: Sequence[str] | None, plan: str | None = None) -> Description:
    """With a plan's text, its topology and batch size fill in what the model does not state."""
    if is_module(model):
        from shardwright._torch.survey import Survey

        model = Survey(model, modules=modules).description()
    if isinstance(model, Description):
        if plan is None:
            return model
        unstated = {key: value for key, value in model.config.items() if key != "batch_size"}
        return replace(model, config=read_model(unstated, modules, plan).config)
    if isinstance(model, str | os.PathLike):
        text = interruptibly(_native.read_config, as_path(model, "the model"), plan)
    elif isinstance(model, Mapping):
        text = interruptibly(_native.complete_config, to_json(model), plan)
    else:
        raise InvalidInputError(
            f"the model is a {type(model).__name__}, but must be a torch.nn.Module, a config dict, or a config's path"
        )
    return Description(json.loads(text))
