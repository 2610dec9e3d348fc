"""TorchRec's modules that turn raw ids into rows, and the `id_map` that stands for each in a config."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardwright._config import Config
from shardwright._torch import torchrec_api as api
from shardwright._torch.attachments import has_forward_hooks, has_own_forward

MAPS = "_managed_collision_collection"  # The children of a managed-collision wrapper.
TABLES = "_embedding_module"
_MAPPING_METHODS = ("preprocess", "remap")


class RawIds(NamedTuple):
    """A batch on its way from a wrapper's maps to its sharded tables, which do the mapping."""

    features: Any


def find_id_maps(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """The path and module of each that runs in Python."""
    for path, module in model.named_modules():
        if isinstance(module, api.ManagedCollisionModule | api.GenericITEPModule):
            yield path, module


def why_no_config(maps: Any, tables: Sequence[Config], is_sequence: bool) -> str | None:
    """What keeps a ManagedCollisionCollection from being stated in the config of its tables, if anything does."""
    if not isinstance(maps, api.ManagedCollisionCollection) or has_own_forward(maps, api.ManagedCollisionCollection):
        return "it has its own forward()"
    if any(map(has_forward_hooks, maps.modules())):
        return "it has forward hooks"
    if list(maps._managed_collision_modules) != [table["name"] for table in tables]:
        return "TorchRec pairs its maps with the tables in the order of their dict, which is not the tables' order"
    for table in tables:
        if reason := _why_no_config(maps._managed_collision_modules[table["name"]], table, is_sequence):
            return f"the map of table {table['name']!r} {reason}"
    return None


def _why_no_config(module: Any, table: Config, is_sequence: bool) -> str | None:
    bases = (api.MCHManagedCollisionModule, api.HashZchManagedCollisionModule)
    base = next((base for base in bases if isinstance(module, base)), None)
    if (
        base is None
        or has_own_forward(module, base)
        or any(getattr(type(module), name) is not getattr(base, name) for name in _MAPPING_METHODS)
    ):
        return f"is a {type(module).__name__}, with code of its own"
    if table.get("num_embeddings_post_pruning"):
        return "belongs to a pruned table"
    if base is api.MCHManagedCollisionModule:
        if module._input_hash_func is not None:
            return "has an input_hash_func, which is your own Python"
        return "is one shard of a larger map" if module._output_global_offset else None
    if module._start_bucket or module._end_bucket != module._buckets:
        return "is one shard of a larger map"
    if module._disable_fallback and (is_sequence or getattr(module, "_no_bag", False)):
        return "changes the lengths of its outputs when it misses"
    return None


def id_map_config(module: Any, use_saved_segments: bool = False) -> Config:
    """A live sorted map sends every miss to its last row, whatever segments it has saved."""
    if isinstance(module, api.MCHManagedCollisionModule):
        size = module._input_hash_size
        return {
            "kind": "sorted",
            "input_hash_size": size if size < torch.iinfo(torch.int64).max else 0,
            "use_saved_segments": use_saved_segments,
        }
    segments = list(module._output_segments)
    are_equal = len({end - first for first, end in zip(segments, segments[1:], strict=False)}) == 1
    return {
        "kind": "hashed",
        "input_hash_size": module._input_hash_size,
        "total_num_buckets": module._buckets,
        "output_segments": [] if are_equal else segments,
        "max_probe": module._max_probe,
        "inference_dispatch_div_train_world_size": module.input_mapper._inference_dispatch_div_train_world_size,
        "opt_in_prob": module._opt_in_prob,
        "percent_reserved_slots": module._percent_reserved_slots,
        "disable_fallback": module._disable_fallback,
    }


def shows_rows(wrapper: Any, tables: Any) -> bool:
    """Whether anything in Python sees the mapped ids, which the engine does not return."""
    if not isinstance(wrapper, api.ManagedCollisionWrapper) or has_own_forward(wrapper, api.ManagedCollisionWrapper):
        return True
    needs_indices = hasattr(tables, "need_indices") and tables.need_indices()
    return bool(wrapper._return_remapped_features or needs_indices or has_forward_hooks(tables))
