"""Finds a model's embedding collections, and describes each as a module of a config."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright._config import Config
from shardwright._data_types import stored_type
from shardwright._errors import InvalidInputError
from shardwright._torch import torchrec_api as api
from shardwright._torch.attachments import has_attachments, has_forward_hooks, has_own_forward, refuse_altered_table
from shardwright._torch.id_maps import MAPS, TABLES, id_map_config, shows_rows, why_no_config
from shardwright._torch.kinds import (
    PLAIN_KINDS,
    POOLED,
    POSITION_WEIGHTED,
    SEQUENCE,
    Base,
    base_of,
    holder_name,
    plain_base_of,
    unwrapped,
)
from shardwright._torch.modules import MapsIdsFirst
from shardwright._torch.sharded_module import ShardedCollection
from shardwright._torch.weights import prefix_of


@dataclass(frozen=True)
class Collection:
    module: Any
    config: Config  # Only tables that are quantized already state a data_type.
    paths: list[str] = field(default_factory=list)  # Every place that it is registered. The config has the first.
    wrapper: Any = None  # The module that has its id maps, if it has any. That may be itself.

    @property
    def is_plain(self) -> bool:
        return self.config["kind"] in PLAIN_KINDS

    @property
    def states_id_maps(self) -> bool:
        return "id_map" in self.config["tables"][0]

    @property
    def maps_path(self) -> str:
        own = self.paths[0]
        return (prefix_of(own) if self.wrapper is self.module else own.removesuffix(TABLES)) + MAPS

    def why_id_maps_need_python(self) -> str | None:
        return why_no_config(getattr(self.wrapper, MAPS), self.config["tables"], self.config["kind"] == SEQUENCE)

    def state_id_maps(self, use_saved_segments: bool = False) -> None:
        for table in self.config["tables"]:
            module = getattr(self.wrapper, MAPS)._managed_collision_modules[table["name"]]
            table["id_map"] = id_map_config(module, use_saved_segments)

    @property
    def base(self) -> Base | None:
        """None if it is sharded already."""
        return base_of(self.module) or plain_base_of(self.module)

    @property
    def torchrec_module(self) -> Any:
        """The module that has the table configs."""
        return _inner(self.module)

    def table_modules(self) -> Iterator[tuple[Config, Any]]:
        """Each table, and the module that holds its weight. There are none if it is sharded already."""
        if self.base is not None and self.is_plain:
            yield self.config["tables"][0], self.module
        elif self.base is not None:
            holder = getattr(self.torchrec_module, holder_name(self.config["kind"]))
            yield from ((table, holder[table["name"]]) for table in self.config["tables"])

    def label(self, table: Config) -> str:
        return f"table {table['name']!r} in {self.paths[0]!r}"

    def refuse_altered_tables(self) -> None:
        """Its config would not say what such a table computes."""
        if self.base is not None and not self.base.is_quantized and not self.base.is_fused:
            for table, module in self.table_modules():
                mode = table["pooling"].lower() if "pooling" in table else None
                refuse_altered_table(unwrapped(module), mode, self.label(table), self.is_plain)

    def hooked_tables(self) -> list[str]:
        """Labels of those with forward hooks. TorchRec calls the modules of a float collection's tables alone."""
        if self.base is None or self.base.is_quantized or self.base.is_fused or self.is_plain:
            return []
        tables = self.table_modules()
        return [self.label(table) for table, module in tables if any(map(has_forward_hooks, module.modules()))]


def find_collections(model: torch.nn.Module) -> list[Collection]:
    """TorchRec's, and all that is sharded. A config states the id maps that can leave Python."""
    found: dict[torch.nn.Module, Collection] = {}
    for path, module, config in _walk(model, ""):
        found.setdefault(module, Collection(module, config, wrapper=_wrapper_of(model, path, module))).paths.append(
            path
        )
    for each in found.values():
        # Tables that are also registered elsewhere are called with rows there.
        is_private = len({model.get_submodule(path.rpartition(".")[0]) for path in each.paths}) == 1
        can_leave = each.wrapper is not None and not each.states_id_maps and is_private
        if can_leave and not shows_rows(each.wrapper, each.module) and not each.why_id_maps_need_python():
            each.state_id_maps()
        if each.states_id_maps and each.wrapper is None:
            raise InvalidInputError(f"collection {each.paths[0]!r} maps raw ids; pass the module around it")
    return list(found.values())


def _wrapper_of(model: torch.nn.Module, path: str, module: torch.nn.Module) -> Any:
    if isinstance(module, MapsIdsFirst) or ((base := base_of(module)) is not None and base.maps_ids):
        return module
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    return parent if name == TABLES and isinstance(parent, api.ManagedCollisionWrapper) else None


