"""Finds a model's embedding collections, and describes each as a module of a config."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torchrec
from torchrec.distributed.types import ShardedModule
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection, FeatureProcessorDictWrapper
from torchrec.quant import embedding_modules as quant

from shardwright._config import Config
from shardwright._data_types import stored_type
from shardwright._errors import InvalidInputError
from shardwright._torch.modules import POOLED, POSITION_WEIGHTED, SEQUENCE, ShardedCollection, weight_name
from shardwright._torch.weights import LazyState, RepaddedRows, Weights, prefix_of

# Subclasses come before their bases.
_KINDS = {
    quant.FeatureProcessedEmbeddingBagCollection: POSITION_WEIGHTED,
    FeatureProcessedEmbeddingBagCollection: POSITION_WEIGHTED,
    quant.EmbeddingBagCollection: POOLED,
    torchrec.EmbeddingBagCollection: POOLED,
    quant.EmbeddingCollection: SEQUENCE,
    torchrec.EmbeddingCollection: SEQUENCE,
}
_ROW_ALIGNMENT = 16
_ROW_BITS = {"INT8": (32, 8), "INT4": (32, 4), "INT2": (32, 2), "FP16": (0, 16), "FP32": (0, 32)}  # Header, and value.


@dataclass(frozen=True)
class Collection:
    module: Any
    config: Config  # Only tables that are quantized already state a data_type.
    paths: list[str] = field(default_factory=list)  # Every place that it is registered. The config has the first.

    @property
    def torchrec_module(self) -> Any:
        """The module that has the table configs."""
        return getattr(self.module, "_embedding_bag_collection", self.module)


def find_collections(model: torch.nn.Module) -> list[Collection]:
    found: dict[torch.nn.Module, Collection] = {}
    for path, module, config in _walk(model, ""):
        found.setdefault(module, Collection(module, config)).paths.append(path)
    if not found:
        raise InvalidInputError(f"the {type(model).__name__} has no EmbeddingBagCollection or EmbeddingCollection")
    return list(found.values())


def weights_of(state: LazyState, collections: list[Collection]) -> Weights:
    """What a checkpoint holds of a state_dict: each collection once, with no kernels, and its rows padded as usual."""
    state = state.without_kernels(collection.paths[0] for collection in collections)
    tensors = state.without(f"{alias}." for collection in collections for alias in collection.paths[1:]).as_rows()
    for collection in collections:
        module, config = collection.module, collection.config
        is_split = getattr(module, quant.MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, False)
        if is_split or getattr(module, "row_alignment", _ROW_ALIGNMENT) == _ROW_ALIGNMENT:
            continue
        for table in config["tables"]:
            name = weight_name(prefix_of(config["path"]), config["kind"], table["name"])
            if name in tensors:
                header_bits, value_bits = _ROW_BITS[table["data_type"]]
                units = -(-(header_bits + value_bits * table["embedding_dim"]) // (8 * _ROW_ALIGNMENT))
                tensors[name] = RepaddedRows(tensors[name], (tensors[name].shape[0], units * _ROW_ALIGNMENT))
    return Weights(tensors, "the state_dict")


def _walk(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module, Config]]:
    if (config := _describe(module, path)) is not None:
        yield path, module, config
        return
    for name, child in module._modules.items():  # named_children() skips a module that a parent holds twice.
        if child is not None:
            yield from _walk(child, f"{path}.{name}" if path else name)


def _describe(module: Any, path: str) -> Config | None:
    """None for any other module."""
    if isinstance(module, ShardedCollection):
        return copy.deepcopy(module.module_config) | {"path": path}
    if isinstance(module, ShardedModule):
        raise InvalidInputError(
            f"module {path!r} is a {type(module).__name__}, which TorchRec has sharded already; pass the unsharded "
            "model, or save this one with torch.distributed.checkpoint and use shardwright.convert"
        )
    base = next((base for base in _KINDS if isinstance(module, base)), None)
    if base is None:
        return None
    if type(module).forward is not base.forward:
        raise InvalidInputError(
            f"module {path!r} is a {type(module).__name__}, whose own forward() would be lost; pass the float model, "
            f"and let that module hold a {base.__name__} instead of deriving from it"
        )

    kind, is_quantized = _KINDS[base], base.__module__ == quant.__name__
    positions: dict[str, int] | None = {}
    if kind == POSITION_WEIGHTED:
        positions = _position_weight_counts(module.feature_processor if is_quantized else module._feature_processors)
    if positions is None:
        if not is_quantized:
            return None  # Its processors stay as they are, around a weighted collection.
        raise InvalidInputError(
            f"module {path!r} is quantized, with feature processors other than position weights; pass the float model"
        )

    inner = getattr(module, "_embedding_bag_collection", module)
    pruned = getattr(module, quant.MODULE_ATTR_EMB_CONFIG_NAME_TO_NUM_ROWS_POST_PRUNING_DICT, {})
    tables = []
    for table in inner.embedding_configs() if kind == SEQUENCE else inner.embedding_bag_configs():
        if getattr(table, "use_virtual_table", False):
            raise InvalidInputError(f"table {table.name!r} in {path!r} is virtual, which Shardwright does not support")
        features = list(table.feature_names) or [table.name]
        fields = {
            "name": table.name,
            "num_embeddings": table.num_embeddings,
            "embedding_dim": table.embedding_dim,
            "feature_names": features,
        }
        if is_quantized:
            fields["data_type"] = stored_type(table.data_type, f"the type of table {table.name!r} in {path!r}")
        if kind != SEQUENCE:
            fields["pooling"] = table.pooling.name
            fields["num_embeddings_post_pruning"] = pruned.get(table.name, table.num_embeddings_post_pruning)
        if kind == POOLED:
            fields["is_weighted"] = bool(inner.is_weighted())
        if kind == POSITION_WEIGHTED:
            fields["max_feature_lengths"] = [positions.get(feature, 0) for feature in features]
        tables.append(fields)
    return {"path": path, "kind": kind, "tables": tables}


def _position_weight_counts(processors: Any) -> dict[str, int] | None:
    """By feature. None if the processors do anything but weigh ids by their position."""
    if type(processors) is FeatureProcessorDictWrapper:
        processors = processors._feature_processors
    if any(getattr(module, "_pre_processed", False) for module in processors.modules()):
        return None  # Positions then come from the batch's weights.
    if type(processors) is PositionWeightedModuleCollection:
        return dict(processors.max_feature_lengths)
    if isinstance(processors, torch.nn.ModuleDict):
        each: list[Any] = list(processors.values())
        if all(type(module) is PositionWeightedModule for module in each):
            return {feature: len(module.position_weight) for feature, module in zip(processors, each, strict=True)}
    return None
