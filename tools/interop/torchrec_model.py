"""Builds, quantizes and runs the TorchRec model that a Shardwright config describes."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.inference.modules import quantize_inference_model, set_pruning_data
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection, FeatureProcessorDictWrapper
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

# TorchRec warns of how its own `shard_quant_model` calls its planner and PyTorch.
for logger in ("torchrec.distributed.planner.types", "torch.fx._symbolic_trace"):
    logging.getLogger(logger).setLevel(logging.ERROR)

# A model config or a part of one. The functions here expect `modules`, and every table's `feature_names`.
Json = dict[str, Any]
# By "<module path>/<output name>". A sequence also has "<that name>.lengths".
Outputs = dict[str, torch.Tensor]

POOLED = "EmbeddingBagCollection"
SEQUENCE = "EmbeddingCollection"
POSITION_WEIGHTED = "FeatureProcessedEmbeddingBagCollection"

TORCH_DTYPES = {
    "INT8": torch.int8,
    "INT4": torch.quint4x2,
    "INT2": torch.quint2x4,
    "FP16": torch.half,
    "FP32": torch.float,
}


def table_config(name: str, rows: int, dim: int, features: list[str] | None = None, **fields: Any) -> Json:
    required = {"name": name, "num_embeddings": rows, "embedding_dim": dim}
    return required | {"feature_names": features or [name], "data_type": "INT8"} | fields


def module_config(path: str, kind: str, *tables: Json) -> Json:
    return {"path": path, "kind": kind, "tables": list(tables)}


def list_tables(config: Json) -> Iterator[Json]:
    for module in config["modules"]:
        yield from module["tables"]


def build_collection(module: Json, device: str = "cpu", *, processor_dict: bool = False) -> torch.nn.Module:
    """The float module. `processor_dict` picks the second of TorchRec's two ways to hold position weights."""
    tables = module["tables"]
    fields = [{key: t[key] for key in ("name", "num_embeddings", "embedding_dim", "feature_names")} for t in tables]
    if module["kind"] == SEQUENCE:
        return EmbeddingCollection([EmbeddingConfig(**f) for f in fields], device=torch.device(device))

    poolings = [PoolingType[table.get("pooling", "SUM")] for table in tables]
    bags = EmbeddingBagCollection(
        [EmbeddingBagConfig(**f, pooling=pooling) for f, pooling in zip(fields, poolings, strict=True)],
        is_weighted=module["kind"] == POSITION_WEIGHTED or any(table.get("is_weighted") for table in tables),
        device=torch.device(device),
    )
    if module["kind"] == POOLED:
        return bags
    lengths = position_weight_counts(tables)
    if processor_dict:
        return FeatureProcessedEmbeddingBagCollection(bags, {f: PositionWeightedModule(n) for f, n in lengths.items()})
    return FeatureProcessedEmbeddingBagCollection(bags, PositionWeightedModuleCollection(lengths))


def position_weight_counts(tables: list[Json]) -> dict[str, int]:
    return {
        feature: count
        for table in tables
        for feature, count in zip(table["feature_names"], table.get("max_feature_lengths", []), strict=False)
        if count > 0
    }


def build_model(config: Json, *, processor_dict: bool = False) -> torch.nn.Module:
    """A bare tree of modules with each float collection at its path."""
    root = torch.nn.Module()
    for module in config["modules"]:
        *parents, leaf = module["path"].split(".")
        parent = root
        for name in parents:
            if not hasattr(parent, name):
                parent.add_module(name, torch.nn.Module())
            parent = getattr(parent, name)
        parent.add_module(leaf, build_collection(module, processor_dict=processor_dict))
    return root


def quantize(
    model: torch.nn.Module, config: Json, *, split: bool, output_dtype: torch.dtype = torch.float
) -> torch.nn.Module:
    """An unsharded quantized copy of the float `model`."""
    model = copy.deepcopy(model)
    if split:
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(
            model, [EmbeddingBagCollection, EmbeddingCollection]
        )
    tables = list(list_tables(config))
    pruned = "num_embeddings_post_pruning"
    set_pruning_data(model, {table["name"]: table[pruned] for table in tables if pruned in table})
    types = {table["name"]: TORCH_DTYPES[table["data_type"]] for table in tables}
    return quantize_inference_model(model, per_table_weight_dtype=types, output_dtype=output_dtype)


def float_output_names(model: torch.nn.Module, config: Json) -> list[str]:
    """The outputs of the float `model`, in its order. Quantized modules have an order of their own."""
    names = []
    for module in config["modules"]:
        collection = model.get_submodule(module["path"])
        if module["kind"] == SEQUENCE:
            own = [name for table in collection.embedding_names_by_table() for name in table]
        else:
            own = (collection if module["kind"] == POOLED else collection._embedding_bag_collection)._embedding_names
        names += [f"{module['path']}/{name}" for name in own]
    return names


def look_up(model: torch.nn.Module, config: Json, batch: KeyedJaggedTensor) -> Outputs:
    """Runs every collection of the quantized `model`. TorchRec is only right if all calls order their keys alike."""
    outputs: Outputs = {}
    for module in config["modules"]:
        collection = model.get_submodule(module["path"])
        if isinstance(getattr(collection, "feature_processor", None), torch.nn.ModuleDict):
            # TorchRec quantizes a dict of processors, and then tries to call the dict.
            collection.feature_processor = FeatureProcessorDictWrapper(collection.feature_processor)
        with torch.no_grad():
            result = collection(batch)
        if module["kind"] == SEQUENCE:
            for name, jagged in result.items():
                outputs[f"{module['path']}/{name}"] = jagged.values()
                outputs[f"{module['path']}/{name}.lengths"] = jagged.lengths().long()
        else:
            outputs |= {f"{module['path']}/{name}": values for name, values in result.to_dict().items()}
    return outputs