def _walk(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module, Config]]:
    if (config := _describe(module, path)) is not None:
        yield path, module, config
    if config is not None:
        # A collection's own children are replaced with it. Those that the user added may hold tables.
        own = base.own_names if (base := base_of(module)) else frozenset()
        for name, child in module._modules.items():
            if name not in own and child is not None and any(map(base_of, child.modules())):
                raise InvalidInputError(f"collection {path!r} holds another in {name!r}; keep the two side by side")
        return
    for name, child in module._modules.items():  # named_children() skips a module that a parent holds twice.
        if child is not None:
            yield from _walk(child, f"{path}.{name}" if path else name)


def _inner(module: Any) -> Any:
    return unwrapped(module._modules.get("_embedding_bag_collection", module))


def _describe(module: Any, path: str) -> Config | None:
    """None for any other module."""
    if isinstance(module, ShardedCollection):
        config: Config = copy.deepcopy(module.module_config) | {"path": path}
        for table in config["tables"]:
            table.pop("tied_to", None)  # It has the paths of the model that was sharded.
        return config
    if isinstance(module, api.ShardedModule):
        raise InvalidInputError(
            f"module {path!r} is a {type(module).__name__}, which TorchRec has sharded already; pass the unsharded "
            "model, or save this one with torch.distributed.checkpoint and use shardwright.convert"
        )
    base = base_of(module)
    if base is None or (base.is_fused and why_fused_stays(module, base)):
        return None
    if has_own_forward(module, base.type):
        raise InvalidInputError(
            f"module {path!r} is a {type(module).__name__}, whose own forward() would be lost; pass the float model, "
            f"and let that module hold a {base.type.__name__} instead of deriving from it"
        )

    positions = _position_weight_counts(module, base) if base.kind == POSITION_WEIGHTED else {}
    if positions is None:
        if not base.is_quantized:
            return None  # Its processors stay as they are, around a weighted collection.
        raise InvalidInputError(
            f"module {path!r} is quantized, with feature processors that have hooks or are not position weights; "
            "pass the float model"
        )
    return {"path": path, "kind": base.kind, "tables": list(_describe_tables(module, base, path, positions))}


def why_fused_stays(module: Any, base: Base) -> str | None:
    """What keeps a fused collection from being sharded, if anything does."""
    if has_own_forward(module, base.type):
        return "it has its own forward()"
    if base.kind == POOLED:
        groups = [(table.pooling, table.data_type) for table in module.embedding_bag_configs()]
        if len(list(itertools.groupby(groups))) > len(set(groups)):
            return (
                "TorchRec gives its columns the wrong keys when tables of one pooling and type are not listed "
                "together, and the model was trained on those; list them together to keep the order of the columns"
            )
    return None


def _describe_tables(module: Any, base: Base, path: str, positions: dict[str, int]) -> Iterator[Config]:
    inner = _inner(module)
    pruned = getattr(module, api.PRUNED_ROWS, {})
    for table in inner.embedding_configs() if base.kind == SEQUENCE else inner.embedding_bag_configs():
        if getattr(table, "use_virtual_table", False):
            raise InvalidInputError(
                f"table {table.name!r} in {path!r} is virtual; convert its checkpoint with a config that gives it an "
                "id_map of kind 'keys'"
            )
        features = list(table.feature_names) or [table.name]
        fields = {
            "name": table.name,
            "num_embeddings": table.num_embeddings,
            "embedding_dim": table.embedding_dim,
            "feature_names": features,
        }
        if base.is_quantized:
            fields["data_type"] = stored_type(table.data_type, f"the type of table {table.name!r} in {path!r}")
        if base.kind != SEQUENCE:
            fields["pooling"] = table.pooling.name
            fields["num_embeddings_post_pruning"] = pruned.get(table.name, table.num_embeddings_post_pruning)
        if base.kind == POOLED:
            fields["is_weighted"] = bool(inner.is_weighted())
        if base.kind == POSITION_WEIGHTED:
            fields["max_feature_lengths"] = [positions.get(feature, 0) for feature in features]
        yield fields


def _position_weight_counts(module: Any, base: Base) -> dict[str, int] | None:
    """By feature. None if the module does anything but weigh ids by their position and look them up."""
    if not base.is_quantized:
        inner, inner_base = _inner(module), base_of(_inner(module))
        if inner_base is None or has_attachments(inner, inner_base):
            return None
        if has_forward_hooks(module._embedding_bag_collection) or (
            inner_base.is_fused and why_fused_stays(inner, inner_base)
        ):
            return None
    processors = module.feature_processor if base.is_quantized else module._feature_processors
    for part in processors.modules():
        # With _pre_processed, positions come from the batch's weights.
        if getattr(part, "_pre_processed", False) or has_forward_hooks(part) or "forward" in vars(part):
            return None
    if type(processors) is api.FeatureProcessorDictWrapper:
        processors = processors._feature_processors
    if type(processors) is api.PositionWeightedModuleCollection:
        return dict(processors.max_feature_lengths)
    if isinstance(processors, torch.nn.ModuleDict):
        each: list[Any] = list(processors.values())
        if all(type(part) is api.PositionWeightedModule for part in each):
            return {feature: len(part.position_weight) for feature, part in zip(processors, each, strict=True)}
    return None
